//! The driver's stream-ordered pool as a backing.

use crate::rig::*;

fn ordered(profile: Profile, settings: &str) -> (Rig, [StreamId; 2]) {
    let rig = Rig::new(profile, &format!("backend:cudaMallocAsync,{settings}"));
    let streams = rig.streams();
    (rig, streams)
}

#[test]
fn each_request_and_free_is_queued_on_its_stream_with_no_wait() {
    for profile in allocating() {
        let (rig, [stream, _]) = ordered(profile, "");
        (0..5).for_each(|_| _ = rig.churn(3 * MIB, stream));
        let calls = [Call::AllocateOn, Call::FreeOn, Call::WaitOnHost, Call::CreatePage];
        assert_eq!(calls.map(|call| rig.mock.calls(call)), [5, 5, 0, 0]);
    }
}

#[test]
fn a_block_that_another_stream_used_goes_back_only_after_that_work() {
    for profile in allocating() {
        let (rig, [a, b]) = ordered(profile, "");
        let block = rig.take(PAGE, a);
        rig.read_on(&block, b);
        rig.give(block);
        let other = rig.take(PAGE, a);
        assert_eq!((rig.mock.calls(Call::FreeOn), rig.stats().pending_bytes), (0, PAGE));
        rig.settle();
        assert_eq!((rig.mock.calls(Call::FreeOn), rig.stats().pending_bytes), (1, 0));
        rig.give(other);
    }
}

#[test]
fn the_limit_holds_and_pending_blocks_are_waited_for() {
    for profile in allocating() {
        let (rig, [a, b]) = ordered(profile, "limit:128MiB");
        let block = rig.take(128 * MIB, a);
        assert_eq!(out_of_memory(rig.allocate(MIB, a)).limit, 128 * MIB);
        rig.read_on(&block, b);
        rig.give(block);
        rig.churn(128 * MIB, a);
        assert_eq!(rig.mock.peak_reserved_bytes(), 128 * MIB);
    }
}

#[test]
fn statistics_follow_the_drivers_pool_and_trim_empties_it() {
    for profile in allocating() {
        let (rig, [a, b]) = ordered(profile, "");
        let blocks = [rig.take(1000, a), rig.take(100 * MIB, b)];
        let stats = rig.stats();
        assert_eq!(stats.requested_bytes.all.current, 100 * MIB + 1000);
        assert_eq!(rig.reserved(), rig.mock.reserved_bytes());
        assert_eq!(rig.reserved(), rig.live() + stats.cached_bytes);
        rig.give_all(blocks);
        let before = rig.reserved();
        assert_eq!((rig.trim(), rig.mock.reserved_bytes()), (Ok(before), 0));
    }
}

#[test]
fn a_block_whose_stream_was_retired_still_goes_back() {
    let (rig, [stream, _]) = ordered(Profile::Cuda, "");
    let block = rig.take(PAGE, stream);
    rig.retire_stream(stream).unwrap();
    rig.free(block.block).unwrap();
    rig.trim().unwrap();
    assert_eq!(rig.mock.reserved_bytes(), 0);
}

#[test]
fn a_capturing_stream_gets_a_typed_error_and_its_capture_stays_intact() {
    let (rig, [stream, _]) = ordered(Profile::Cuda, "");
    let block = rig.take(PAGE, stream);
    rig.mock.begin_capture(rig.raw(stream)).unwrap();
    rig.refuses(Error::Capturing, || rig.allocate(PAGE, stream));
    rig.free(block.block).unwrap();
    rig.mock.release_graph(rig.mock.end_capture(rig.raw(stream)).unwrap()).unwrap();
    rig.poll().unwrap();
    assert_eq!(rig.mock.books().ordered_allocations, 0);
}
