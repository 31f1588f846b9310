//! What a device value holds, counts and gives back.

use crate::rocm::{PAGE, Rocm, mapped};
use pagequilt::hal::{Device, ErrorKind, PageFlags};
use pagequilt::{Address, MIB};
use std::ptr::{null_mut, without_provenance_mut};
use std::time::Duration;

#[test]
fn dropping_a_busy_device_frees_all_that_it_handed_out() {
    let rocm = Rocm::new("7.2");
    let device = rocm.open(1);
    let (streams, graphs) = (device.streams(), device.graphs().unwrap());
    let stream = streams.create_stream().unwrap();
    let (base, _) = mapped(&device, 2, PageFlags::empty());
    let plain = device.plain_memory().unwrap().allocate(MIB).unwrap();
    let ordered = device.ordered_memory().unwrap().allocate_on(stream, MIB).unwrap();
    let host = device.host_memory().unwrap();
    host.save(stream, base, host.allocate_host(MIB).unwrap(), 0, MIB).unwrap();
    device.transfer().unwrap().copy(stream, plain, ordered, MIB).unwrap();
    device.probe().unwrap().delay(stream, Duration::from_millis(1)).unwrap();
    streams.record_fence(stream).unwrap();
    graphs.begin_capture(stream).unwrap();
    graphs.end_capture(stream).unwrap();

    assert!(rocm.ask::<usize>("stand_in_count_faults") >= 8, "the stand-in sees what is out");
    drop(device);
    assert_eq!(rocm.faults(), 0);
}

#[test]
fn the_books_agree_with_the_device() {
    let rocm = Rocm::new("7.0");
    let device = rocm.open(0);
    let (plain, ordered) = (device.plain_memory().unwrap(), device.ordered_memory().unwrap());
    let pages = device.virtual_memory().unwrap();
    let stream = device.streams().create_stream().unwrap();
    let agree = || {
        assert_eq!(device.held_bytes(), device.total_bytes() - device.free_bytes().unwrap());
        assert_eq!(device.peak_held_bytes(), rocm.ask::<u64>("stand_in_peak_bytes"));
    };

    // Nothing looks at the books while they are at either peak.
    let page = pages.create_page(4 * PAGE, PageFlags::empty()).unwrap();
    let block = plain.allocate(10 * MIB).unwrap();
    let pooled = ordered.allocate_on(stream, 20 * MIB).unwrap();
    plain.free(block, 10 * MIB).unwrap();
    agree();

    let larger = ordered.allocate_on(stream, 100 * MIB).unwrap();
    ordered.free_on(stream, larger, 100 * MIB).unwrap();
    ordered.free_on(stream, pooled, 20 * MIB).unwrap();
    device.streams().synchronize_device().unwrap();
    assert!(ordered.usage().unwrap().reserved_bytes >= 120 * MIB, "the pool keeps freed memory");
    ordered.trim_to(0).unwrap();
    pages.release_page(page).unwrap();
    agree();
    assert_eq!(device.held_bytes(), 0);
}

#[test]
fn a_fill_of_any_alignment_writes_its_range_and_no_more() {
    let rocm = Rocm::new("7.0");
    let device = rocm.open(0);
    let (transfer, stream) =
        (device.transfer().unwrap(), device.streams().create_stream().unwrap());
    let window = Address(mapped(&device, 2, PageFlags::empty()).0.0 + PAGE - 8);
    for start in 0..16 {
        for end in start..=16 {
            let (mut found, at) = ([0; 16], Address(window.0 + start));
            transfer.write(stream, &found, window).unwrap();
            transfer.fill(stream, at, end - start, 0x0403_0201).unwrap();
            transfer.read(stream, window, &mut found).unwrap();
            let byte = |at| if (start..end).contains(&(at as u64)) { at as u8 % 4 + 1 } else { 0 };
            assert_eq!(found, std::array::from_fn(byte));
        }
    }
}

#[test]
fn one_device_refuses_the_handles_and_addresses_of_another() {
    let rocm = Rocm::new("7.0");
    let (first, second) = (rocm.open(0), rocm.open(0));
    let [theirs, ours] = [&first, &second].map(|it| it.streams().create_stream().unwrap());
    let (base, pages) = mapped(&first, 1, PageFlags::empty());
    let refusals = [
        second.streams().synchronize_stream(theirs),
        second.transfer().unwrap().fill(ours, base, 4, 0),
        second.virtual_memory().unwrap().unmap(base, PAGE),
        second.virtual_memory().unwrap().release_page(pages[0]),
    ];
    assert_eq!(refusals.map(|it| it.unwrap_err().kind()), [ErrorKind::InvalidArgument; 4]);
    drop((first, second));
    assert_eq!(rocm.faults(), 0);
}

#[test]
fn an_adopted_stream_is_used_but_never_destroyed() {
    let rocm = Rocm::new("7.0");
    let (owner, device) = (rocm.open(0), rocm.open(0));
    let owned = owner.streams().create_stream().unwrap();
    for raw in [owner.raw_stream(owned).unwrap(), null_mut()] {
        // SAFETY: both streams are device 0's, and outlive the handle.
        let stream = unsafe { device.adopt_raw_stream(raw) }.unwrap();
        assert_eq!(device.raw_stream(stream), Ok(raw));
        device.streams().wait_on_host(device.streams().record_fence(stream).unwrap()).unwrap();
        device.streams().release_stream(stream).unwrap();
    }
    // SAFETY: the per-thread stream is always alive.
    let per_thread = unsafe { device.adopt_raw_stream(without_provenance_mut(2)) };
    assert_eq!(per_thread.unwrap_err().kind(), ErrorKind::InvalidArgument);
    drop(device);
    owner.streams().synchronize_stream(owned).unwrap();
    drop(owner);
    assert_eq!(rocm.faults(), 0);
}

#[test]
fn no_event_points_at_an_adopted_stream() {
    let rocm = Rocm::new("7.0");
    let (owner, device) = (rocm.open(0), rocm.open(0));
    let owned = owner.streams().create_stream().unwrap();
    // SAFETY: the handle is not used once its stream is gone.
    let stream = unsafe { device.adopt_raw_stream(owner.raw_stream(owned).unwrap()) }.unwrap();
    let fence = device.streams().record_fence(stream).unwrap();
    drop(owner);
    device.streams().wait_on_host(fence).unwrap();
    drop(device);
    assert_eq!(rocm.faults(), 0);
}

#[test]
fn a_sticky_error_is_a_lost_device_that_keeps_its_books_and_still_drops() {
    let rocm = Rocm::new("7.0");
    let device = rocm.open(0);
    let memory = device.plain_memory().unwrap();
    let block = memory.allocate(PAGE).unwrap();
    rocm.ask::<()>("stand_in_lose_device");
    for _ in 0..2 {
        assert_eq!(memory.free(block, PAGE).unwrap_err().kind(), ErrorKind::DeviceLost);
    }
    assert_eq!(device.held_bytes(), PAGE);
    drop(device);
    assert_eq!(rocm.faults(), 0);
}

#[test]
fn a_new_stream_gets_a_destroyed_ones_number_but_not_its_id() {
    let rocm = Rocm::new("7.1");
    let device = rocm.open(0);
    let [first, second] = [(); 2].map(|()| {
        let stream = device.streams().create_stream().unwrap();
        let raw = device.raw_stream(stream).unwrap();
        let id = rocm.stream_id(raw);
        device.streams().release_stream(stream).unwrap();
        (raw, id)
    });
    assert!(first.0 == second.0 && first.1 != second.1, "{first:?} and {second:?}");
}
