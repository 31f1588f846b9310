//! PyTorch's contract: any stream may be reading a freed block, and nobody said so.

use crate::rig::*;
use std::thread;

const BACKINGS: [&str; 4] =
    ["", "double_map:False", "expandable_segments:False", "backend:cudaMallocAsync"];

fn all_finished(profile: Profile, settings: &str) -> Rig {
    Rig::new(profile, &format!("cross_stream:all_finished,{settings}"))
}

/// With the device's fence, with it turned off, and on a driver that has none.
fn every_way() -> impl Iterator<Item = Rig> {
    let ways = [(Profile::Cuda, ""), (Profile::Cuda, "device_fence:False"), (Profile::Hip70, "")];
    ways.into_iter().flat_map(|(profile, fence)| {
        BACKINGS
            .into_iter()
            .map(move |backing| all_finished(profile, &format!("{fence},{backing}")))
    })
}

/// Frees a block that a stream which the allocator has never seen is yet to read.
fn free_under_a_reader(rig: &Rig, block: Filled) -> (StreamHandle, Gate) {
    let reader = rig.mock.create_stream().unwrap();
    let written = rig.mock.record_fence(rig.raw(block.stream)).unwrap();
    rig.mock.wait_on_device(reader, written).unwrap();
    rig.mock.release_fence(written);
    let gate = rig.mock.gate(reader);
    rig.mock.check(reader, block.address(), block.size(), block.word).unwrap();
    rig.give(block);
    (reader, gate)
}

#[test]
fn an_undeclared_reader_keeps_memory_from_other_streams_and_pools() {
    for rig in every_way() {
        let [own, other] = rig.streams();
        let (reader, gate) = free_under_a_reader(&rig, rig.take(4 * PAGE, own));
        rig.settle();
        let elsewhere = [rig.take(6 * PAGE, other), rig.take_in(rig.pool(), 4 * PAGE, own)];
        rig.set_limit(Limit::Bytes(14 * PAGE)).unwrap();
        assert_eq!(rig.mock.calls(Call::Unmap) + rig.mock.calls(Call::Free), 0);
        assert_eq!(rig.stats().page_moves + rig.stats().host_waits, 0);
        gate.open();
        rig.give_all(elsewhere);
        rig.mock.release_stream(reader).unwrap();
    }
}

#[test]
fn a_trim_and_a_request_at_the_limit_wait_for_an_undeclared_reader() {
    for (rig, trims) in
        every_way().map(|rig| (rig, true)).chain(every_way().map(|rig| (rig, false)))
    {
        let [own, other] = rig.streams();
        let (reader, gate) = free_under_a_reader(&rig, rig.take(768 * MIB, own));
        thread::scope(|scope| {
            let waiter = scope.spawn(|| match trims {
                true => assert_eq!(rig.trim(), Ok(768 * MIB)),
                false => _ = rig.churn(768 * MIB, other),
            });
            rig.await_blocked(&waiter);
            gate.open();
        });
        rig.mock.release_stream(reader).unwrap();
    }
}

#[test]
fn a_declared_use_that_has_ended_does_not_vouch_for_an_undeclared_one() {
    let rig = all_finished(Profile::Cuda, "");
    let [own, declared, other] = rig.streams();
    let block = rig.take(4 * PAGE, own);
    let address = block.address();
    rig.read_on(&block, declared);
    let (reader, gate) = free_under_a_reader(&rig, block);
    rig.settle();
    assert_eq!(rig.stats().pending_bytes, 0);
    let early = rig.take(4 * PAGE, other);
    assert_ne!(early.address(), address);
    assert_eq!(rig.allocate(4 * PAGE, own).unwrap().address(), address);
    gate.open();
    rig.give(early);
    rig.mock.release_stream(reader).unwrap();
}

#[test]
fn a_block_that_outlives_its_stream_still_waits_for_the_whole_device() {
    let rig = all_finished(Profile::Cuda, "");
    let [gone, other] = rig.streams();
    let mut block = rig.take(4 * PAGE, gone);
    rig.order(gone, other);
    rig.retire_stream(gone).unwrap();
    rig.settle();
    block.stream = other;
    let address = block.address();
    let (reader, gate) = free_under_a_reader(&rig, block);
    rig.settle();
    let early = rig.take(4 * PAGE, other);
    assert_ne!(early.address(), address);
    gate.open();
    rig.settle();
    assert_eq!(rig.churn(4 * PAGE, other), address);
    rig.give(early);
    rig.mock.release_stream(reader).unwrap();
}

#[test]
fn its_own_stream_reuses_memory_at_once_even_at_a_second_address() {
    for fence in ["", "device_fence:False"] {
        let rig = all_finished(Profile::Cuda, fence);
        let [stream] = rig.streams();
        let kept = rig.give_every_other(rig.take_many(8, 2 * PAGE, stream));
        rig.churn(8 * PAGE, stream);
        assert_eq!((rig.reserved(), rig.stats().page_moves), (16 * PAGE, 8));
        assert_eq!(rig.mock.calls(Call::Unmap), 0);
        rig.give_all(kept);
    }
}

