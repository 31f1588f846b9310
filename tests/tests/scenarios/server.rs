//! What a server with a latency budget needs.

use crate::rig::*;
use std::thread;
use std::time::Duration;

fn within(rig: &Rig, wait: Wait, bytes: u64, stream: StreamId) -> Result<Block> {
    rig.allocate_with(Request::new(bytes, stream).waiting(wait))
}

#[test]
fn cached_only_makes_no_driver_call_and_changes_nothing_when_it_would_block() {
    for profile in allocating() {
        let rig = Rig::new(profile, "");
        let [a, b] = rig.streams();
        let address = rig.churn(4 * PAGE, a);
        rig.mock.reset_calls();
        let before = rig.stats();
        rig.refuses(Error::WouldBlock, || within(&rig, Wait::CachedOnly, 5 * PAGE, a));
        rig.refuses(Error::WouldBlock, || within(&rig, Wait::CachedOnly, PAGE, b));
        assert_eq!(rig.stats(), before);
        assert_eq!(within(&rig, Wait::CachedOnly, 4 * PAGE, a).unwrap().address(), address);
        assert_eq!(rig.mock.total_calls(), 0);
    }
}

#[test]
fn cached_only_does_not_sleep_behind_another_threads_miss() {
    let rig = Rig::new(Profile::Hip70, "");
    let [a, b] = rig.streams();
    rig.churn(PAGE, a);
    // Mapping waits for the default stream here, which holds the miss inside the driver.
    let null = rig.mock.default_stream();
    let gate = rig.mock.gate(null);
    thread::scope(|scope| {
        let miss = scope.spawn(|| rig.churn(4 * PAGE, b));
        rig.await_blocked(&miss);
        rig.free(within(&rig, Wait::CachedOnly, PAGE, a).unwrap()).unwrap();
        assert_eq!(within(&rig, Wait::CachedOnly, 2 * PAGE, a), Err(Error::WouldBlock));
        gate.open();
    });
    rig.mock.release_stream(null).unwrap();
}

#[test]
fn no_host_wait_grows_and_waits_on_the_device_but_never_on_the_host() {
    for profile in allocating().filter(|profile| !profile.quirks().contains(Quirks::MAP_STALLS)) {
        let rig = Rig::new(profile, "limit:128MiB");
        let [a, b] = rig.streams();
        for stream in [a, b] {
            rig.give(rig.fill(within(&rig, Wait::NoHostWait, 128 * MIB, stream).unwrap(), stream));
        }
        assert_eq!(rig.stats().device_waits, 1);
        let elsewhere = Request::new(128 * MIB, a).in_pool(rig.pool());
        rig.refuses(Error::WouldBlock, || rig.allocate_with(elsewhere.waiting(Wait::NoHostWait)));
        assert_eq!(rig.mock.calls(Call::WaitOnHost) + rig.mock.calls(Call::SynchronizeDevice), 0);
        rig.give(rig.fill(rig.allocate_with(elsewhere.waiting(Wait::Anything)).unwrap(), a));
    }
}

#[test]
fn no_host_wait_neither_maps_nor_unmaps_where_that_waits_for_the_default_stream() {
    for profile in paged().filter(|profile| profile.quirks().contains(Quirks::MAP_STALLS)) {
        let rig = Rig::on(mock(profile).patience(Duration::ZERO).build(), "");
        let [stream] = rig.streams();
        let mut blocks = rig.give_every_other(rig.take_many(4, PAGE, stream));
        blocks.push(rig.take(2 * PAGE, stream));
        // The moved pages' old addresses are now ready to be unmapped.
        rig.mock.finish_all();
        let null = rig.mock.default_stream();
        let gate = rig.mock.gate(null);
        assert_eq!(within(&rig, Wait::NoHostWait, 4 * PAGE, stream), Err(Error::WouldBlock));
        assert_eq!(rig.mock.calls(Call::Unmap), 0);
        gate.open();
        rig.mock.release_stream(null).unwrap();
        rig.give_all(blocks);
    }
}

#[test]
fn prewarmed_memory_serves_any_stream_from_the_cache_as_one_block_or_many() {
    for profile in every_profile() {
        let rig = Rig::new(profile, "");
        let [a, b] = rig.streams();
        rig.prewarm(256 * MIB).unwrap();
        rig.mock.reset_calls();
        let sizes = [(128 * MIB, a), (KIB, b), (127 * MIB, b), (MIB - KIB, a)];
        let blocks = sizes.map(|(bytes, on)| within(&rig, Wait::CachedOnly, bytes, on).unwrap());
        assert_eq!(rig.mock.total_calls(), 0);
        blocks.into_iter().for_each(|block| rig.free(block).unwrap());
        rig.synchronize().unwrap();
        rig.free(within(&rig, Wait::CachedOnly, 256 * MIB, b).unwrap()).unwrap();
    }
}

