//! Buffers that grow and shrink at a fixed address.

use crate::rig::*;
use std::thread;

const STEP: u64 = 2 * MIB;

fn buffer(rig: &Rig, stream: StreamId) -> GrowableId {
    rig.create_growable(GrowableOptions::new(GIB, stream)).unwrap()
}

fn write(rig: &Rig, buffer: GrowableId, stream: StreamId, word: u32) -> Span {
    let span = rig.growable_span(buffer).unwrap();
    rig.mock.fill(rig.raw(stream), span.address(), span.size(), word).unwrap();
    span
}

#[test]
fn a_buffer_grows_and_shrinks_at_one_address_and_keeps_its_contents_with_no_copy() {
    for profile in paged() {
        let rig = Rig::new(profile, "");
        let [stream] = rig.streams();
        let buffer = buffer(&rig, stream);
        assert_eq!(rig.reserved(), 0);
        rig.grow(&[(buffer, 100)]).unwrap();
        let first = write(&rig, buffer, stream, 7);
        rig.grow(&[(buffer, 5 * STEP + 1)]).unwrap();
        rig.mock.check(rig.raw(stream), first.address(), 100, 7).unwrap();
        let grown = write(&rig, buffer, stream, 8);
        assert_eq!((grown.address(), grown.size()), (first.address(), 5 * STEP + 1));
        assert_eq!(rig.reserved(), 6 * STEP);
        rig.shrink(buffer, STEP).unwrap();
        rig.grow(&[(buffer, 8 * STEP)]).unwrap();
        rig.mock.check(rig.raw(stream), first.address(), STEP, 8).unwrap();
        assert_eq!((rig.reserved(), rig.mock.calls(Call::Copy)), (8 * STEP, 0));
    }
}

#[test]
fn each_buffer_chooses_its_page_size() {
    let rig = Rig::on(mock(Profile::Hip70).granularity(4 * KIB).build(), "");
    let options = GrowableOptions::new(GIB, rig.streams::<1>()[0]);
    let sizes = [64 * KIB, 32 * MIB];
    let buffers = sizes.map(|size| (rig.create_growable(options.page_size(size)).unwrap(), 1));
    rig.grow(&buffers).unwrap();
    assert_eq!(rig.mock.reserved_bytes(), 64 * KIB + 32 * MIB);
    for size in [0, 2 * KIB, 3 * MIB, 2 * GIB] {
        rig.refuses(Error::BadAlignment(size), || rig.create_growable(options.page_size(size)));
    }
}

#[test]
fn a_group_grows_all_or_nothing() {
    for profile in paged() {
        let rig = Rig::new(profile, &format!("limit:{}", 10 * STEP));
        let [stream] = rig.streams();
        let buffers = [(); 3].map(|()| buffer(&rig, stream));
        let grow = |len| rig.grow(&buffers.map(|buffer| (buffer, len)));
        let lengths = || buffers.map(|buffer| rig.growable_span(buffer).unwrap().size());
        grow(STEP).unwrap();
        out_of_memory(grow(4 * STEP));
        assert_eq!((lengths(), rig.live()), ([STEP; 3], 3 * STEP));
        grow(3 * STEP).unwrap();
        assert_eq!(lengths(), [3 * STEP; 3]);
    }
}

#[test]
fn pages_given_up_by_shrinking_wait_for_every_stream_that_used_them() {
    for profile in paged() {
        let rig = Rig::new(profile, "");
        let [own, reader, other] = rig.streams();
        let (shrunk, grown) = (buffer(&rig, own), buffer(&rig, other));
        rig.grow(&[(shrunk, 4 * STEP)]).unwrap();
        let span = write(&rig, shrunk, own, 1);
        rig.order(own, reader);
        let gate = rig.mock.gate(rig.raw(reader));
        rig.mock.check(rig.raw(reader), span.address(), span.size(), 1).unwrap();
        rig.record_growable_stream(shrunk, reader).unwrap();
        rig.shrink(shrunk, STEP).unwrap();
        rig.settle();
        rig.grow(&[(grown, 3 * STEP)]).unwrap();
        write(&rig, grown, other, 2);
        assert_eq!(rig.reserved(), 7 * STEP);
        gate.open();
        rig.settle();
        rig.grow(&[(grown, 6 * STEP)]).unwrap();
        write(&rig, grown, other, 3);
        assert_eq!(rig.reserved(), 7 * STEP);
    }
}

#[test]
fn growing_again_over_pages_that_another_stream_still_reads_comes_after_that_work() {
    for profile in paged() {
        let rig = Rig::new(profile, "");
        let [own, reader] = rig.streams();
        let buffer = buffer(&rig, own);
        rig.grow(&[(buffer, 4 * STEP)]).unwrap();
        let span = write(&rig, buffer, own, 1);
        rig.order(own, reader);
        rig.mock.check(rig.raw(reader), span.address(), span.size(), 1).unwrap();
        rig.record_growable_stream(buffer, reader).unwrap();
        rig.shrink(buffer, 0).unwrap();
        rig.grow(&[(buffer, 4 * STEP)]).unwrap();
        write(&rig, buffer, own, 2);
        assert_eq!(rig.reserved(), 4 * STEP);
    }
}

#[test]
fn growth_takes_idle_pages_before_creating_any() {
    for profile in paged() {
        let rig = Rig::new(profile, "");
        let [stream] = rig.streams();
        rig.give_all(rig.take_many(8, MIB, stream));
        rig.settle();
        let buffer = buffer(&rig, stream);
        rig.grow(&[(buffer, 4 * STEP)]).unwrap();
        write(&rig, buffer, stream, 1);
        assert_eq!((rig.stats().page_moves, rig.mock.calls(Call::CreatePage)), (4, 4));
    }
}