#[test]
fn streams_that_take_turns_share_memory_with_no_wait() {
    let rig = all_finished(Profile::Cuda, "");
    let (streams, mut random) = (rig.streams::<3>(), Random(7));
    for stream in streams.into_iter().cycle().take(30) {
        let scratch = rig.take(KIB, stream);
        rig.churn(PAGE + random.size(28), stream);
        rig.give(scratch);
        rig.mock.synchronize_stream(rig.raw(stream)).unwrap();
    }
    let stats = rig.stats();
    assert!(stats.reserved_bytes.all.peak <= stats.allocated_bytes.all.peak + 2 * PAGE);
    assert_eq!(stats.host_waits + stats.device_waits, 0);
}

#[test]
fn the_device_is_not_fenced_during_a_capture_that_any_allocator_knows_of() {
    let rig = all_finished(Profile::Cuda, "");
    let neighbour = Allocator::new(host(&rig.mock), &Config::default(), &roomy(), Vectors).unwrap();
    let [capturing, other] = rig.streams();
    let unknown = rig.mock.create_stream().unwrap();
    let captures_intact = |stream| {
        rig.mock.begin_capture(stream).unwrap();
        rig.churn(rig.reserved() + PAGE, other);
        rig.poll().unwrap();
        rig.mock.release_graph(rig.mock.end_capture(stream).unwrap()).unwrap();
    };
    captures_intact(rig.raw(capturing));
    for declarer in [&*rig, &neighbour] {
        let capture = declarer.declare_capture().unwrap();
        captures_intact(unknown);
        declarer.end_capture(capture).unwrap();
    }
    let fences = rig.mock.calls(Call::RecordDeviceFence);
    rig.poll().unwrap();
    assert_eq!(rig.mock.calls(Call::RecordDeviceFence), fences + 1);
    rig.mock.release_stream(unknown).unwrap();
}

#[test]
fn a_stream_that_stands_still_stops_neither_requests_nor_an_empty_trim() {
    for settings in ["", "expandable_segments:False"] {
        let device = mock(Profile::Cuda).total_bytes(64 * GIB).build();
        let mut capacity = Capacity::for_budget(64 * GIB, 64, 4);
        capacity.regions = 256;
        let rig = Rig::with(device, &format!("cross_stream:all_finished,{settings}"), capacity);
        let [stream, receiver] = rig.streams();
        let gate = rig.mock.gate(rig.raw(receiver));
        let small = rig.take(KIB, stream);
        rig.churn(KIB, stream);
        assert_eq!(rig.trim(), Ok(0));
        let (mut live, mut random) = (vec![small], fastrand::Rng::with_seed(3));
        for _ in 0..1000 {
            live.push(rig.take(random.u64(1..128 * MIB), stream));
            if live.len() > 16 {
                rig.give(live.swap_remove(random.usize(..live.len())));
            }
        }
        assert_eq!(rig.stats().host_waits + rig.mock.calls(Call::Free), 0);
        gate.open();
        rig.give_all(live);
    }
}

#[test]
fn the_drivers_pool_is_told_late_but_the_stream_reuses_its_blocks_at_once() {
    for seed in [0, 1] {
        let device = mock(Profile::Cuda).address_seed(seed).build();
        let rig = Rig::on(device, "cross_stream:all_finished,backend:cudaMallocAsync");
        let [stream] = rig.streams();
        let first = rig.churn(600 * MIB, stream);
        rig.churn(PAGE, stream);
        assert_eq!(rig.churn(590 * MIB, stream), first);
        assert_eq!(rig.stats().host_waits, 0);
    }
}

#[test]
fn a_restored_block_whose_stream_is_gone_waits_for_the_device_when_freed() {
    let rig = all_finished(Profile::Cuda, "");
    let ([gone, reader, other], pool) = (rig.streams(), rig.pool());
    let (graph, output) = rig.capture(pool, gone, || rig.take(PAGE, gone));
    let mut saved = Vec::new();
    rig.checkpoint(pool, &mut saved).unwrap();
    let address = output.address();
    rig.free(output.block).unwrap();
    rig.retire_stream(gone).unwrap();
    rig.synchronize().unwrap();
    rig.restore(pool, &mut saved).unwrap();
    rig.mock.fill(rig.raw(reader), address, PAGE, 7).unwrap();
    rig.free_address(address).unwrap();
    assert_ne!(rig.give(rig.take_in(pool, PAGE, other)), address);
    rig.mock.release_graph(graph).unwrap();
}

#[test]
fn an_idle_stream_that_is_never_waited_for_does_not_stop_waiting_at_the_limit() {
    let rig = all_finished(Profile::Cuda, "");
    let [own, other] = rig.streams();
    rig.stream_with(StreamOptions::default().never_waited_for());
    assert_eq!(rig.churn(GIB, own), rig.churn(GIB, other));
    assert_eq!(rig.stats().num_sync_all_streams, 0);
}
