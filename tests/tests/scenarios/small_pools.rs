//! The default settings, under which a pool starts on small pages and later outgrows them.

use crate::rig::*;

#[test]
fn a_small_job_holds_little_more_than_it_uses() {
    for profile in releasing() {
        let rig = Rig::by_default(mock(profile).build());
        let [stream] = rig.streams();
        let blocks = [KIB, 3 * MIB, 17 * MIB].map(|bytes| rig.take(bytes, stream));
        assert_eq!(rig.reserved(), 22 * MIB);
        rig.give_all(blocks);
    }
}

#[test]
fn a_full_device_with_every_other_block_freed_still_serves_a_third_of_itself() {
    for profile in paged() {
        let rig = Rig::by_default(mock(profile).total_bytes(3 * GIB).build());
        let [stream] = rig.streams();
        let kept = rig.give_every_other(rig.take_many(48, 64 * MIB, stream));
        rig.churn(GIB, stream);
        rig.give_all(kept);
    }
}

#[test]
fn a_pool_that_outgrows_its_small_pages_can_still_use_the_whole_device() {
    for profile in paged() {
        let rig = Rig::by_default(mock(profile).build());
        let [stream] = rig.streams();
        let kept = rig.take(2 * MIB, stream);
        rig.churn(400 * MIB, stream);
        rig.churn(GIB - PAGE, stream);
        rig.give(kept);
    }
}

#[test]
fn freeing_60_percent_of_a_small_device_makes_room_for_70() {
    for profile in paged() {
        let rig = Rig::by_default(mock(profile).total_bytes(800 * MIB).build());
        let ([stream], pool) = (rig.streams(), rig.pool());
        for mib in [480, 560] {
            rig.give(rig.take_in(pool, mib * MIB, stream));
        }
    }
}

#[test]
fn prewarmed_memory_is_served_from_the_cache_across_the_change_of_page_size() {
    for profile in paged() {
        let rig = Rig::by_default(mock(profile).build());
        let [stream] = rig.streams();
        for mib in [256, 768] {
            rig.prewarm(mib * MIB).unwrap();
            let request = Request::new(mib * MIB / 4, stream).waiting(Wait::CachedOnly);
            let blocks = [(); 4].map(|()| rig.allocate_with(request).unwrap());
            blocks.into_iter().for_each(|block| rig.free(block).unwrap());
        }
    }
}

#[test]
fn a_refused_request_leaves_prewarmed_memory_where_it_was() {
    let rig = Rig::by_default(mock(Profile::Cuda).total_bytes(4 * GIB).build());
    let [stream] = rig.streams();
    rig.prewarm(400 * MIB).unwrap();
    rig.set_floor(400 * MIB);
    let cached = |bytes| rig.allocate_with(Request::new(bytes, stream).waiting(Wait::CachedOnly));
    assert_eq!(cached(2 * GIB), Err(Error::WouldBlock));
    rig.churn(4 * MIB, stream);
    assert_eq!(rig.reserved(), 400 * MIB);
    rig.free(cached(100 * MIB).unwrap()).unwrap();
}

#[test]
fn outgrown_pages_are_released_only_down_to_the_floor() {
    let rig = Rig::by_default(mock(Profile::Cuda).total_bytes(4 * GIB).build());
    let [stream] = rig.streams();
    rig.prewarm(400 * MIB).unwrap();
    rig.set_floor(3 * GIB);
    rig.churn(2 * GIB, stream);
    assert_eq!(rig.reserved(), 2 * GIB + 400 * MIB);
    rig.set_floor(0);
    rig.poll().unwrap();
    assert_eq!(rig.reserved(), 2 * GIB);
}

#[test]
fn a_job_just_past_the_small_size_reuses_its_busy_pages() {
    let rig = Rig::by_default(mock(Profile::Cuda).total_bytes(4 * GIB).build());
    let [stream] = rig.streams();
    rig.churn(500 * MIB, stream);
    rig.churn(514 * MIB, stream);
    assert_eq!(rig.reserved(), 514 * MIB);
}

