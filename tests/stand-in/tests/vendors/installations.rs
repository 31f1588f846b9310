//! Drivers that are absent, broken, old or odd.

use crate::{LIBRARIES, function, with_installation, with_stand_in};
use pagequilt::hal::{Device, DeviceSet, PageFlags};
use pagequilt_hal_cuda::{CudaDevice, OpenError};
use pagequilt_hal_hip::HipDevice;
use std::fs;
use std::path::Path;

fn failures() -> [OpenError; 2] {
    [CudaDevice::open(0).unwrap_err(), HipDevice::open(0).unwrap_err()]
}

/// Misspells a function's name in both libraries.
fn remove_symbol(root: &Path, symbol: &str) {
    let name = [b"\0", symbol.as_bytes(), b"\0"].concat();
    let mut file = fs::read(root.join(LIBRARIES[0])).unwrap();
    let at = file.windows(name.len()).position(|window| window == name).unwrap();
    file[at + 1] = b'_';
    LIBRARIES.iter().for_each(|library| fs::write(root.join(library), &file).unwrap());
}

#[test]
fn a_driver_with_no_device_is_an_absence() {
    with_stand_in("no-device", || {
        assert_eq!([CudaDevice::count(), HipDevice::count()], [Ok(0), Ok(0)]);
        assert_eq!(failures().map(|error| error.is_absence()), [true; 2]);
    });
}

#[test]
fn a_driver_that_fails_to_start_is_no_absence() {
    with_stand_in("broken", || {
        for error in failures() {
            assert!(matches!(error, OpenError::Driver(failed) if failed.code() == 999), "{error}");
            assert!(!error.is_absence());
        }
    });
}

#[test]
fn a_driver_that_lacks_a_symbol_is_no_absence() {
    let alter = |root: &Path, _: &mut _| {
        ["cuDeviceGetCount", "hipGetDeviceCount"]
            .iter()
            .for_each(|symbol| remove_symbol(root, symbol));
    };
    with_installation("cuda", alter, || {
        for error in failures() {
            assert!(!error.is_absence() && error.to_string().contains("Count;"), "{error}");
        }
    });
}

#[test]
fn a_library_that_is_there_and_does_not_load_is_no_absence() {
    let alter = |root: &Path, _: &mut _| {
        for name in ["libcuda.so", "libcuda.so.1", "libamdhip64.so"] {
            fs::write(root.join("lib").join(name), "cut short").unwrap();
        }
    };
    with_installation("cuda", alter, || {
        for error in failures() {
            assert!(matches!(error, OpenError::NoLibrary { .. }) && !error.is_absence(), "{error}");
        }
    });
}

#[test]
fn a_cuda_before_12_5_opens_without_device_fences() {
    with_installation(
        "cuda",
        |root, _| remove_symbol(root, "cuCtxRecordEvent"),
        || {
            assert!(CudaDevice::open(0).unwrap().device_fences().is_none());
        },
    );
}

#[test]
fn rocm_is_found_where_pip_puts_it() {
    let alter = |root: &Path, command: &mut std::process::Command| {
        let folder = root.join("lib/python3.12/site-packages/_rocm_sdk_core/lib");
        fs::create_dir_all(&folder).unwrap();
        fs::rename(root.join(LIBRARIES[1]), folder.join("libamdhip64.so.7")).unwrap();
        command.env_remove("ROCM_PATH").env("VIRTUAL_ENV", root);
    };
    // An installation of the machine's own comes first, and also gives a version.
    with_installation("7.14", alter, || assert!(HipDevice::driver_version().unwrap() >= (6, 0)));
}

#[test]
fn an_integrated_gpu_says_so() {
    with_stand_in("integrated", || {
        assert!(CudaDevice::open(0).unwrap().is_integrated());
        assert!(HipDevice::open(0).unwrap().is_integrated());
    });
}

#[test]
fn pages_have_the_flags_that_they_were_asked_for() {
    with_stand_in("cuda", || {
        let device = CudaDevice::open(0).unwrap();
        let memory = device.virtual_memory().unwrap();
        assert!(!device.is_integrated());
        assert_eq!(memory.offered_page_flags(), PageFlags::all());
        assert_eq!(device.held_bytes(), 0, "the page that was tried out has gone back");
        let flags_at = function::<extern "C" fn(u64) -> i32>(LIBRARIES[0], "stand_in_page_flags");
        for flags in (0..=PageFlags::all().bits()).map(PageFlags::from_bits_retain) {
            let bytes = memory.granularity();
            let at = memory.reserve(bytes).unwrap();
            memory.map(at, bytes, memory.create_page(bytes, flags).unwrap()).unwrap();
            memory.grant_access(at, bytes, DeviceSet::only(0)).unwrap();
            assert_eq!(flags_at(at.0), flags.bits().into());
        }
    });
}

#[test]
fn rdma_is_not_offered_where_the_driver_claims_it_and_then_refuses_access() {
    with_stand_in("wsl", || {
        let device = CudaDevice::open(0).unwrap();
        assert_eq!(device.virtual_memory().unwrap().offered_page_flags(), PageFlags::EXPORTABLE);
        assert_eq!(device.held_bytes(), 0);
    });
}

#[test]
fn a_full_device_does_not_settle_which_flags_work() {
    with_stand_in("cuda", || {
        let device = CudaDevice::open(0).unwrap();
        let leave_free = function::<extern "C" fn(u64)>(LIBRARIES[0], "stand_in_leave_free");
        for (free_bytes, offered) in [(0, PageFlags::empty()), (u64::MAX, PageFlags::all())] {
            leave_free(free_bytes);
            assert_eq!(device.virtual_memory().unwrap().offered_page_flags(), offered);
        }
    });
}
