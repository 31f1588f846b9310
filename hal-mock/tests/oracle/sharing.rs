use crate::*;
use ViolationKind::{BadArgument, DescriptorClosed, Race, Unmapped};
use pagequilt::hal::{OsHandle, Probe, Sharing, Signals, Transfer};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::thread;
use std::time::Duration;

const PATIENT: Duration = Duration::from_secs(60);

fn ranks(lag: Lag) -> [Rig; 2] {
    let ranks = MockDevice::builder(Profile::Cuda).lag(lag).build_ranks(2);
    [0, 1].map(|rank| Rig::on(ranks[rank].clone()))
}

fn export(rig: &Rig, page: PageHandle) -> OwnedFd {
    let OsHandle(raw) = rig.gpu.export_page(page).unwrap();
    // SAFETY: `export_page` opened this descriptor for its caller to own.
    unsafe { OwnedFd::from_raw_fd(raw) }
}

fn import(rig: &Rig, descriptor: &OwnedFd) -> Result<PageHandle> {
    rig.gpu.import_page(OsHandle(descriptor.as_raw_fd()), PAGE)
}

/// Two ranks with one zeroed page at the start of both their reservations.
fn ranks_sharing_a_page(lag: Lag) -> [Rig; 2] {
    let [first, second] = ranks(lag);
    let page = first.page();
    first.gpu.fill(first.a, first.place(0, page), PAGE, 0).unwrap();
    first.gpu.synchronize_stream(first.a).unwrap();
    let descriptor = export(&first, page);
    second.place(0, import(&second, &descriptor).unwrap());
    [first, second]
}

#[test]
fn a_shared_page_lives_until_its_last_handle_goes() {
    let [exporter, importer] = ranks(Lag::Idle);
    let page = exporter.page();
    let duplicate = export(&exporter, page).try_clone().unwrap();
    assert_eq!(exporter.gpu.open_descriptors(), 1);
    let imported = import(&importer, &duplicate).unwrap();
    exporter.gpu.release_page(page).unwrap();
    assert_eq!((exporter.gpu.reserved_bytes(), importer.gpu.reserved_bytes()), (PAGE, 0));
    importer.gpu.release_page(imported).unwrap();
    assert_eq!(importer.gpu.free_bytes(), Ok(importer.gpu.total_bytes()));
    import(&importer, &duplicate).unwrap();
    assert_eq!(exporter.gpu.reserved_bytes(), PAGE);
    drop(duplicate);
    assert_eq!(exporter.gpu.open_descriptors(), 0);
}

#[test]
fn only_an_export_of_the_same_size_from_a_related_device_imports() {
    let ([exporter, importer], stranger) = (ranks(Lag::Idle), Rig::idle());
    let private = exporter.gpu.create_page(PAGE, PageFlags::empty()).unwrap();
    exporter.refuses(exporter.gpu.export_page(private), BadArgument);
    let descriptor = export(&exporter, exporter.page());
    assert!(import(&stranger, &descriptor).is_err());
    for (raw, bytes) in [(descriptor.as_raw_fd(), 2 * PAGE), (-1, PAGE), (0, PAGE)] {
        assert!(importer.gpu.import_page(OsHandle(raw), bytes).is_err());
    }
    importer.refuses(importer.gpu.fill(importer.a, exporter.back(0), 1, 0), Unmapped);
}

#[test]
fn the_descriptor_stays_open_until_access_is_granted() {
    let [exporter, importer] = ranks(Lag::Idle);
    let page = import(&importer, &export(&exporter, exporter.page())).unwrap();
    importer.gpu.map(importer.base, PAGE, page).unwrap();
    let granted = importer.gpu.grant_access(importer.base, PAGE, importer.own());
    importer.refuses(granted, DescriptorClosed);
}

#[test]
fn a_signal_orders_the_senders_earlier_work_only() {
    for lag in [Lag::Idle, Lag::Manual] {
        let [sender, receiver] = ranks_sharing_a_page(lag);
        receiver.gpu.wait_signal(receiver.a, receiver.base, PATIENT).unwrap();
        receiver.gpu.check(receiver.a, past(receiver.base, 64), 64, 5).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| receiver.gpu.finish_signals(receiver.a).unwrap());
            until_a_thread_blocks(&receiver.gpu);
            sender.gpu.fill(sender.a, past(sender.base, 64), 64, 5).unwrap();
            sender.gpu.put_signal(sender.a, sender.base, PATIENT).unwrap();
        });
        receiver.expect(&[]);
        sender.gpu.fill(sender.a, past(sender.base, 128), 64, 6).unwrap();
        sender.expect(&[]);
        receiver.gpu.check(receiver.a, past(receiver.base, 128), 64, 6).unwrap();
        receiver.expect(&[Race]);
    }
}

#[test]
fn a_signal_that_cannot_proceed_times_out_once() {
    for lag in [Lag::Idle, Lag::Manual] {
        let [rig @ Rig { gpu, a, base, .. }, _] = &ranks_sharing_a_page(lag);
        let brief = Duration::from_millis(1);
        gpu.wait_signal(*a, *base, brief).unwrap();
        assert_eq!(error_of(gpu.finish_signals(*a)), Some(ErrorKind::TimedOut));
        gpu.put_signal(*a, *base, Duration::MAX).unwrap();
        assert_eq!(gpu.finish_signals(*a), Ok(()));
        gpu.put_signal(*a, *base, brief).unwrap();
        assert_eq!(error_of(gpu.finish_signals(*a)), Some(ErrorKind::TimedOut));
        rig.refuses(gpu.put_signal(*a, past(*base, 2), brief), BadArgument);
    }
}
