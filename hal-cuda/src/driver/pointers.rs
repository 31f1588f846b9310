//! What the driver knows of addresses that we did not hand out.

use super::Cuda;
use crate::library::cu;
use cudarc::driver::sys::{CUmemorytype, CUpointer_attribute as Attribute, CUresult};
use pagequilt::hal::Result;
use pagequilt_hal_support::{CallMode, Driver};

/// How the driver answers an address that it does not know.
const UNKNOWN: [i32; 2] =
    [CUresult::CUDA_ERROR_INVALID_VALUE as i32, CUresult::CUDA_ERROR_NOT_FOUND as i32];

impl Cuda {
    /// Whether allocations and mappings of device memory cover all of a range.
    pub(crate) fn is_device_memory(&self, mut at: u64, bytes: u64) -> Result<bool> {
        let Some(end) = at.checked_add(bytes) else { return Ok(false) };
        self.enter(CallMode::Relaxed, || {
            while at < end {
                match end_of_device_memory(at) {
                    Ok(Some(next)) if next > at => at = next,
                    Err(error) if !UNKNOWN.contains(&error.code()) => return Err(error),
                    _ => return Ok(false),
                }
            }
            Ok(true)
        })
    }
}

/// The end of the allocation or mapping at an address, if the host cannot see it.
fn end_of_device_memory(at: u64) -> Result<Option<u64>> {
    let attribute = |attribute| {
        let mut value = 0u32;
        // SAFETY: the driver writes at most 32 bits for either attribute, and only looks `at` up.
        unsafe { cu!(cuPointerGetAttribute((&raw mut value).cast(), attribute, at)) }?;
        Result::Ok(value)
    };
    let device_memory = CUmemorytype::CU_MEMORYTYPE_DEVICE as u32;
    if attribute(Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE)? != device_memory
        || attribute(Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED)? != 0
    {
        return Ok(None);
    }
    let (mut base, mut bytes) = (0, 0);
    // SAFETY: the driver writes two integers.
    unsafe { cu!(cuMemGetAddressRange_v2(&mut base, &mut bytes, at)) }?;
    Ok(base.checked_add(bytes as u64))
}
