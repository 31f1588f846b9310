//! A static library with its own panic handler and no global allocator. If the core or any of its
//! dependencies links `std`, the handlers clash; if one links `alloc`, the allocator is missing.
#![no_std]

#[cfg(feature = "heap")]
extern crate alloc;

use pagequilt_firmware::{is_sound, process_frames, start};

#[panic_handler]
fn halt(_: &core::panic::PanicInfo) -> ! {
    loop {
        core::hint::spin_loop();
    }
}

/// Parses a limit, allocates, frees and trims, so that the core is really linked.
// SAFETY: nothing else defines this symbol.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_without_a_heap() -> bool {
    let run = || -> pagequilt::Result<bool> {
        let allocator = start()?;
        allocator.set_limit("limit:100%".parse::<pagequilt::Config>()?.limit)?;
        let stream = allocator.create_stream()?;
        process_frames(allocator, stream, 100)?;
        allocator.trim()?;
        is_sound(allocator, stream)
    };
    run() == Ok(true)
}
