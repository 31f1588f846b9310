//! The pair of functions that PyTorch's `CUDAPluggableAllocator` loads.

use crate::arguments::{self, pointer, required, unknown};
use crate::handles::pagequilt_allocator;
use crate::registry::{self, Instance, ask, ending};
use crate::settings::pagequilt_open_options;
use crate::status::{Outcome, boundary, pagequilt_status};
use crate::streams::adopt;
use pagequilt_runtime::{Allocator, Device, DeviceChoice, StreamId};
use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// PyTorch tells the pair neither of uses on other streams nor of captures, which a fence behind the
/// whole device would break.
const DEFAULTS: &CStr = c"cross_stream:all_finished,device_fence:False";

/// Each GPU's handle, or 0. A lock here could stay held for ever in a forked child.
static ALLOCATORS: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];

fn allocator_of(device: c_int) -> Outcome<pagequilt_allocator> {
    let ordinal = usize::try_from(device).map_err(|_| unknown("device", device))?;
    let known = ALLOCATORS.get(ordinal);
    if let Some(id @ 1..) = known.map(|known| known.load(Acquire)) {
        return Ok(pagequilt_allocator { id });
    }
    let gpu = Device::open(DeviceChoice::Cuda(ordinal))
        .or_else(|no_cuda| Device::open(DeviceChoice::Hip(ordinal)).map_err(|_| no_cuda))?;
    let known = known.ok_or_else(|| unknown("device", device))?;
    let options = pagequilt_open_options { defaults: DEFAULTS.as_ptr(), ..Default::default() };
    // SAFETY: its one pointer is a C string.
    let config = unsafe { options.config() }?;
    let opened = registry::insert(Allocator::builder().config(config).build(gpu)?)?;
    match known.compare_exchange(0, opened.id, AcqRel, Acquire) {
        Ok(_) => Ok(opened),
        // SAFETY: another thread was first, and none knows this one's handle.
        Err(id) => unsafe { registry::remove(opened) }.map(|()| pagequilt_allocator { id }),
    }
}

/// `native` is a stream of the allocator's device, and lives during the calls that name it.
unsafe fn stream_of(allocator: &Instance, native: *mut c_void) -> Outcome<StreamId> {
    if let Some(&known) = allocator.pluggable_streams.lock().get(&native.addr()) {
        return Ok(known);
    }
    // SAFETY: the caller vouches for the stream. This may run hooks, so no lock is held.
    let adopted = unsafe { adopt(allocator, native, 0) }?;
    let first = *allocator.pluggable_streams.lock().entry(native.addr()).or_insert(adopted);
    if first != adopted {
        allocator.abandon_stream(adopted)?;
    }
    Ok(first)
}

/// Gives the allocator behind the pluggable pair for one GPU, to trim it or read its statistics.
/// It is opened on first use, with the environment's settings over
/// "cross_stream:all_finished,device_fence:False". Do not close it.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_pluggable_allocator(
    device: c_int,
    allocator: Option<&mut MaybeUninit<pagequilt_allocator>>,
) -> pagequilt_status {
    boundary(|| {
        required(allocator, "allocator")?.write(allocator_of(device)?);
        Ok(())
    })
}

/// Allocates for a native stream of a GPU, or returns null and sets the last error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_pluggable_alloc(
    size: usize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    let mut address = null_mut();
    boundary(|| {
        ask(allocator_of(device)?, |allocator| {
            // SAFETY: the stream lives during this call, and is touched only during such calls.
            let stream = unsafe { stream_of(allocator, stream) }?;
            address = pointer(allocator.allocate(size as u64, stream)?.address());
            Ok(())
        })
    });
    address
}

/// Frees what pagequilt_pluggable_alloc gave. The size and the stream are not used. A bad address
/// only sets the last error.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_pluggable_free(
    address: *mut c_void,
    _size: usize,
    device: c_int,
    _stream: *mut c_void,
) {
    boundary(|| {
        ending(allocator_of(device)?, |allocator| {
            Ok(allocator.free_address(arguments::address(address))?)
        });
        Ok(())
    });
}