#[test]
fn trim_keeps_the_floor() {
    for profile in releasing().chain([Profile::NoVirtualMemory]) {
        let rig = Rig::new(profile, "");
        let [stream] = rig.streams();
        rig.give_all(rig.take_many(8, PAGE, stream));
        rig.set_floor(3 * PAGE - 1);
        assert_eq!((rig.trim(), rig.mock.reserved_bytes()), (Ok(5 * PAGE), 3 * PAGE));
        rig.set_floor(0);
        assert_eq!(rig.trim(), Ok(3 * PAGE));
    }
}

#[test]
fn available_is_what_a_stream_can_get_now() {
    for profile in allocating() {
        let rig = Rig::new(profile, "");
        let [a, b] = rig.streams();
        let kept = rig.give_every_other(rig.take_many(4, 2 * PAGE, a));
        let available = |on| rig.available(on).map(|now| (now.bytes, now.largest_block)).unwrap();
        assert_eq!((available(a), available(b)), ((4 * PAGE, 2 * PAGE), (0, 0)));
        rig.settle();
        assert_eq!(available(b), (4 * PAGE, 2 * PAGE));
        assert_eq!(within(&rig, Wait::CachedOnly, 2 * PAGE + 1, b), Err(Error::WouldBlock));
        rig.free(within(&rig, Wait::CachedOnly, 2 * PAGE, b).unwrap()).unwrap();
        rig.give_all(kept);
    }
}

#[test]
fn a_background_thread_does_the_deferred_work_with_poll_and_never_waits() {
    for profile in allocating() {
        let rig = Rig::new(profile, "");
        let [a, b] = rig.streams();
        let address = rig.churn(4 * PAGE, a);
        let poll = || thread::scope(|scope| scope.spawn(|| rig.poll()).join().unwrap().unwrap());
        poll();
        assert!(rig.mock.queued(rig.raw(a)) > 0);
        assert_eq!(within(&rig, Wait::CachedOnly, 4 * PAGE, b), Err(Error::WouldBlock));
        rig.mock.finish_all();
        poll();
        assert_eq!(within(&rig, Wait::CachedOnly, 4 * PAGE, b).unwrap().address(), address);
    }
}

#[test]
fn nobody_waits_for_a_stream_that_is_marked_so_even_at_the_limit() {
    for profile in every_profile() {
        for settings in ["cross_stream:finished", "cross_stream:wait"] {
            let rig = Rig::new(profile, settings);
            let collective = rig.stream_with(StreamOptions::default().never_waited_for());
            let [other] = rig.streams();
            rig.churn(GIB, collective);
            assert_eq!(out_of_memory(rig.allocate(GIB, other)).live, 0);
            assert_eq!(rig.trim(), Ok(0));
            let waits = [Call::WaitOnDevice, Call::WaitOnHost, Call::SynchronizeDevice];
            assert_eq!(waits.map(|call| rig.mock.calls(call)), [0; 3]);
            rig.mock.finish_all();
            rig.churn(GIB, other);
        }
    }
}

#[test]
fn the_limit_can_fall_and_rise_while_blocks_are_live() {
    for profile in releasing().chain([Profile::NoVirtualMemory]) {
        let rig = Rig::new(profile, "");
        let [stream] = rig.streams();
        let kept = rig.give_every_other(rig.take_many(8, 2 * PAGE, stream));
        rig.settle();
        rig.set_limit(Limit::Bytes(10 * PAGE)).unwrap();
        assert_eq!(rig.mock.reserved_bytes(), 10 * PAGE);
        rig.set_limit(Limit::Bytes(4 * PAGE)).unwrap();
        assert_eq!(rig.mock.reserved_bytes(), 8 * PAGE);
        assert_eq!(out_of_memory(rig.allocate(PAGE, stream)).limit, 4 * PAGE);
        assert!(matches!(rig.set_limit(Limit::Fraction(f64::NAN)), Err(Error::Config(_))));
        rig.set_limit(Limit::Fraction(0.5)).unwrap();
        assert_eq!(rig.stats().limit, GIB / 2);
        rig.churn(24 * PAGE, stream);
        rig.give_all(kept);
    }
}

#[test]
fn several_devices_in_one_process_each_have_their_own_allocator() {
    for profile in allocating() {
        let rigs: Vec<_> =
            mock(profile).build_peers(4).into_iter().map(|device| Rig::on(device, "")).collect();
        let fill = |rig: &Rig| rig.take(GIB, rig.streams::<1>()[0]);
        let blocks: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> = rigs.iter().map(|rig| scope.spawn(|| fill(rig))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        let (stream, address) = (blocks[1].stream, blocks[1].address());
        rigs[0].refuses(Error::UnknownStream, || rigs[0].allocate(1, stream));
        rigs[0].refuses(Error::UnknownAddress(address), || rigs[0].free_address(address));
        for (rig, block) in rigs.iter().zip(blocks) {
            assert_eq!(rig.mock.reserved_bytes(), GIB);
            rig.give(block);
        }
    }
}
