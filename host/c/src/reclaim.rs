//! Deferred work, trimming and limits.

use crate::arguments::{Context, pointer};
use crate::handles::pagequilt_allocator;
use crate::registry::{Memory, with};
use crate::status::pagequilt_status;
use pagequilt_runtime::config::Limit;
use std::ffi::c_void;
use std::mem::MaybeUninit;

/// Waits for the streams that have freed something, and gives the device all idle memory above the
/// floor. `released` gets the number of bytes, and may be null.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_trim(
    allocator: pagequilt_allocator,
    released: Option<&mut MaybeUninit<u64>>,
) -> pagequilt_status {
    with(allocator, |allocator| {
        let bytes = match &allocator.memory {
            Memory::Device(allocator) => allocator.trim()?,
            Memory::Pinned(pinned) => pinned.trim()?,
        };
        if let Some(released) = released {
            released.write(bytes);
        }
        Ok(())
    })
}

/// Does the work that misses would otherwise do, without waiting for any stream.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_poll(allocator: pagequilt_allocator) -> pagequilt_status {
    with(allocator, |instance| match &instance.memory {
        Memory::Device(allocator) => Ok(allocator.poll()?),
        Memory::Pinned(pinned) => Ok(pinned.poll()?),
    })
}

/// Waits for the whole device, and makes all free memory available to every stream.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_synchronize(allocator: pagequilt_allocator) -> pagequilt_status {
    with(allocator, |allocator| Ok(allocator.synchronize()?))
}

/// Takes memory ahead of need, so that any stream can get `size` bytes with no driver call.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_prewarm(allocator: pagequilt_allocator, size: u64) -> pagequilt_status {
    with(allocator, |allocator| Ok(allocator.prewarm(size)?))
}

/// Sets how much a trim leaves reserved.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_set_floor(
    allocator: pagequilt_allocator,
    size: u64,
) -> pagequilt_status {
    with(allocator, |allocator| {
        allocator.set_floor(size);
        Ok(())
    })
}

/// Sets the most memory to hold, and releases idle memory above it. Live blocks stay.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_set_limit(
    allocator: pagequilt_allocator,
    size: u64,
) -> pagequilt_status {
    with(allocator, |instance| match &instance.memory {
        Memory::Device(allocator) => Ok(allocator.set_limit(Limit::Bytes(size))?),
        Memory::Pinned(pinned) => Ok(pinned.set_limit(Limit::Bytes(size))?),
    })
}

/// Sets the last resort before a request fails for memory, or removes it if `hook` is null. It gets
/// the request's size, may free blocks, and returns whether it did. It runs on the requesting
/// thread, under no lock. A request that is under way may still call the hook that this replaces.
/// The hook is not called again for a request that it makes itself: that fails if it does not fit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_set_reclaim_hook(
    allocator: pagequilt_allocator,
    hook: Option<unsafe extern "C" fn(context: *mut c_void, size: u64) -> bool>,
    context: *mut c_void,
) -> pagequilt_status {
    let context = Context::new(context);
    with(allocator, |allocator| {
        allocator.set_reclaim_hook(move |_, bytes| {
            // SAFETY: the caller gave this function for this context.
            hook.is_some_and(|hook| unsafe { hook(context.get(), bytes) })
        });
        Ok(())
    })
}

/// Sets a hook that hears of a plain or custom segment before it goes back, so that whoever
/// registered it can let go first; or removes it if `hook` is null. It runs on any thread, under no
/// lock, and must neither request memory nor begin a capture. Closing the allocator does not call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_set_release_hook(
    allocator: pagequilt_allocator,
    hook: Option<unsafe extern "C" fn(context: *mut c_void, address: *mut c_void, size: u64)>,
    context: *mut c_void,
) -> pagequilt_status {
    let context = Context::new(context);
    with(allocator, |allocator| {
        allocator.set_release_hook(move |at, bytes| {
            if let Some(hook) = hook {
                // SAFETY: the caller gave this function for this context.
                unsafe { hook(context.get(), pointer(at), bytes) }
            }
        });
        Ok(())
    })
}
