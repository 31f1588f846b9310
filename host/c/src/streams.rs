//! Creating, adopting and ending streams.

use crate::arguments::{check_flags, required};
use crate::handles::{pagequilt_allocator, pagequilt_stream};
use crate::registry::{ask, ending, with};
use crate::status::{Failure, Outcome, pagequilt_status};
use pagequilt_runtime::hal::StreamHandle;
use pagequilt_runtime::{Allocator, Device, Error, StreamId, StreamOptions, TableName};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::without_provenance_mut;

/// The stream will not be destroyed before it is retired. The allocator may then fence it at any
/// time, so what it frees reaches other streams with no help from the caller.
pub const PAGEQUILT_STREAM_LONG_LIVED: u32 = 1;

/// Neither a stream nor a thread waits for this stream to get memory, even at the limit.
pub const PAGEQUILT_STREAM_NEVER_WAITED_FOR: u32 = 2;

/// Both vendors' handle that names a different stream on each thread.
const PER_THREAD_STREAM: usize = 2;

/// Creates a stream that the allocator owns.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_stream_create(
    allocator: pagequilt_allocator,
    stream: Option<&mut MaybeUninit<pagequilt_stream>>,
) -> pagequilt_status {
    with(allocator, |allocator| {
        required(stream, "stream")?.write(allocator.create_stream()?.into());
        Ok(())
    })
}

/// Makes a `cudaStream_t` or `hipStream_t` known; null is the default stream. The per-thread
/// default stream is refused. Without PAGEQUILT_STREAM_LONG_LIVED in `flags`, the stream is touched
/// only during calls that name it, so its owner may destroy it at any other time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_stream_adopt(
    allocator: pagequilt_allocator,
    native: *mut c_void,
    flags: u32,
    stream: Option<&mut MaybeUninit<pagequilt_stream>>,
) -> pagequilt_status {
    with(allocator, |allocator| {
        // SAFETY: the caller passes a stream of this device, and keeps to what `flags` say.
        required(stream, "stream")?.write(unsafe { adopt(allocator, native, flags) }?.into());
        Ok(())
    })
}

/// Makes a created or long-lived stream of `peer`, the allocator of another GPU, known here, so that
/// pagequilt_record_stream can name it. Retire the new handle before the stream is destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_stream_adopt_peer(
    allocator: pagequilt_allocator,
    peer: pagequilt_allocator,
    peer_stream: pagequilt_stream,
    stream: Option<&mut MaybeUninit<pagequilt_stream>>,
) -> pagequilt_status {
    with(allocator, |allocator| {
        let stream = required(stream, "stream")?;
        let adopted =
            ask(peer, |peer| Ok(allocator.register_peer_stream(peer, peer_stream.into())?))?;
        stream.write(adopted.into());
        Ok(())
    })
}

/// `native` is a stream of the allocator's device, and lives as long as `flags` say.
pub(crate) unsafe fn adopt(
    allocator: &Allocator,
    native: *mut c_void,
    flags: u32,
) -> Outcome<StreamId> {
    check_flags(flags, PAGEQUILT_STREAM_LONG_LIVED | PAGEQUILT_STREAM_NEVER_WAITED_FOR)?;
    let mut options = StreamOptions::default();
    let lasting = flags & PAGEQUILT_STREAM_LONG_LIVED != 0;
    if !lasting {
        options = options.foreign();
    }
    if flags & PAGEQUILT_STREAM_NEVER_WAITED_FOR != 0 {
        options = options.never_waited_for();
    }
    let device = allocator.device();
    let handle = match device {
        Device::Cuda(_) | Device::Hip(_) if native.addr() == PER_THREAD_STREAM => {
            return Err(Failure::argument("the per-thread default stream cannot be adopted"));
        }
        // SAFETY: the caller vouches for the stream, and that it lives until it is retired.
        Device::Cuda(cuda) if lasting => unsafe { cuda.adopt_lasting_raw_stream(native.cast()) }?,
        // SAFETY: as above.
        Device::Hip(hip) if lasting => unsafe { hip.adopt_lasting_raw_stream(native) }?,
        // SAFETY: the caller vouches for the stream.
        Device::Cuda(cuda) => unsafe { cuda.adopt_raw_stream(native.cast()) }?,
        // SAFETY: as above.
        Device::Hip(hip) => unsafe { hip.adopt_raw_stream(native) }?,
        Device::Mock(mock) if native.is_null() => mock.default_stream(),
        Device::Mock(mock) => {
            let handle = StreamHandle(native.addr() as u64);
            device.streams().is_capturing(handle)?;
            mock.adopt_stream(handle)
        }
        _ => return Err(Failure::argument("this device has no native streams")),
    };
    let registered = match allocator.register_stream(handle, options) {
        // Abandoned streams keep their slots until the device is synchronised.
        Err(Error::TableFull(TableName::Streams)) if allocator.synchronize().is_ok() => {
            allocator.register_stream(handle, options)
        }
        other => other,
    };
    Ok(registered.inspect_err(|_| _ = device.streams().release_stream(handle))?)
}

pub(crate) fn native_stream(device: &Device, handle: StreamHandle) -> Outcome<*mut c_void> {
    Ok(match device {
        Device::Cuda(cuda) => cuda.raw_stream(handle)?.cast(),
        Device::Hip(hip) => hip.raw_stream(handle)?,
        _ => without_provenance_mut(handle.0 as usize),
    })
}

/// Gives the `cudaStream_t` or `hipStream_t` behind a stream, to queue work on it.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_stream_native(
    allocator: pagequilt_allocator,
    stream: pagequilt_stream,
    native: Option<&mut MaybeUninit<*mut c_void>>,
) -> pagequilt_status {
    with(allocator, |allocator| {
        let handle = allocator.stream_handle(stream.into())?;
        required(native, "native")?.write(native_stream(allocator.device(), handle)?);
        Ok(())
    })
}

/// Waits until the stream's work has ended.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_stream_synchronize(
    allocator: pagequilt_allocator,
    stream: pagequilt_stream,
) -> pagequilt_status {
    with(allocator, |allocator| {
        let handle = allocator.stream_handle(stream.into())?;
        Ok(allocator.device().streams().synchronize_stream(handle)?)
    })
}

/// Ends the handle of a stream that still exists, without waiting. Its blocks stay live. A stream
/// that the allocator created is destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_stream_retire(
    allocator: pagequilt_allocator,
    stream: pagequilt_stream,
) -> pagequilt_status {
    ending(allocator, |allocator| Ok(allocator.retire_stream(stream.into())?))
}

/// Ends the handle of a stream that its owner may have destroyed already. What it freed since its
/// last fence comes back when the device is next synchronised, as by a trim or at the limit.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_stream_abandon(
    allocator: pagequilt_allocator,
    stream: pagequilt_stream,
) -> pagequilt_status {
    ending(allocator, |allocator| Ok(allocator.abandon_stream(stream.into())?))
}
