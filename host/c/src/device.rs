//! Opening, describing and closing a device's allocator.

use crate::arguments::{Versioned, required, text, write_versioned};
use crate::handles::pagequilt_allocator;
use crate::registry::{self, with};
use crate::settings::pagequilt_open_options;
use crate::status::{Failure, boundary, pagequilt_status};
use pagequilt_runtime::cuda::CudaDevice;
use pagequilt_runtime::hip::HipDevice;
use pagequilt_runtime::{Allocator, DeviceChoice, OpenError};
use std::ffi::c_char;
use std::mem::MaybeUninit;

/// A device's facts.
#[repr(C)]
#[derive(Debug)]
pub struct pagequilt_device_info {
    /// The struct's sizeof.
    pub struct_size: usize,
    /// All the memory that it has.
    pub total_bytes: u64,
    /// The memory that no process is using now.
    pub free_bytes: u64,
    /// Such as "mock" or "cuda:0 (NVIDIA H100)".
    pub name: [c_char; 128],
}

impl Default for pagequilt_device_info {
    fn default() -> Self {
        Self { struct_size: 0, total_bytes: 0, free_bytes: 0, name: [0; 128] }
    }
}

// SAFETY: it is `repr(C)`, and all numbers.
unsafe impl Versioned for pagequilt_device_info {
    const FIRST_SIZE: usize = 152;
}

/// Counts the devices of a kind: "cuda", "hip" or "mock". A missing driver is
/// PAGEQUILT_NO_DEVICE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_device_count(
    kind: *const c_char,
    count: Option<&mut MaybeUninit<usize>>,
) -> pagequilt_status {
    boundary(|| {
        // SAFETY: the caller passes a C string.
        let found = match required(unsafe { text(kind, "kind") }?, "kind")? {
            "cuda" => CudaDevice::count(),
            "hip" => HipDevice::count(),
            "mock" => Ok(1),
            other => Err(Failure::argument(format_args!("{other:?} is not cuda, hip or mock")))?,
        };
        required(count, "count")?.write(found.map_err(OpenError::from)?);
        Ok(())
    })
}

/// Opens an allocator on `cuda[:N]`, `hip[:N]`, `mock`, or `auto`: the first of those that exists.
/// Under `auto`, a driver that is installed and does not start is an error.
/// `settings`, such as "limit:8GiB", apply on top of the environment's, and may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_open(
    device: *const c_char,
    settings: *const c_char,
    allocator: Option<&mut MaybeUninit<pagequilt_allocator>>,
) -> pagequilt_status {
    let struct_size = size_of::<pagequilt_open_options>();
    let options = pagequilt_open_options { struct_size, settings, ..Default::default() };
    // SAFETY: the caller passes C strings.
    unsafe { pagequilt_open_with(device, &options, allocator) }
}

/// pagequilt_open with defaults that the environment overrides, and a listener for warnings. Null
/// `options` are the defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_open_with(
    device: *const c_char,
    options: *const pagequilt_open_options,
    allocator: Option<&mut MaybeUninit<pagequilt_allocator>>,
) -> pagequilt_status {
    boundary(|| {
        let allocator = required(allocator, "allocator")?;
        // SAFETY: the caller passes a C string.
        let choice: DeviceChoice =
            required(unsafe { text(device, "device") }?, "device")?.parse()?;
        // SAFETY: the caller passes its struct.
        let config = unsafe { pagequilt_open_options::read(options)?.config() }?;
        allocator.write(registry::insert(Allocator::builder().config(config).open(choice)?)?);
        Ok(())
    })
}

/// Waits for the device, gives back all memory, live blocks included, and ends every handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_close(allocator: pagequilt_allocator) -> pagequilt_status {
    // SAFETY: the header forbids closing during another thread's call.
    boundary(|| unsafe { registry::remove(allocator) })
}

/// Describes an allocator's device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_get_device_info(
    allocator: pagequilt_allocator,
    info: *mut pagequilt_device_info,
) -> pagequilt_status {
    with(allocator, |allocator| {
        let device = allocator.device();
        let (total_bytes, free_bytes) = (device.total_bytes(), device.free_bytes()?);
        let mut found = pagequilt_device_info { total_bytes, free_bytes, ..Default::default() };
        for (place, byte) in found.name[..127].iter_mut().zip(device.to_string().bytes()) {
            *place = byte as c_char;
        }
        // SAFETY: the caller passes its struct.
        unsafe { write_versioned(info, "info", found) }
    })
}
