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
            let message = error.to_string();
            let names_its_cause = match error {
                OpenError::NoLibrary { library, cause } => {
                    ["libcuda.so", "nvcuda.dll"].iter().any(|name| library.starts_with(name))
                        && !cause.is_empty()
                        && message == format!("cannot load {library}: {cause}")
                }
                OpenError::MissingSymbol { symbol, .. } => message.contains(symbol),
                OpenError::Driver(failed) => {
                    failed.code() != 0 && ["cuInit", "cuDeviceGetCount"].contains(&failed.call())
                }
                _ => false,
            };
            assert!(names_its_cause, "{message}");
        }
    }
}
