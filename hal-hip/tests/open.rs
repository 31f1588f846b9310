//! Opening where there is no AMD GPU.

use pagequilt::hal::Device;
use pagequilt_hal_hip::{HipDevice, OpenError};
use std::sync::Arc;

fn open_in(library: &str) -> OpenError {
    // SAFETY: neither library has a HIP function, so none is called.
    let device = unsafe { HipDevice::open_in(library, 0) };
    device.map(|device| Arc::new(device) as Arc<dyn Device + Send + Sync>).err().expect("no HIP")
}

#[test]
fn a_missing_library_is_named() {
    let error = open_in("/absent/libamdhip64.so");
    let message = error.to_string();
    assert!(error.is_absence(), "{message}");
    assert!(message.starts_with("cannot load /absent/libamdhip64.so: "), "{message}");
}

#[test]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn a_missing_symbol_is_named() {
    let symbol = "hipRuntimeGetVersion";
    assert_eq!(
        open_in("libc.so.6"),
        OpenError::MissingSymbol { library: "libc.so.6".into(), symbol }
    );
}

#[test]
#[ignore = "needs ROCm and no AMD GPU: .ci/steps/hip-rocm.sh"]
fn the_real_library_has_every_symbol_and_no_device() {
    assert!(HipDevice::driver_version().unwrap() >= (6, 0));
    assert_eq!(HipDevice::count(), Ok(0));
    assert_eq!(HipDevice::open(0).unwrap_err().to_string(), "no HIP device 0: the driver found 0");
}
