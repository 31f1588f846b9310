//! The design's rules, each from a fault that shipped in another allocator.

use crate::rig::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

#[test]
fn one_mapping_routine_maps_only_what_is_unmapped() {
    for profile in paged() {
        let rig = Rig::new(profile, "");
        let [stream] = rig.streams();
        // Each request starts in the mapped end of the last one's page, or ends in a freed block.
        let mut blocks = rig.take_many(6, PAGE + 5 * MIB, stream);
        rig.give(blocks.pop().unwrap());
        blocks.push(rig.take(3 * PAGE, stream));
        let mappings = rig.mock.mappings();
        assert_eq!(rig.mock.calls(Call::Map), mappings.len() as u64);
        assert!(mappings.iter().all(|page| rig.mock.times_mapped_at(page.at) == 1));
        assert_eq!(rig.reserved(), rig.live().next_multiple_of(PAGE));
        rig.give_all(blocks);
    }
}

#[test]
fn growth_is_a_transaction_whose_failed_clean_up_is_quarantined_and_counted() {
    for profile in releasing() {
        for stuck in [Call::Unmap, Call::ReleasePage] {
            let rig = Rig::new(profile, "");
            let [stream] = rig.streams();
            rig.mock.inject(Fault::nth(1).of(Call::GrantAccess).with(ErrorKind::Other));
            rig.mock.inject(Fault::every().of(stuck).with(ErrorKind::Other));
            assert!(matches!(rig.allocate(3 * PAGE, stream), Err(Error::Driver(_))));
            assert_eq!(rig.stats().quarantined_bytes, 3 * PAGE);
            assert_eq!(rig.reserved(), rig.mock.reserved_bytes());
            rig.churn(3 * PAGE, stream);
            rig.mock.clear_faults();
            rig.trim().unwrap();
            assert_eq!((rig.stats().quarantined_bytes, rig.mock.reserved_bytes()), (0, 0));
        }
    }
}

#[test]
fn one_free_path_accounts_the_second_size_of_a_recycled_address() {
    type Route = fn(&Rig, Filled) -> Result<()>;
    let by_handle: Route = |rig, block| rig.free(block.block);
    let by_address: Route = |rig, block| rig.free_address(block.address());
    let on_stream: Route = |rig, block| rig.free_on(block.block, block.stream);
    let routes = [by_handle, by_address, on_stream];
    for profile in every_profile() {
        for (first, second) in routes.into_iter().flat_map(|a| routes.map(|b| (a, b))) {
            let rig = Rig::new(profile, "");
            let [stream] = rig.streams();
            let block = rig.take(8 * MIB, stream);
            let address = block.address();
            first(&rig, block).unwrap();
            let block = rig.take(3 * MIB + 1, stream);
            assert_eq!((block.address(), rig.live()), (address, 3 * MIB + 512));
            assert_eq!(rig.block_at(address).unwrap().size(), 3 * MIB + 1);
            second(&rig, block).unwrap();
            let requested = rig.stats().requested_bytes.all;
            assert_eq!((rig.live(), requested.current, requested.freed), (0, 0, 11 * MIB + 1));
        }
    }
}

#[test]
fn check_before_access_refuses_a_range_one_byte_too_long() {
    let rig = Rig::new(Profile::Cuda, "");
    let [stream] = rig.streams();
    let block = rig.take(1000, stream);
    assert_eq!(block.range(1000, 0).unwrap().size(), 0);
    for (offset, size) in [(0, 1001), (1, 1000), (1001, 0), (u64::MAX, 2), (2, u64::MAX)] {
        let error = Error::OutOfBounds { offset, size, available: 1000 };
        assert_eq!(block.range(offset, size), Err(error));
    }
    let part = block.range(100, 900).unwrap();
    assert_eq!(part.range(1, 899).unwrap().address().0, block.address().0 + 101);
    assert!(part.range(1, 900).is_err());
    rig.give(block);
}

#[test]
fn check_before_access_takes_the_granularity_from_the_device() {
    for granularity in [4 * KIB, 64 * KIB, 2 * MIB, 32 * MIB] {
        let device = mock(Profile::Hip70).granularity(granularity).build();
        let rig = Rig::on(device, "small_page_size:4KiB");
        rig.churn(1, rig.streams::<1>()[0]);
        assert_eq!(rig.mock.reserved_bytes(), granularity);
    }
}

#[test]
fn no_panic_whatever_the_driver_answers() {
    use ErrorKind::*;
    for profile in allocating() {
        for kind in [OutOfMemory, InvalidArgument, Unsupported, Capture, TimedOut, Other] {
            let rig = Rig::new(profile, "");
            let [a, b] = rig.streams();
            let (kept, pool) = (rig.take(MIB, a), rig.pool());
            rig.churn(4 * PAGE, a);
            rig.mock.inject(Fault::every().with(kind));
            let failures = [
                rig.allocate(8 * PAGE, b).err(),
                rig.create_stream().err(),
                rig.retire_stream(b).err(),
                rig.poll().err(),
                rig.trim().err(),
                rig.synchronize().err(),
                rig.prewarm(8 * PAGE).err(),
                rig.begin_capture(pool).err(),
                rig.pause(pool, Contents::Save).err(),
            ];
            assert!(failures.iter().all(Option::is_some), "{failures:?}");
            rig.mock.clear_faults();
            rig.churn(8 * PAGE, b);
            rig.give(kept);
        }
    }
}

#[test]
fn no_hook_runs_under_a_lock_so_it_may_call_the_allocator() {
    let rig = Rig::new(Profile::Cuda, "");
    let [stream] = rig.streams();
    let address = rig.take(GIB, stream).address();
    let trimmed = Arc::new(AtomicU64::new(0));
    let seen = trimmed.clone();
    rig.set_reclaim_hook(move |allocator, _| {
        assert!(!holds_a_lock());
        allocator.free_address(address).unwrap();
        allocator.free(allocator.allocate(PAGE, stream).unwrap()).unwrap();
        seen.store(allocator.trim().unwrap(), Ordering::Relaxed);
        true
    });
    rig.churn(PAGE, stream);
    assert_eq!(trimmed.load(Ordering::Relaxed), GIB);
}

#[test]
fn placement_is_deterministic_in_a_pinned_pool_whatever_the_addresses_and_the_timing() {
    let offsets = |profile, address_seed, lag| {
        let device = mock(profile).total_bytes(4 * GIB).address_seed(address_seed).lag(lag).build();
        let rig = Rig::on(device, "cross_stream:never");
        let streams = rig.streams::<3>();
        let pool = rig.create_pool(PoolOptions::default().pinned()).unwrap();
        let (mut calls, mut timing) = (Random(7), Random(address_seed));
        let (mut live, mut offsets) = (Vec::<Filled>::new(), Vec::new());
        for _ in 0..400 {
            let stream = streams[calls.below(3) as usize];
            if live.len() as u64 > calls.below(30) {
                let block = live.swap_remove(calls.below(live.len() as u64) as usize);
                if calls.below(4) == 0 {
                    rig.read_on(&block, stream);
                }
                rig.give(block);
            } else {
                let block = rig.take_in(pool, calls.size(25), stream);
                let info = rig.lookup(block.address()).unwrap();
                offsets.push((info.small, info.address.0 - info.region.0));
                live.push(block);
            }
            if timing.below(8) == 0 {
                rig.settle();
            }
        }
        offsets
    };
    let expected = offsets(Profile::Cuda, 0, Lag::Idle);
    for (profile, seed) in paged().zip(1..) {
        assert_eq!(offsets(profile, seed, Lag::Manual), expected);
    }
}
