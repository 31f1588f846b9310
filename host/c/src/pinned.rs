//! Pinned host memory.

use crate::arguments::{self, required, text};
use crate::handles::{pagequilt_allocator, pagequilt_stream};
use crate::registry::{self, Memory, ask, with};
use crate::status::{Failure, Outcome, boundary, pagequilt_status};
use pagequilt_runtime::pinned::RawPinnedAllocator;
use pagequilt_runtime::{Address, Allocator, Error};
use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

#[inline(always)]
fn with_pinned(
    handle: pagequilt_allocator,
    body: impl FnOnce(&RawPinnedAllocator) -> Outcome,
) -> pagequilt_status {
    with(handle, |instance| match &instance.memory {
        Memory::Pinned(pinned) => body(pinned),
        _ => Err(Failure::argument("`pinned` was not opened by pagequilt_pinned_open")),
    })
}

/// Runs `body` on an allocator that has a real device.
fn on_device<T>(
    handle: pagequilt_allocator,
    body: impl FnOnce(&Allocator) -> Outcome<T>,
) -> Outcome<T> {
    ask(handle, |instance| match &instance.memory {
        Memory::Device(allocator) => body(allocator),
        _ => Err(Failure::argument("`allocator` is a pinned one, not a device's")),
    })
}

fn with_buffer(
    pinned: pagequilt_allocator,
    buffer: *const c_void,
    allocator: pagequilt_allocator,
    body: impl FnOnce(&RawPinnedAllocator, Address, &Allocator) -> Result<(), Error>,
) -> pagequilt_status {
    with_pinned(pinned, |pinned| {
        on_device(allocator, |allocator| Ok(body(pinned, arguments::address(buffer), allocator)?))
    })
}

/// Opens a caching allocator of pinned host memory for the device of `allocator`, which it may
/// outlive. `settings`, such as "limit:8GiB", may be null; the environment's are not read.
///
/// pagequilt_free, pagequilt_close, pagequilt_trim, pagequilt_poll and the calls for limits and
/// statistics take the new handle too. Closing it waits for the work on its buffers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_pinned_open(
    allocator: pagequilt_allocator,
    settings: *const c_char,
    pinned: Option<&mut MaybeUninit<pagequilt_allocator>>,
) -> pagequilt_status {
    boundary(|| {
        let handle = required(pinned, "pinned")?;
        // SAFETY: the caller passes a C string.
        let settings = unsafe { text(settings, "settings") }?.unwrap_or_default();
        let config = settings.parse().map_err(Error::from)?;
        let pinned = on_device(allocator, |it| Ok(RawPinnedAllocator::new(it.device(), config)?))?;
        handle.write(registry::insert_memory(Memory::Pinned(Box::new(pinned)))?);
        Ok(())
    })
}

/// Allocates a buffer that the CPU may use at once, and the device at the same address. After its
/// pagequilt_free it is reused only once the work that was noted on it has ended. At the limit, this
/// waits for such work.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_pinned_allocate(
    pinned: pagequilt_allocator,
    size: u64,
    buffer: Option<&mut MaybeUninit<*mut c_void>>,
) -> pagequilt_status {
    with_pinned(pinned, |pinned| {
        let buffer = required(buffer, "buffer")?;
        buffer.write(std::ptr::with_exposed_provenance_mut(pinned.allocate(size)?.0 as _));
        Ok(())
    })
}

/// Queues a copy from `offset` in a buffer to the device, on a stream of `allocator`, and notes the
/// work. It comes after other streams' work that writes the buffer. A capturing stream is refused.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_pinned_copy_to_device(
    pinned: pagequilt_allocator,
    buffer: *const c_void,
    offset: u64,
    allocator: pagequilt_allocator,
    stream: pagequilt_stream,
    to: *mut c_void,
    size: u64,
) -> pagequilt_status {
    with_buffer(pinned, buffer, allocator, |pinned, buffer, owner| {
        pinned.copy_to_device(
            (buffer, offset),
            arguments::address(to),
            size,
            (owner, stream.into()),
        )
    })
}

/// Queues a copy from the device to `offset` in a buffer, on a stream of `allocator`, and notes the
/// work. It comes after other streams' work on the buffer. A capturing stream is refused.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_pinned_copy_from_device(
    pinned: pagequilt_allocator,
    buffer: *mut c_void,
    offset: u64,
    allocator: pagequilt_allocator,
    stream: pagequilt_stream,
    from: *const c_void,
    size: u64,
) -> pagequilt_status {
    with_buffer(pinned, buffer, allocator, |pinned, buffer, owner| {
        let from = arguments::address(from);
        pinned.copy_from_device((buffer, offset), from, size, (owner, stream.into()))
    })
}

/// Notes that the work queued so far on a stream of `allocator` uses a buffer: call it after your
/// own copies and kernels. The stream is not touched again. A capturing stream is refused.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_pinned_record_use(
    pinned: pagequilt_allocator,
    buffer: *const c_void,
    allocator: pagequilt_allocator,
    stream: pagequilt_stream,
) -> pagequilt_status {
    with_buffer(pinned, buffer, allocator, |pinned, buffer, owner| {
        pinned.record_use(buffer, owner, stream.into())
    })
}

/// Waits until the work that was noted on a buffer has ended, and for no later work.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_pinned_wait(
    pinned: pagequilt_allocator,
    buffer: *const c_void,
) -> pagequilt_status {
    with_pinned(pinned, |pinned| Ok(pinned.wait(arguments::address(buffer))?))
}

/// Lets your own work on the GPU of `allocator` use all buffers, present and future. The copies
/// above do so themselves.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_pinned_share_with(
    pinned: pagequilt_allocator,
    allocator: pagequilt_allocator,
) -> pagequilt_status {
    with_pinned(pinned, |pinned| on_device(allocator, |peer| Ok(pinned.share_with(peer.device())?)))
}
