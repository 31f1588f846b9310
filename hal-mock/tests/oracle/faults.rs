use crate::*;
use pagequilt::hal::PlainMemory;
use pagequilt_hal_mock::{Call, Fault};
use std::sync::{Arc, Mutex};
use std::thread;

#[test]
fn a_fault_strikes_the_chosen_calls() {
    for (fault, expected) in [
        (Fault::nth(2), ".x...."),
        (Fault::nth(2).of(Call::Allocate), "..x..."),
        (Fault::every().of(Call::Reserve), ".x.x.x"),
        (Fault::from_nth(4), "...xxx"),
    ] {
        let gpu = MockDevice::new(Profile::Cuda);
        gpu.inject(fault.with(ErrorKind::Other));
        let results = (0..3).flat_map(|_| [gpu.allocate(1), gpu.reserve(PAGE)]);
        let failed = results.map(|result| error_of(result) == Some(ErrorKind::Other));
        assert_eq!(
            failed.map(|failed| if failed { 'x' } else { '.' }).collect::<String>(),
            expected
        );
        let books = gpu.books();
        assert_eq!(books.plain_allocations + books.reservations + gpu.faults_fired(), 6);
        gpu.clear_faults();
        assert!(gpu.reserve(PAGE).is_ok() && gpu.violations().is_empty());
    }
}

#[test]
fn a_stream_is_released_even_if_the_call_fails() {
    let Rig { gpu, a, .. } = Rig::idle();
    gpu.inject(Fault::every());
    assert!(gpu.release_stream(a).is_err());
    assert_eq!(gpu.books().streams, 1);
}

#[test]
fn a_lost_device_stays_lost_and_ends_host_waits() {
    let Rig { gpu, a, .. } = Rig::idle();
    let _gate = gpu.gate(a);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| gpu.synchronize_stream(a));
        until_a_thread_blocks(&gpu);
        gpu.inject(Fault::nth(1).with(ErrorKind::DeviceLost));
        assert!(gpu.free_bytes().is_err());
        assert_eq!(error_of(waiter.join().unwrap()), Some(ErrorKind::DeviceLost));
    });
    gpu.clear_faults();
    assert_eq!(error_of(gpu.allocate(1)), Some(ErrorKind::DeviceLost));
    gpu.assert_clean();
}

#[test]
fn a_silent_map_failure_shows_at_grant_access() {
    let rig @ Rig { gpu, .. } = &Rig::new(Profile::Hip70, Lag::Idle);
    let page = rig.page();
    gpu.inject(Fault::nth(1).silently());
    gpu.map(rig.at(0), PAGE, page).unwrap();
    assert!(gpu.grant_access(rig.at(0), PAGE, rig.own()).is_err());
    rig.expect(&[]);
    rig.refuses(gpu.unmap(rig.at(0), PAGE), ViolationKind::BadArgument);
    rig.place(0, page);
    rig.expect(&[]);
}

#[test]
fn a_silent_unmap_failure_spoils_the_address_and_keeps_the_memory() {
    let rig @ Rig { gpu, .. } = &Rig::new(Profile::Hip70, Lag::Idle);
    let page = rig.page();
    gpu.inject(Fault::nth(1).of(Call::Unmap).silently());
    gpu.unmap(rig.place(0, page), PAGE).unwrap();
    assert!(gpu.map(rig.at(0), PAGE, page).is_err());
    gpu.release_page(page).unwrap();
    assert_eq!(gpu.reserved_bytes(), PAGE);
    gpu.unreserve(rig.base, REGION).unwrap();
    assert_eq!(gpu.reserved_bytes(), 0);
    rig.expect(&[]);
}

#[test]
fn a_reliable_driver_never_fails_silently() {
    let rig = Rig::idle();
    rig.gpu.inject(Fault::every().of(Call::Map).silently());
    assert!(rig.gpu.map(rig.at(0), PAGE, rig.page()).is_err());
}

#[test]
fn the_hook_runs_before_the_call_and_outside_the_lock() {
    let gpu = MockDevice::new(Profile::Cuda);
    let seen = Arc::new(Mutex::new(Vec::new()));
    let (log, inner) = (seen.clone(), gpu.clone());
    gpu.set_hook(move |call| log.lock().unwrap().push((call, inner.reserved_bytes())));
    gpu.free(gpu.allocate(5).unwrap(), 5).unwrap();
    gpu.clear_hook();
    gpu.allocate(5).unwrap();
    assert_eq!(*seen.lock().unwrap(), [(Call::Allocate, 0), (Call::Free, 5)]);
}
