//! Graph capture, and checkpoints of a graph's pool.

use crate::arguments::required;
use crate::handles::{
    pagequilt_allocator, pagequilt_capture, pagequilt_checkpoint, pagequilt_pool,
};
use crate::registry::{ending, fresh_number, with};
use crate::status::{Failure, pagequilt_status};
use std::mem::MaybeUninit;

/// Declares a capture into `pool`, before the driver's capture begins. Until it ends, no call does
/// anything that could break it. Route the capturing streams to the pool as well. From now on the
/// pool's addresses keep their pages until it is released.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_capture_begin(
    allocator: pagequilt_allocator,
    pool: pagequilt_pool,
    capture: Option<&mut MaybeUninit<pagequilt_capture>>,
) -> pagequilt_status {
    with(allocator, |allocator| {
        required(capture, "capture")?.write(allocator.begin_capture(pool.into())?.into());
        Ok(())
    })
}

/// Declares a capture that has no pool of its own, as another library's has. Until it ends, no call
/// does anything that could break it. Ending or aborting it leaves nothing to release.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_capture_declare(
    allocator: pagequilt_allocator,
    capture: Option<&mut MaybeUninit<pagequilt_capture>>,
) -> pagequilt_status {
    with(allocator, |allocator| {
        required(capture, "capture")?.write(allocator.declare_capture()?.into());
        Ok(())
    })
}

/// Ends a capture that made a graph. The graph has a reference to the pool: release it when the
/// graph is destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_capture_end(
    allocator: pagequilt_allocator,
    capture: pagequilt_capture,
) -> pagequilt_status {
    ending(allocator, |allocator| Ok(allocator.end_capture(capture.into())?))
}

/// Ends a capture that failed, and leaves no reference behind.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_capture_abort(
    allocator: pagequilt_allocator,
    capture: pagequilt_capture,
) -> pagequilt_status {
    ending(allocator, |allocator| Ok(allocator.abort_capture(capture.into())?))
}

/// Records which of a pool's blocks are live.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_checkpoint_create(
    allocator: pagequilt_allocator,
    pool: pagequilt_pool,
    checkpoint: Option<&mut MaybeUninit<pagequilt_checkpoint>>,
) -> pagequilt_status {
    with(allocator, |allocator| {
        let checkpoint = required(checkpoint, "checkpoint")?;
        let (id, mut blocks) = (fresh_number(), Vec::new());
        allocator.checkpoint(pool.into(), &mut blocks)?;
        allocator.checkpoints.lock().insert(id, (pool.into(), blocks));
        checkpoint.write(pagequilt_checkpoint { id });
        Ok(())
    })
}

fn unknown_checkpoint() -> Failure {
    let message = "the checkpoint is freed or another allocator's";
    Failure::new(pagequilt_status::PAGEQUILT_INVALID_HANDLE, message)
}

/// Makes a graph pool's live blocks exactly those of a checkpoint, at the same addresses: others
/// are freed, and missing ones are allocated. All or nothing.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_checkpoint_restore(
    allocator: pagequilt_allocator,
    checkpoint: pagequilt_checkpoint,
) -> pagequilt_status {
    with(allocator, |allocator| {
        let mut checkpoints = allocator.checkpoints.lock();
        let (pool, blocks) = checkpoints.get_mut(&checkpoint.id).ok_or_else(unknown_checkpoint)?;
        Ok(allocator.restore(*pool, blocks)?)
    })
}

/// Ends a checkpoint.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_checkpoint_free(
    allocator: pagequilt_allocator,
    checkpoint: pagequilt_checkpoint,
) -> pagequilt_status {
    ending(allocator, |allocator| {
        allocator.checkpoints.lock().remove(&checkpoint.id).map(drop).ok_or_else(unknown_checkpoint)
    })
}