#[test]
fn growing_ahead_on_another_thread_leaves_no_driver_call_for_the_user() {
    let rig = Rig::new(Profile::Cuda, "");
    let buffer = buffer(&rig, rig.streams::<1>()[0]);
    thread::scope(|scope| _ = scope.spawn(|| rig.grow(&[(buffer, 8 * STEP)]).unwrap()));
    rig.mock.reset_calls();
    (1..=8).for_each(|steps| rig.grow(&[(buffer, steps * STEP)]).unwrap());
    assert_eq!(rig.mock.total_calls(), 0);
}

#[test]
fn four_thousand_and_ninety_six_buffers_grow_with_only_the_bare_driver_calls() {
    let mut capacity = Capacity::for_budget(16 * GIB, 4096, 1);
    capacity.free_lists = 3;
    let rig = Rig::with(mock(Profile::Cuda).total_bytes(16 * GIB).build(), "", capacity);
    let [stream] = rig.streams();
    let buffers: Vec<_> = (0..4096).map(|_| buffer(&rig, stream)).collect();
    for len in [STEP, 2 * STEP] {
        rig.mock.reset_calls();
        rig.grow(&buffers.iter().map(|&buffer| (buffer, len)).collect::<Vec<_>>()).unwrap();
        assert_eq!(rig.mock.total_calls(), 3 * 4096, "create, map and set access");
    }
    let spans: Vec<_> = buffers.iter().zip(1..).map(|(&b, n)| write(&rig, b, stream, n)).collect();
    for ((buffer, span), word) in buffers.into_iter().zip(spans).zip(1..) {
        rig.mock.check(rig.raw(stream), span.address(), span.size(), word).unwrap();
        rig.free_growable(buffer).unwrap();
    }
    assert_eq!(rig.trim(), Ok(16 * GIB));
    assert_eq!(rig.mock.books().reservations, 0);
}

#[test]
fn misusing_a_buffer_is_an_error_that_changes_nothing() {
    let rig = Rig::new(Profile::Cuda, "");
    let [stream] = rig.streams();
    let (kept, freed) = (buffer(&rig, stream), buffer(&rig, stream));
    rig.grow(&[(kept, STEP), (freed, STEP)]).unwrap();
    rig.free_growable(freed).unwrap();
    for size in [GIB + 1, u64::MAX] {
        let error = Error::OutOfBounds { offset: 0, size, available: GIB };
        rig.refuses(error, || rig.grow(&[(kept, size)]));
    }
    rig.refuses(Error::UnknownGrowable, || rig.grow(&[(kept, 2 * STEP), (freed, STEP)]));
    rig.refuses(Error::UnknownGrowable, || rig.free_growable(freed));
    let address = rig.growable_span(kept).unwrap().address();
    rig.refuses(Error::UnknownAddress(address), || rig.free_address(address));
    let endless = GrowableOptions::new(u64::MAX, stream);
    rig.refuses(Error::TableFull(TableName::SizeClasses), || rig.create_growable(endless));

    let rig = Rig::new(Profile::NoVirtualMemory, "");
    let options = GrowableOptions::new(GIB, rig.streams::<1>()[0]);
    rig.refuses(Error::Unsupported(Feature::VirtualMemory), || rig.create_growable(options));
}

#[test]
fn a_buffer_pauses_and_resumes_with_its_pool() {
    for profile in releasing() {
        let rig = Rig::new(profile, "");
        let ([stream], pool) = (rig.streams(), rig.pool());
        let buffer = rig.create_growable(GrowableOptions::new(GIB, stream).in_pool(pool)).unwrap();
        rig.grow(&[(buffer, 3 * STEP)]).unwrap();
        let span = write(&rig, buffer, stream, 9);
        rig.pause(pool, Contents::Save).unwrap();
        rig.refuses(Error::PoolPaused, || rig.grow(&[(buffer, 4 * STEP)]));
        rig.resume(pool).unwrap();
        rig.grow(&[(buffer, 4 * STEP)]).unwrap();
        rig.mock.check(rig.raw(stream), span.address(), span.size(), 9).unwrap();
    }
}

#[test]
fn a_recorded_stream_holds_a_buffer_whatever_its_length_was_then() {
    let rig = Rig::new(Profile::Cuda, "");
    let [stream, reader] = rig.streams();
    let buffer = rig.create_growable(GrowableOptions::new(4 * GIB, stream)).unwrap();
    rig.record_growable_stream(buffer, reader).unwrap();
    out_of_memory(rig.grow(&[(buffer, 2 * GIB)]));
    for kept in [2 * MIB, 0, 0] {
        rig.grow(&[(buffer, 8 * MIB)]).unwrap();
        let gate = rig.mock.gate(rig.raw(reader));
        rig.shrink(buffer, kept).unwrap();
        rig.settle();
        assert_eq!(rig.stats().pending_bytes, 8 * MIB - kept);
        gate.open();
        rig.settle();
    }
    rig.grow(&[(buffer, 8 * MIB)]).unwrap();
    rig.free_growable(buffer).unwrap();
    assert_eq!(rig.stats().pending_bytes, 8 * MIB);
}

#[test]
fn a_hook_that_takes_back_each_buffers_new_pages_does_not_hang_a_group() {
    let rig = Rig::new(Profile::Cuda, "limit:64MiB");
    let [stream] = rig.streams();
    let buffers = [buffer(&rig, stream), buffer(&rig, stream)];
    rig.set_reclaim_hook(move |allocator, _| {
        buffers.iter().all(|&buffer| allocator.shrink(buffer, 0).is_ok())
    });
    out_of_memory(rig.grow(&buffers.map(|buffer| (buffer, 48 * MIB))));
    assert_eq!(rig.live(), 0);
}
