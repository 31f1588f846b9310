//! The rungs of a request at the limit. Each test ends on one rung, and shows that no later one
//! was needed.

use crate::rig::*;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

fn at_limit(profile: Profile, settings: &str) -> Rig {
    let rig = Rig::new(profile, &format!("limit:128MiB,{settings}"));
    rig.set_reclaim_hook(|_, _| panic!("an earlier rung should have served"));
    rig
}

#[test]
fn first_the_stream_waits_on_the_device() {
    for profile in allocating() {
        let rig = at_limit(profile, "");
        let [a, b] = rig.streams();
        assert_eq!(rig.churn(128 * MIB, a), rig.churn(128 * MIB, b));
        let stats = rig.stats();
        assert_eq!((stats.device_waits, stats.host_waits, stats.num_device_free), (1, 0, 0));
    }
}

#[test]
fn then_the_thread_waits_on_the_host() {
    for profile in allocating() {
        let rig = at_limit(profile, "cross_stream:never");
        let [a, b] = rig.streams();
        assert_eq!(rig.churn(128 * MIB, a), rig.churn(128 * MIB, b));
        let stats = rig.stats();
        assert_eq!((stats.device_waits, stats.host_waits, stats.num_device_free), (0, 1, 0));
    }
}

#[test]
fn then_idle_memory_of_the_other_size_is_released() {
    for profile in allocating().filter(|&profile| profile != Profile::Hip640) {
        let rig = at_limit(profile, "slack:unlimited");
        let [stream] = rig.streams();
        rig.give_all(rig.take_many(64, MIB, stream));
        rig.churn(128 * MIB, stream);
        assert_eq!(rig.stats().reserved_bytes.small.current, 0);
        assert_eq!(rig.mock.peak_reserved_bytes(), 128 * MIB);
    }
}

#[test]
fn then_idle_memory_of_other_pools_is_released() {
    for profile in allocating().filter(|&profile| profile != Profile::Hip640) {
        for backing in [Backing::Auto, Backing::Plain, Backing::Ordered, Backing::Custom(1)] {
            let rig = at_limit(profile, "");
            let [stream] = rig.streams();
            let pool = rig.create_pool(PoolOptions::default().pinned().backing(backing)).unwrap();
            rig.give(rig.take_in(pool, 128 * MIB, stream));
            rig.churn(128 * MIB, stream);
            assert_eq!(rig.pool_stats(pool).unwrap().reserved_bytes, 0);
            assert_eq!(rig.mock.peak_reserved_bytes(), 128 * MIB, "{backing:?}");
        }
    }
}

#[test]
fn then_the_reclaim_hook_is_called_until_it_has_freed_enough() {
    for profile in every_profile() {
        let rig = Rig::new(profile, "");
        let [a, b] = rig.streams();
        let cache = Arc::new(Mutex::new(rig.take_many(8, 128 * MIB, a)));
        let evictable = cache.clone();
        rig.set_reclaim_hook(move |allocator, bytes| {
            assert_eq!(bytes, 256 * MIB);
            let evicted = evictable.lock().unwrap().pop();
            evicted.is_some_and(|evicted| allocator.free(evicted.block).is_ok())
        });
        rig.churn(256 * MIB, b);
        assert_eq!((cache.lock().unwrap().len(), rig.stats().num_ooms), (6, 0));
    }
}

#[test]
fn last_the_request_fails_and_the_next_one_works() {
    for profile in every_profile() {
        let rig = Rig::new(profile, "");
        let [stream] = rig.streams();
        let kept = rig.take(768 * MIB, stream);
        assert_eq!(out_of_memory(rig.allocate(512 * MIB, stream)).requested, 512 * MIB);
        assert_eq!(rig.stats().num_ooms, 1);
        rig.churn(256 * MIB, stream);
        rig.give(kept);
    }
}

#[test]
fn a_hook_that_only_claims_to_free_does_not_hang_the_request() {
    let rig = Rig::new(Profile::Cuda, "");
    let [stream] = rig.streams();
    let kept = rig.take(GIB, stream);
    let calls = Arc::new(AtomicU64::new(0));
    let counted = calls.clone();
    rig.set_reclaim_hook(move |_, _| counted.fetch_add(1, Ordering::Relaxed) < u64::MAX);
    out_of_memory(rig.allocate(PAGE, stream));
    assert!(calls.load(Ordering::Relaxed) > 1);
    rig.give(kept);
}

#[test]
fn a_small_request_takes_the_spare_end_of_a_large_page_as_a_last_resort() {
    for profile in paged() {
        let rig = at_limit(profile, "");
        let [stream] = rig.streams();
        rig.give_all([rig.take(127 * MIB, stream), rig.take(KIB, stream)]);
        assert_eq!(rig.reserved(), 128 * MIB);
    }
}
