//! The CUDA functions that HIP has no twin for. A device's primary context is its number plus one.

use crate::device::{hipDeviceCanAccessPeer, hipDeviceGetName, hipDeviceTotalMem};
use crate::memory::{hipMallocAsync, hipMemcpyAsync, pinned};
use crate::state::*;
use crate::streams::{gpu_of, hipStreamGetId, hipStreamIsCapturing, set_record};
use crate::virtual_memory::{Access, Properties, hipMemSetAccess};
use pagequilt::Address;
use pagequilt::hal::{Device, DeviceFences, DeviceSet, VirtualMemory};
use std::cell::Cell;
use std::ffi::c_char;

const NOT_INITIALIZED: Code = Code(3);
const INVALID_CONTEXT: Code = Code(201);
const NOT_FOUND: Code = Code(500);
const CONTEXT_IS_DESTROYED: Code = Code(709);

const MEMORY_TYPE: u32 = 2;
const IS_MANAGED: u32 = 8;
const DEVICE_ORDINAL: u32 = 9;

thread_local! {
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
}

/// Makes a HIP call on the device of the thread's context, which a new thread does not have.
pub(crate) fn in_context(call: impl FnOnce() -> i32) -> Outcome {
    require(CONTEXT.get() != 0, "a call with no current context")?;
    DEVICE.set(CONTEXT.get() - 1);
    outcome(call())
}

fn is_released(context: usize) -> bool {
    tables().retained.get(&(context as u8 - 1)) == Some(&0)
}

/// Asks about a stream. Only the default ones need a current context, and asking without is no breach.
fn about_stream(raw: u64, call: impl FnOnce() -> i32) -> Outcome {
    match CONTEXT.get() {
        0 if raw <= PER_THREAD_STREAM => Err(INVALID_CONTEXT),
        0 => outcome(call()),
        context if raw <= PER_THREAD_STREAM && is_released(context) => Err(CONTEXT_IS_DESTROYED),
        _ => in_context(call),
    }
}

