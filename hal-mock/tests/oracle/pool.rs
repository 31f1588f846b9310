use crate::*;
use pagequilt::GIB;
use pagequilt::hal::{OrderedMemory, Transfer};

#[test]
fn a_queued_free_serves_its_own_stream_at_once_and_others_when_it_has_run() {
    let rig @ Rig { gpu, a, b, .. } = &Rig::manual();
    let held_after_using = |stream: StreamHandle, bytes: u64| {
        let at = gpu.allocate_on(stream, bytes).unwrap();
        gpu.fill(stream, at, bytes, 1).unwrap();
        gpu.free_on(stream, at, bytes).unwrap();
        gpu.usage().unwrap().reserved_bytes
    };
    assert_eq!(held_after_using(*a, GIB), GIB);
    assert_eq!(held_after_using(*a, GIB / 2), GIB);
    assert_eq!(held_after_using(*b, GIB), 2 * GIB);
    gpu.trim_to(0).unwrap();
    assert_eq!(gpu.reserved_bytes(), 2 * GIB);
    gpu.finish(*a);
    assert_eq!(held_after_using(*b, 2 * GIB), 2 * GIB);
    rig.expect(&[]);
    for keep in [GIB, 0] {
        gpu.trim_to(keep).unwrap();
        assert_eq!(gpu.reserved_bytes(), keep);
    }
    assert_eq!(gpu.usage().unwrap().peak_reserved_bytes, 2 * GIB);
}

#[test]
fn another_streams_use_lies_between_the_allocation_and_the_free() {
    for (after_allocation, before_free) in [(true, true), (false, true), (true, false)] {
        let rig @ Rig { gpu, a, b, .. } = &Rig::idle();
        let at = gpu.allocate_on(*a, 64).unwrap();
        if after_allocation {
            rig.order(*a, *b);
        }
        gpu.fill(*b, at, 64, 1).unwrap();
        if before_free {
            rig.order(*b, *a);
        }
        gpu.free_on(*a, at, 64).unwrap();
        rig.expect(if after_allocation && before_free { &[] } else { &[ViolationKind::Race] });
        rig.refuses(gpu.fill(*a, at, 64, 1), ViolationKind::Unmapped);
    }
}