#[test]
fn a_grown_pool_reuses_the_outgrown_pages_that_its_stream_is_still_using() {
    let rig = Rig::by_default(mock(Profile::Cuda).total_bytes(4 * GIB).build());
    let [stream] = rig.streams();
    let first = rig.take_many(8, 64 * MIB, stream);
    let kept = rig.take(GIB, stream);
    rig.give_all(first);
    let again = rig.take_many(4, 128 * MIB, stream);
    assert_eq!(rig.reserved(), GIB + 512 * MIB);
    rig.give_all(again.into_iter().chain([kept]));
}

#[test]
fn large_blocks_take_the_pages_of_small_ones_from_a_stream_that_is_far_behind() {
    for profile in paged().filter(|profile| !profile.quirks().contains(Quirks::NO_DOUBLE_MAP)) {
        let rig = Rig::new(profile, "");
        let [stream] = rig.streams();
        rig.give_all(rig.take_many(256, MIB, stream));
        let large = rig.take_many(4, 64 * MIB, stream);
        assert_eq!((rig.reserved(), rig.stats().host_waits), (256 * MIB, 0));
        rig.give_all(large);
    }
}

/// Leaves 512 MiB of small pages and 1,008 MiB of large ones idle, and still in use by the stream.
fn leave_both_sizes_idle(rig: &Rig, stream: StreamId) {
    let small = rig.take_many(8, 64 * MIB, stream);
    let large = rig.take(1008 * MIB, stream);
    rig.give_all(small.into_iter().chain([large]));
}

#[test]
fn a_request_stays_on_large_pages_where_that_creates_less() {
    for (limit, wait) in [(4 * GIB, Wait::Anything), (1600 * MIB, Wait::NoHostWait)] {
        let rig = Rig::by_default(mock(Profile::Cuda).total_bytes(4 * GIB).build());
        let [stream] = rig.streams();
        leave_both_sizes_idle(&rig, stream);
        rig.set_limit(Limit::Bytes(limit)).unwrap();
        let block = rig.allocate_with(Request::new(GIB, stream).waiting(wait)).unwrap();
        assert_eq!(rig.reserved(), GIB + 512 * MIB);
        rig.free(block).unwrap();
    }
}

#[test]
fn idle_pages_of_both_sizes_leave_room_for_a_request_that_fits_the_limit() {
    for profile in paged() {
        let rig = Rig::by_default(mock(profile).total_bytes(4 * GIB).build());
        let [stream] = rig.streams();
        rig.set_limit(Limit::Bytes(1600 * MIB)).unwrap();
        let large = rig.take(768 * MIB, stream);
        rig.give_all(rig.take_many(512, MIB, stream).into_iter().chain([large]));
        rig.settle();
        rig.churn(GIB, stream);
    }
}

#[test]
fn a_capture_reuses_the_pages_of_its_warm_up() {
    let rig = Rig::by_default(mock(Profile::Cuda).build());
    let ([stream], pool) = (rig.streams(), rig.pool());
    rig.give(rig.take_in(pool, 400 * MIB, stream));
    let capture = rig.begin_capture(pool).unwrap();
    rig.give(rig.take_in(pool, 400 * MIB, stream));
    rig.end_capture(capture).unwrap();
    assert_eq!(rig.reserved(), 400 * MIB);
}

#[test]
fn small_and_large_memory_are_counted_apart_in_a_small_pool() {
    let rig = Rig::by_default(mock(Profile::Cuda).build());
    let [stream] = rig.streams();
    let blocks = [4 * KIB, 4 * MIB].map(|bytes| rig.take(bytes, stream));
    let reserved = rig.stats().reserved_bytes;
    assert_eq!((reserved.small.current, reserved.large.current), (2 * MIB, 4 * MIB));
    rig.give_all(blocks);
}

#[test]
fn finished_holds_make_room_in_a_full_table() {
    let device = mock(Profile::Cuda).lag(Lag::Idle).build();
    let rig = Rig::by_default_with(device, Capacity::for_budget(GIB, 4, 2));
    let [stream, other] = rig.streams();
    for _ in 0..100 {
        let block = rig.allocate(512, stream).unwrap();
        rig.record_stream(&block, other).unwrap();
        rig.free(block).unwrap();
    }
    assert_eq!(rig.reserved(), 2 * MIB);
}
