//! The firmware's logic on the host, where a thread stands in for the interrupt handler.

use pagequilt_firmware::{FOOTPRINT, is_sound, process_frames, start};

#[test]
fn two_contexts_share_a_tiny_arena_with_under_16_kib_of_metadata() {
    let allocator = start().unwrap();
    let streams = [(); 2].map(|()| allocator.create_stream().unwrap());
    std::thread::scope(|scope| {
        for stream in streams {
            scope.spawn(move || process_frames(allocator, stream, 500).unwrap());
        }
    });
    assert_eq!(allocator.stats().allocation.all.freed, 2 * 500 * 4);
    assert_eq!(is_sound(allocator, streams[0]), Ok(true));
    const { assert!(FOOTPRINT < 16 * 1024) };
}
