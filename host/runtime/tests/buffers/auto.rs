//! What `auto` opens beside a driver that gives no GPU.

use crate::{rerun_on_stand_in, rerun_with_driver};
use pagequilt_runtime::hip::HipDevice;
use pagequilt_runtime::{Device, DeviceChoice, OpenError};

/// Whether this is the process that has the test's driver. An AMD GPU would be opened before either
/// an error or the mock, so a machine that has one cannot tell.
fn has_the_driver(rerun: impl FnOnce()) -> bool {
    let is_rerun = std::env::var_os("PAGEQUILT_STAND_IN").is_some();
    if !is_rerun && HipDevice::count().is_err_and(|error| error.is_absence()) {
        rerun();
    }
    is_rerun
}

fn assert_the_drivers_error() {
    let (auto, cuda) = (Device::open(DeviceChoice::Auto), Device::open(DeviceChoice::Cuda(0)));
    assert!(matches!(auto, Err(OpenError::Device(_))), "{auto:?}");
    assert_eq!(auto.unwrap_err(), cuda.unwrap_err());
}

#[test]
fn a_driver_that_does_not_start_is_an_error() {
    if has_the_driver(|| rerun_on_stand_in("broken")) {
        assert_the_drivers_error();
    }
}

#[test]
fn a_driver_that_does_not_load_is_an_error() {
    let not_a_library = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml").as_ref();
    // A real driver would be found under the library's other name.
    if Device::open(DeviceChoice::Cuda(0)).is_err()
        && has_the_driver(|| rerun_with_driver(not_a_library, "cuda"))
    {
        assert_the_drivers_error();
    }
}

#[test]
fn a_driver_with_no_gpu_gives_the_mock() {
    if has_the_driver(|| rerun_on_stand_in("no-device")) {
        assert!(matches!(Device::open(DeviceChoice::Auto), Ok(Device::Mock(_))));
    }
}
