//! What differs from one ROCm release to the next.

use crate::rocm::{PAGE, Rocm, mapped};
use pagequilt::GIB;
use pagequilt::hal::{Device, DeviceSet, ErrorKind, PageFlags, Quirks};
use pagequilt_hal_hip::OpenError;
use std::os::fd::{FromRawFd, OwnedFd};

const SINCE_7_2: [&str; 6] = ["7.2", "7.2-patched", "gfx1201", "7.13", "7.14", "7.18"];

#[test]
fn capabilities_follow_the_release_and_the_card() {
    let cases = [("6.0", false, false), ("6.1", true, false), ("6.2", true, true)];
    for (release, paged, sharing) in cases.into_iter().chain([("consumer", false, false)]) {
        let rocm = Rocm::new(release);
        let device = rocm.open(0);
        assert_eq!(device.virtual_memory().is_some(), paged, "{release}");
        assert_eq!(device.sharing().is_some(), sharing, "{release}");
        assert!(device.plain_memory().is_some() && device.ordered_memory().is_some());
    }
}

#[test]
fn an_old_release_and_a_missing_device_are_named() {
    let too_old = Rocm::new("5.7").try_open(0).unwrap_err();
    assert_eq!(too_old.to_string(), "HIP 5.7 is too old: 6.0 or later is needed");
    let missing = Rocm::new("7.0").try_open(2).unwrap_err();
    assert_eq!(missing, OpenError::NoDevice { vendor: "HIP", ordinal: 2, count: 2 });
}

#[test]
fn each_release_reports_the_quirks_that_it_has() {
    for release in ["6.1", "6.2", "6.4.0", "6.4.1", "7.0", "7.1"].into_iter().chain(SINCE_7_2) {
        let rocm = Rocm::new(release);
        assert_eq!(rocm.open(0).quirks().bits(), rocm.ask::<u32>("stand_in_quirks"), "{release}");
        assert_eq!(rocm.faults(), 0, "{release}");
    }
}

#[test]
fn the_leak_of_7_2_is_assumed_where_a_full_device_cannot_show_that_it_is_gone() {
    let rocm = Rocm::new("7.2-patched");
    rocm.call::<u64, ()>("stand_in_leave_free", PAGE);
    assert!(rocm.open(0).quirks().contains(Quirks::RELEASE_NEEDS_UNRESERVE));
    assert_eq!(rocm.faults(), 0);
}

#[test]
fn another_process_freeing_memory_does_not_hide_the_leak_of_7_2() {
    for freed in [8 * PAGE, 16 * PAGE, GIB] {
        let rocm = Rocm::new("7.2");
        rocm.call::<u64, ()>("stand_in_leave_free", GIB);
        rocm.call::<u64, ()>("stand_in_return_memory_at_each_release", freed);
        assert!(rocm.open(0).quirks().contains(Quirks::RELEASE_NEEDS_UNRESERVE), "{freed}");
    }
}

#[test]
fn rdma_is_offered_from_7_13_and_exportable_pages_until_they_leak() {
    for (release, offered) in [
        ("6.1", PageFlags::empty()),
        ("7.2", PageFlags::EXPORTABLE),
        ("7.13", PageFlags::all()),
        ("7.14", PageFlags::RDMA),
        ("7.18", PageFlags::RDMA),
    ] {
        let rocm = Rocm::new(release);
        let device = rocm.open(0);
        assert_eq!(device.virtual_memory().unwrap().offered_page_flags(), offered, "{release}");
        let (at, _) = mapped(&device, 1, offered);
        assert_eq!(rocm.call::<u64, i32>("stand_in_page_flags", at.0), offered.bits().into());
        assert_eq!(rocm.ask::<u64>("stand_in_leaked_descriptors"), 0, "{release}");
        drop(device);
        assert_eq!(rocm.faults(), 0, "{release}");
    }
}

#[test]
fn pages_and_reservations_keep_to_2_mib_whatever_the_driver_says() {
    let rocm = Rocm::new("6.1");
    let device = rocm.open(0);
    let memory = device.virtual_memory().unwrap();
    assert_eq!(memory.granularity(), PAGE);
    let base = memory.reserve(PAGE).unwrap();
    assert_eq!(base.0 % PAGE, 0);
    memory.unreserve(base, PAGE).unwrap();
    mapped(&device, 3, PageFlags::empty());
    drop(device);
    assert_eq!(rocm.faults(), 0);
}

#[test]
fn a_descriptor_is_imported_in_the_form_that_the_release_takes() {
    for release in ["6.2", "7.0", "7.1", "7.2"] {
        let rocm = Rocm::new(release);
        let (exporter, importer) = (rocm.open(0), rocm.open(1));
        let (_, pages) = mapped(&exporter, 1, PageFlags::EXPORTABLE);
        let descriptor = exporter.sharing().unwrap().export_page(pages[0]).unwrap();
        // SAFETY: the caller of `export_page` owns the descriptor.
        let _open = unsafe { OwnedFd::from_raw_fd(descriptor.0) };
        importer.sharing().unwrap().import_page(descriptor, PAGE).expect(release);
        assert_eq!((exporter.held_bytes(), importer.held_bytes()), (PAGE, 0));
        drop((exporter, importer));
        assert_eq!(rocm.faults(), 0, "{release}");
    }
}

#[test]
fn no_failure_stays_in_the_last_error_slot() {
    for release in ["6.2", "7.0"] {
        let rocm = Rocm::new(release);
        let device = rocm.open(0);
        let (memory, streams) = (device.plain_memory().unwrap(), device.streams());
        let block = memory.allocate(50 * GIB).unwrap();
        assert_eq!(memory.allocate(50 * GIB).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(rocm.ask::<i32>("hipGetLastError"), 0);

        let stream = streams.create_stream().unwrap();
        device.transfer().unwrap().fill(stream, block, 4, 1).unwrap();
        assert_eq!(streams.fence_passed(streams.record_fence(stream).unwrap()), Ok(false));
        assert_eq!(rocm.ask::<i32>("hipGetLastError"), 0);
    }
}

#[test]
fn a_map_that_failed_silently_is_never_used_or_unmapped() {
    let rocm = Rocm::new("7.0");
    let device = rocm.open(0);
    let memory = device.virtual_memory().unwrap();
    let base = memory.reserve(PAGE).unwrap();
    let page = memory.create_page(PAGE, PageFlags::empty()).unwrap();
    rocm.ask::<()>("stand_in_fail_next_map_silently");
    memory.map(base, PAGE, page).unwrap();
    memory.grant_access(base, PAGE, DeviceSet::only(0)).unwrap_err();

    let stream = device.streams().create_stream().unwrap();
    let refusal = device.transfer().unwrap().fill(stream, base, 4, 1).unwrap_err();
    assert_eq!((refusal.kind(), refusal.code()), (ErrorKind::InvalidArgument, 0));
    drop(device);
    assert_eq!(rocm.faults(), 0);
}
