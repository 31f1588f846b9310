//! Whether a released page's memory returns while its reservation lives.
//!
//! In ROCm 7.2 it does not. The bug is in ROCr, which some users patch alone, so the version cannot
//! say. Other processes move the free memory too, so only an exact answer, twice, counts as a yes.

use pagequilt::hal::{Device, DeviceSet, PageFlags, Result, VirtualMemory};

/// The test's page, in granules: large against the driver's own small allocations.
const GRANULES: u64 = 16;
const ROUNDS: usize = 2;

/// False if in doubt. What a failure leaves behind goes when the device is dropped.
pub(crate) fn release_returns_memory(device: &dyn Device) -> bool {
    let Some(memory) = device.virtual_memory() else { return false };
    (0..ROUNDS).all(|_| one_round(device, memory) == Ok(true))
}

fn one_round(device: &dyn Device, memory: &dyn VirtualMemory) -> Result<bool> {
    let granule = memory.granularity();
    let bytes = granule.saturating_mul(GRANULES);
    let base = memory.reserve(bytes)?;
    let page = memory.create_page(bytes, PageFlags::empty())?;
    memory.map(base, bytes, page)?;
    memory.grant_access(base, bytes, DeviceSet::only(device.ordinal()))?;
    let mapped = device.free_bytes()?;
    memory.unmap(base, bytes)?;
    memory.release_page(page)?;
    let released = device.free_bytes()?;
    memory.unreserve(base, bytes)?;
    let unreserved = device.free_bytes()?;
    // Page tables may come and go with the page.
    let about = |found: u64, expected: u64| found.abs_diff(expected) <= 2 * granule;
    Ok(about(released, mapped.saturating_add(bytes)) && about(unreserved, released))
}
