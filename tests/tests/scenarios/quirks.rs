//! Drivers and devices on which the usual ways would do harm.

use crate::rig::*;
use std::os::fd::{FromRawFd, OwnedFd};

#[test]
fn a_driver_that_loses_writes_to_fresh_mappings_gets_plain_segments() {
    let rig = Rig::new(Profile::Gfx1201, "");
    rig.mock.lose_writes();
    let [stream] = rig.streams();
    rig.churn(4 * PAGE, stream);
    rig.give(rig.take_in(rig.pool(), 4 * PAGE, stream));
    assert_eq!((rig.config().backing, rig.mock.calls(Call::Map)), (Backing::Plain, 0));
}

#[test]
fn where_unmapping_stalls_the_device_pages_move_only_near_the_limit() {
    let rig = Rig::new(Profile::Hip714, "limit:512MiB");
    let [stream] = rig.streams();
    let kept = rig.give_every_other(rig.take_many(8, 2 * PAGE, stream));
    let first = rig.take(8 * PAGE, stream);
    rig.settle();
    assert_eq!((rig.reserved(), rig.stats().page_moves), (24 * PAGE, 0));
    let second = rig.take(16 * PAGE, stream);
    rig.settle();
    assert_eq!((rig.reserved(), rig.stats().page_moves), (32 * PAGE, 8));
    assert_eq!(rig.mock.calls(Call::Unmap), 0);
    rig.give_all(kept.into_iter().chain([first, second]));
    assert_eq!(rig.trim(), Ok(32 * PAGE));
}

#[test]
fn an_integrated_gpu_leaves_room_for_the_host_whatever_the_limit() {
    for (settings, limit) in [
        ("", GIB - GIB / 10),
        ("limit:100%", GIB - GIB / 10),
        ("limit:256MiB", 256 * MIB),
        ("host_headroom:512MiB", 512 * MIB),
        ("host_headroom:0", GIB),
    ] {
        let rig = Rig::on(mock(Profile::Cuda).integrated(true).build(), settings);
        let [stream] = rig.streams();
        assert_eq!(out_of_memory(rig.allocate(limit + 1, stream)).limit, limit);
    }
    assert_eq!(Rig::new(Profile::Cuda, "host_headroom:50%").stats().limit, GIB);
}

#[test]
fn many_pools_fit_in_the_addresses_of_a_process() {
    let mut capacity = Capacity::for_budget(140 * GIB, 8000, 1);
    (capacity.pools, capacity.free_lists) = (1501, 1 << 13);
    // The rig's last check would take far longer than the test.
    let device = mock(Profile::Cuda).total_bytes(140 * GIB).build();
    let allocator = Allocator::new(host(&device), &Config::default(), &capacity, Vectors).unwrap();
    let stream = allocator.create_stream().unwrap();
    for _ in 0..1500 {
        let pool = allocator.create_pool(PoolOptions::default().pinned()).unwrap();
        let _live = allocator.allocate_with(Request::new(KIB, stream).in_pool(pool)).unwrap();
    }
    assert!(device.books().address_space_bytes < 16 << 40);
}

#[test]
fn running_out_of_addresses_is_an_error_only_if_none_can_be_given_up() {
    let rig = Rig::on(mock(Profile::Cuda).address_space(256 * MIB).build(), "");
    let [stream] = rig.streams();
    let block = rig.take(128 * MIB, stream);
    let refused = rig.allocate_with(Request::new(192 * MIB, stream).in_pool(rig.pool()));
    assert!(matches!(refused, Err(Error::Driver(it)) if it.kind() == ErrorKind::OutOfMemory));
    rig.give(block);
    rig.give(rig.take_in(rig.pool(), 192 * MIB, stream));
}

#[test]
fn where_unmapping_waits_a_pause_still_gives_back_freed_pages() {
    let rig = Rig::new(Profile::Hip714, "");
    let ([stream], pool) = (rig.streams(), rig.pool());
    rig.stream_with(StreamOptions::default().never_waited_for());
    let [kept, freed] = [2, 20].map(|pages| rig.take_in(pool, pages * PAGE, stream));
    rig.give(freed);
    rig.pause(pool, Contents::Save).unwrap();
    assert_eq!(rig.reserved(), 0);
    rig.resume(pool).unwrap();
    assert_eq!(rig.reserved(), 2 * PAGE);
    rig.give(kept);
}

#[test]
fn where_unmapping_waits_an_import_that_ends_in_a_capture_is_unmapped_later() {
    let mut capacity = roomy();
    capacity.imports = 1;
    let rig = Rig::with(mock(Profile::Hip714).build(), "", capacity);
    let [stream, user] = rig.streams();
    let pool = rig.create_pool(PoolOptions::default().shareable()).unwrap();
    let block = rig.take_in(pool, KIB, stream);
    let exported = rig.export(&block).unwrap();
    let import = rig.begin_import(1, &exported.layout).unwrap();
    let descriptor = rig.export_page(exported.lease, 0).unwrap();
    rig.import_page(import, 0, descriptor).unwrap();
    // SAFETY: the export opened it for this test, which does not use it again.
    drop(unsafe { OwnedFd::from_raw_fd(descriptor.0) });
    let (graph, ()) =
        rig.capture(rig.pool(), stream, || rig.release_import_after(import, &[user]).unwrap());
    assert_eq!(rig.mock.calls(Call::Unmap), 0);
    rig.trim().unwrap();
    assert_eq!(rig.mock.calls(Call::Unmap), 1);
    rig.end_lease(exported.lease).unwrap();
    rig.mock.release_graph(graph).unwrap();
}