exports! {
    fn cuInit(flags: u32) {
        require(flags == 0, "cuInit with flags")?;
        outcome(driver().start_failure)?;
        tables().initialized = true;
    }

    fn cuDriverGetVersion(version: &mut i32) {
        *version = 13_000;
    }

    fn cuGetErrorName(_code: i32, name: &mut *const c_char) {
        *name = c"CUDA_ERROR_FROM_THE_STAND_IN".as_ptr();
    }

    fn cuGetErrorString(code: i32, text: &mut *const c_char) {
        cuGetErrorName(code, text);
    }

    fn cuDeviceGetCount(count: &mut i32) {
        tables().initialized.then_some(()).ok_or(NOT_INITIALIZED)?;
        *count = driver().gpus.len() as i32;
    }

    fn cuDeviceGet(device: &mut i32, ordinal: i32) {
        *device = gpu_at(ordinal)?.ordinal().into();
    }

    fn cuDeviceGetName(name: *mut u8, capacity: i32, device: i32) {
        outcome(hipDeviceGetName(name, capacity, device))?;
    }

    fn cuDeviceTotalMem_v2(bytes: &mut u64, device: i32) {
        outcome(hipDeviceTotalMem(bytes, device))?;
    }

    fn cuDeviceCanAccessPeer(can: &mut i32, device: i32, peer: i32) {
        outcome(hipDeviceCanAccessPeer(can, device, peer))?;
    }

    fn cuDeviceGetAttribute(value: &mut i32, attribute: u32, device: i32) {
        let gpu = gpu_at(device)?;
        *value = match attribute {
            18 => gpu.is_integrated().into(),
            // The compute capability's major number.
            75 => 9,
            // Virtual memory, and RDMA on it.
            102 | 110 => gpu.virtual_memory().is_some().into(),
            103 => gpu.sharing().is_some().into(),
            115 => gpu.ordered_memory().is_some().into(),
            // The nearest NUMA node, of a host that has none. Older drivers do not know it.
            134 => gpu.host_pages().map(|_| -1).ok_or(INVALID_VALUE)?,
            _ => return require(false, "an unknown attribute"),
        };
    }

    fn cuDevicePrimaryCtxRetain(context: &mut usize, device: i32) {
        let ordinal = gpu_at(device)?.ordinal();
        *tables().retained.entry(ordinal).or_default() += 1;
        *context = usize::from(ordinal) + 1;
    }

    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        let ordinal = gpu_at(device)?.ordinal();
        tables().retained.entry(ordinal).and_modify(|count| *count = count.saturating_sub(1));
    }

    fn cuDevicePrimaryCtxGetState(device: i32, flags: &mut u32, active: &mut i32) {
        let ordinal = gpu_at(device)?.ordinal();
        *flags = 0;
        *active = tables().retained.get(&ordinal).is_some_and(|&count| count > 0).into();
    }

    fn cuCtxDestroy_v2(_context: usize) {
        require(false, "a primary context cannot be destroyed")?;
    }

    fn cuCtxGetCurrent(context: &mut usize) {
        *context = CONTEXT.get();
    }

    fn cuCtxSetCurrent(context: usize) {
        require(context <= driver().gpus.len(), "an unknown context")?;
        CONTEXT.set(context);
        DEVICE.set(context.saturating_sub(1));
    }

    fn cuCtxGetDevice(device: &mut i32) {
        *device = CONTEXT.get().checked_sub(1).ok_or(INVALID_CONTEXT)? as i32;
    }

    fn cuStreamGetCtx(raw: u64, context: &mut usize) {
        about_stream(raw, || answer(require(stream(raw).0 != 0, "an unknown stream's context")))?;
        *context = gpu_of(raw) + 1;
    }

    fn cuStreamGetId(raw: u64, id: &mut u64) {
        about_stream(raw, || hipStreamGetId(raw, id))?;
    }

    fn cuStreamIsCapturing(raw: u64, status: &mut u32) {
        about_stream(raw, || hipStreamIsCapturing(raw, status))?;
    }

    fn cuMemAllocAsync(at: Option<&mut u64>, bytes: u64, raw: u64) {
        let at = at.ok_or(INVALID_VALUE)?;
        in_context(|| hipMallocAsync(at, bytes, raw))?;
    }

    fn cuPointerGetAttribute(value: &mut i32, attribute: u32, at: u64) {
        let owner = driver().gpus.iter().find(|gpu| gpu.owns(Address(at))).ok_or(INVALID_VALUE);
        *value = match attribute {
            MEMORY_TYPE if pinned(at).is_some() || gpu().is_on_host(Address(at)) => 1,
            MEMORY_TYPE => owner.map(|_| 2)?,
            IS_MANAGED => owner.map(|_| 0)?,
            DEVICE_ORDINAL => owner?.ordinal().into(),
            _ => return require(false, "an unknown attribute of a pointer"),
        };
    }

    fn cuMemGetAddressRange_v2(base: &mut u64, bytes: &mut u64, at: u64) {
        let extent = driver().gpus.iter().find_map(|gpu| gpu.extent_around(Address(at)));
        (Address(*base), *bytes) = extent.ok_or(NOT_FOUND)?;
    }

    fn cuCtxRecordEvent(context: usize, event: u64) {
        require(context == CONTEXT.get(), "an event of another context")?;
        in_context(|| 0)?;
        set_record(event, gpu().record_device_fence()?, None)?;
    }

    // The handle is the allocation's address. Nothing can open it.
    fn cuIpcGetMemHandle(handle: &mut [u8; 64], at: u64) {
        let before = tables().plain.range(..=at).next_back().map(|(&base, &bytes)| (base, bytes));
        let (base, _) = before.filter(|(base, bytes)| at - base < *bytes).ok_or(INVALID_VALUE)?;
        handle.fill(0);
        handle[..8].copy_from_slice(&base.to_le_bytes());
    }

    fn cuCtxEnablePeerAccess(peer: usize, flags: u32) {
        let known = (1..=driver().gpus.len()).contains(&peer) && peer != CONTEXT.get();
        require(known && flags == 0, "peer access to an unknown context, or with flags")?;
        in_context(|| 0)?;
        driver().gpus[peer - 1].open_plain_memory_to(DeviceSet::only(gpu().ordinal()));
    }

    fn cuMemGetAllocationGranularity(bytes: &mut u64, properties: &Properties, _option: u32) {
        in_context(|| answer(properties.check()))?;
        *bytes = gpu().granularity();
    }

    fn cuMemSetAccess(at: u64, bytes: u64, list: *const Access, count: usize) {
        // SAFETY: the caller's list has `count` descriptors.
        for access in unsafe { std::slice::from_raw_parts(list, count) } {
            in_context(|| hipMemSetAccess(at, bytes, access, 1))?;
        }
    }

    fn cuMemcpyHtoDAsync_v2(to: *mut u8, from: *const u8, count: usize, raw: u64) {
        in_context(|| hipMemcpyAsync(to, from, count, 1, raw))?;
    }

    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: *const u8, count: usize, raw: u64) {
        in_context(|| hipMemcpyAsync(to, from, count, 2, raw))?;
    }

    fn cuMemcpyPeerAsync(to: *mut u8, _its: usize, from: *const u8, _theirs: usize, count: usize, raw: u64) {
        outcome(cuMemcpyDtoDAsync_v2(to, from, count, raw))?;
    }

    fn cuMemcpyDtoDAsync_v2(to: *mut u8, from: *const u8, count: usize, raw: u64) {
        in_context(|| hipMemcpyAsync(to, from, count, 3, raw))?;
    }
}
