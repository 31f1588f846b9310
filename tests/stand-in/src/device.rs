use crate::state::*;
use crate::{kernels, memory};
use pagequilt::hal::{Device, Probe};
use pagequilt_hal_mock::Profile;
use std::mem::replace;

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> i32 {
    LAST_ERROR.replace(0)
}

exports! {
    fn hipRuntimeGetVersion(version: &mut i32) {
        *version = driver().version;
    }

    fn hipGetDeviceCount(count: &mut i32) {
        outcome(driver().start_failure)?;
        *count = driver().gpus.len() as i32;
    }

    fn hipGetDevice(device: &mut i32) {
        *device = DEVICE.get() as i32;
    }

    fn hipSetDevice(device: i32) {
        DEVICE.set(gpu_at(device)?.ordinal().into());
    }

    fn hipDeviceGetName(name: *mut u8, capacity: i32, device: i32) {
        let text = format!("stand-in ({})\0", gpu_at(device)?.profile());
        require(text.len() <= capacity as usize, "the name's buffer is too short")?;
        // SAFETY: the caller's buffer has `capacity` bytes.
        unsafe { name.copy_from(text.as_ptr(), text.len()) };
    }

    fn hipDeviceGetAttribute(value: &mut i32, attribute: u32, device: i32) {
        let gpu = gpu_at(device)?;
        *value = match attribute {
            16 => gpu.is_integrated().into(),
            // The architecture: gfx1201, or else gfx942.
            23 => if gpu.profile() == Profile::Gfx1201 { 12 } else { 9 },
            61 => if gpu.profile() == Profile::Gfx1201 { 0 } else { 4 },
            88 => gpu.ordered_memory().is_some().into(),
            89 => gpu.virtual_memory().is_some().into(),
            94 if driver().version >= 71_300_000 => gpu.virtual_memory().is_some().into(),
            10_017 => 100_000,
            _ => return require(false, "an unknown attribute"),
        };
    }

    fn hipDeviceTotalMem(bytes: &mut u64, device: i32) {
        *bytes = gpu_at(device)?.total_bytes();
    }

    fn hipDeviceCanAccessPeer(can: &mut i32, device: i32, peer: i32) {
        *can = (gpu_at(device)?.ordinal() != gpu_at(peer)?.ordinal()).into();
    }

    fn hipMemGetInfo as cuMemGetInfo_v2(free: &mut u64, total: &mut u64) {
        (*free, *total) = (gpu().free_bytes()?, gpu().total_bytes());
    }

    fn hipDeviceSynchronize as cuCtxSynchronize() {
        // This is the mock's synchronisation too.
        kernels::report_mismatches(gpu().mismatches()?);
        memory::trim_to_thresholds()?;
    }

    fn hipThreadExchangeStreamCaptureMode as cuThreadExchangeStreamCaptureMode(mode: &mut u32) {
        require(*mode <= 2, "an unknown capture mode")?;
        CAPTURE_MODE.set(replace(mode, CAPTURE_MODE.get()));
    }
}
