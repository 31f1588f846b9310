//! Opening, on a machine with or without an NVIDIA driver.

use pagequilt::hal::Device;
use pagequilt_hal_cuda::{CudaDevice, OpenError};
use std::sync::Arc;

#[test]
fn a_device_that_is_not_there_is_a_named_error() {
    let shared = |device| Arc::new(device) as Arc<dyn Device + Send + Sync>;
    let error = CudaDevice::open(64).map(shared).err().expect("ordinals end at 63");
    match CudaDevice::count() {
        Ok(count) => assert_eq!(error, OpenError::NoDevice { vendor: "CUDA", ordinal: 64, count }),
        Err(no_driver) => {
            assert_eq!(error, no_driver);
            assert!(error.to_string().contains("cu"), "{error}");
        }
    }
}
