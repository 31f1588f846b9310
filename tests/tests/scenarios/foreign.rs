//! Streams that their owner may destroy, and that therefore cannot be fenced at will.

use crate::rig::*;

fn idle(profile: Profile, settings: &str) -> Rig {
    Rig::on(mock(profile).total_bytes(80 * GIB).lag(Lag::Idle).build(), settings)
}

#[test]
fn memory_does_not_pile_up_behind_abandoned_streams() {
    for settings in ["", "cross_stream:all_finished", "expandable_segments:False"] {
        for profile in [Profile::Cuda, Profile::Hip70] {
            let rig = idle(profile, settings);
            for _ in 0..200 {
                let stream = rig.stream_with(StreamOptions::default().foreign());
                rig.churn(64 * MIB, stream);
                rig.abandon_stream(stream).unwrap();
            }
            assert_eq!(rig.mock.peak_reserved_bytes(), 64 * MIB);
            assert_eq!(rig.stats().host_waits == 0, profile.has_device_fences());
        }
    }
}

#[test]
fn abandoned_streams_give_up_their_slots_when_the_table_is_full() {
    let rig = idle(Profile::Cuda, "");
    for _ in 0..3 * roomy().streams {
        rig.abandon_stream(rig.stream_with(StreamOptions::default().foreign())).unwrap();
    }
    assert_eq!(rig.stats().num_sync_all_streams, 2);
}

#[test]
fn a_block_freed_on_another_stream_is_reused_once_both_have_finished() {
    for profile in [Profile::Cuda, Profile::Hip70] {
        let rig = idle(profile, "");
        let [first, last] = [(); 2].map(|()| rig.stream_with(StreamOptions::default().foreign()));
        rig.free_on(rig.take(GIB, first).block, last).unwrap();
        rig.churn(GIB, last);
        assert_eq!(rig.reserved(), GIB);
    }
}

#[test]
fn a_block_freed_on_another_stream_still_waits_for_its_own() {
    let rig = idle(Profile::Cuda, "");
    let [first, last] = [(); 2].map(|()| rig.stream_with(StreamOptions::default().foreign()));
    let gate = rig.mock.gate(rig.raw(first));
    rig.free_on(rig.take(GIB, first).block, last).unwrap();
    rig.churn(GIB, last);
    assert_eq!(rig.reserved(), 2 * GIB);
    gate.open();
}

#[test]
fn a_miss_does_not_synchronise_the_device_during_its_own_streams_capture() {
    let rig = idle(Profile::Hip70, "");
    let [gone, capturing] = [(); 2].map(|()| rig.stream_with(StreamOptions::default().foreign()));
    rig.churn(64 * MIB, gone);
    rig.abandon_stream(gone).unwrap();
    rig.mock.begin_capture(rig.raw(capturing)).unwrap();
    let block = rig.allocate(64 * MIB, capturing).unwrap();
    let graph = rig.mock.end_capture(rig.raw(capturing)).expect("the capture is intact");
    rig.mock.release_graph(graph).unwrap();
    rig.free(block).unwrap();
}
