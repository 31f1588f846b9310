//! The driver's calls on streams that no device has adopted.

use crate::CudaDevice;
use crate::context::RestoreContext;
use crate::library::{self, StreamOrderedCalls, cu};
use cudarc::driver::sys::{CUcontext, CUresult, CUstream};
use pagequilt::Address;
use pagequilt::hal::{DriverError, Result};
use pagequilt_hal_support::{
    NativeDriver, OpenError, PER_THREAD_STREAM, Raw, StreamIdentity, status,
};
use std::cell::Cell;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

thread_local! {
    /// The context in which this thread last asked for the id of the null stream and of its own, and
    /// the answers. Asking for the current context takes a fraction of that time.
    static DEFAULT_STREAMS: [Cell<(CUcontext, u64)>; 2] =
        const { [const { Cell::new((null_mut(), 0)) }; 2] };
}

/// CUDA as a [`NativeDriver`]. A thread with no current context is given the first GPU's, and a
/// primary context that its last owner has released is started again, as the CUDA runtime would do.
#[derive(Debug)]
pub struct NativeCuda {
    calls: &'static StreamOrderedCalls,
    /// From then on an allocator retains a context, so its end is a reset, which must stay an error.
    has_named_a_device: AtomicBool,
}

impl NativeCuda {
    /// Starts the driver, and opens no device.
    ///
    /// # Errors
    ///
    /// If the driver is missing or too old.
    pub fn open() -> std::result::Result<Self, OpenError> {
        CudaDevice::count()?;
        let calls = library::stream_ordered_calls()?;
        Ok(Self { calls, has_named_a_device: AtomicBool::new(false) })
    }

    /// The usual case of [`identify`](NativeDriver::identify), with nothing between it and the driver.
    ///
    /// # Safety
    ///
    /// The stream is alive.
    #[inline(always)]
    unsafe fn id_unless_capturing(&self, stream: CUstream) -> Option<u64> {
        let (mut capture, mut id, mut context) = (0, 0, null_mut());
        let (stream_id, handle) = (self.calls.stream_id?, Raw::from_ptr(stream));
        // SAFETY: the caller vouches for the stream, and each call writes one value.
        unsafe {
            if (self.calls.is_capturing)(stream, &mut capture) != 0 || capture != 0 {
                return None;
            }
            if handle.0 > PER_THREAD_STREAM.0 {
                return (stream_id(stream, &mut id) == 0).then_some(id);
            }
            if (self.calls.current_context)(&mut context) != 0 || context.is_null() {
                return None;
            }
            DEFAULT_STREAMS.with(|known| {
                let known = &known[usize::from(handle == PER_THREAD_STREAM)];
                if known.get().0 != context {
                    known.set((context, (stream_id(stream, &mut id) == 0).then_some(id)?));
                }
                Some(known.get().1)
            })
        }
    }

    /// # Safety
    ///
    /// The stream is alive.
    #[cold]
    unsafe fn identify_or_explain(&self, stream: CUstream) -> Result<StreamIdentity> {
        // SAFETY: the caller vouches for the stream, and the driver writes one integer.
        let ask = || unsafe {
            let mut id = 0;
            match (crate::driver::captures(stream)?, self.calls.stream_id) {
                (true, _) => Ok(StreamIdentity::Capturing),
                (false, None) => Ok(StreamIdentity::Unknown),
                (false, Some(stream_id)) => status("cuStreamGetId", stream_id(stream, &mut id))
                    .map(|()| StreamIdentity::Unique(id)),
            }
        };
        ask().or_else(|error| {
            let has_ended = error.code() == CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED as i32;
            if has_ended && !self.has_named_a_device.load(Relaxed) {
                restart_context(error)?;
            } else {
                supply_context(error)?;
            }
            ask()
        })
    }
}

/// Succeeds if the thread had failed for want of a context, and now has one.
fn supply_context(error: DriverError) -> Result<()> {
    if error.code() != CUresult::CUDA_ERROR_INVALID_CONTEXT as i32 {
        return Err(error);
    }
    let (mut device, mut context) = (0, null_mut());
    // SAFETY: each call writes one value. The context is never released, so it stays alive.
    unsafe {
        cu!(cuCtxGetCurrent(&mut context))?;
        if !context.is_null() {
            return Err(error);
        }
        cu!(cuDeviceGet(&mut device, 0))?;
        cu!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        cu!(cuCtxSetCurrent(context))
    }
}

/// Succeeds if the thread's context was a primary one, which stays current after its last release.
fn restart_context(error: DriverError) -> Result<()> {
    let (mut device, mut context, mut primary) = (0, null_mut(), null_mut());
    // SAFETY: each call writes one value, and only the reference that is taken here is released.
    unsafe {
        cu!(cuCtxGetCurrent(&mut context))?;
        cu!(cuCtxGetDevice(&mut device)).or_else(|_| cu!(cuDeviceGet(&mut device, 0)))?;
        cu!(cuDevicePrimaryCtxRetain(&mut primary, device))?;
        if primary != context {
            cu!(cuDevicePrimaryCtxRelease_v2(device))?;
            return Err(error);
        }
    }
    Ok(())
}

// SAFETY: each call takes the caller's stream, handles that the driver has just given, and pointers
// to locals of the types that it writes.
#[allow(unsafe_op_in_unsafe_fn, reason = "each body is under the trait's one contract")]
impl NativeDriver for NativeCuda {
    unsafe fn identify(&self, stream: Raw) -> Result<StreamIdentity> {
        match self.id_unless_capturing(stream.as_ptr()) {
            Some(id) => Ok(StreamIdentity::Unique(id)),
            None => self.identify_or_explain(stream.as_ptr()),
        }
    }

    unsafe fn device_of(&self, stream: Raw) -> Result<Option<u8>> {
        let (mut context, mut primary) = (null_mut(), null_mut());
        let (mut device, mut flags, mut active) = (0, 0, 0);
        cu!(cuStreamGetCtx(stream.as_ptr(), &mut context))?;
        let _restore = RestoreContext::switch_to(context)?;
        cu!(cuCtxGetDevice(&mut device))?;
        // Retaining a primary context that is not active would create it.
        cu!(cuDevicePrimaryCtxGetState(device, &mut flags, &mut active))?;
        if active != 0 {
            cu!(cuDevicePrimaryCtxRetain(&mut primary, device))?;
            cu!(cuDevicePrimaryCtxRelease_v2(device))?;
        }
        self.has_named_a_device.store(true, Relaxed);
        Ok(u8::try_from(device).ok().filter(|_| context == primary))
    }

    unsafe fn allocate(&self, stream: Raw, bytes: u64) -> Result<Address> {
        let mut at = 0;
        status("cuMemAllocAsync", (self.calls.allocate)(&mut at, bytes as usize, stream.as_ptr()))?;
        Ok(Address(at))
    }

    unsafe fn free(&self, stream: Raw, at: Address) -> Result<()> {
        status("cuMemFreeAsync", (self.calls.free)(at.0, stream.as_ptr()))
    }
}
