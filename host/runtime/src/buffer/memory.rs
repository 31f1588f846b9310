//! A block, and the order of the streams that use it.

use super::Stream;
use super::queue::Queue;
use crate::cuda::cudarc::driver::{DriverError, sys::CUresult};
use crate::{Block, Error, Result};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

#[derive(Debug)]
pub(super) struct Memory {
    /// `None` once it is freed.
    block: Option<Block>,
    pub(super) address: u64,
    /// Whether `users` has been filled in. Until then only `home` has used the block.
    travelled: AtomicBool,
    /// The stream that wrote last, then those that have waited for that write to read it.
    users: Mutex<Vec<Arc<Queue>>>,
    pub(super) home: Stream,
}

impl Memory {
    pub(super) fn new(block: Block, home: Stream) -> Self {
        let (address, travelled) = (block.address().0, AtomicBool::new(false));
        Self { block: Some(block), address, travelled, users: Mutex::default(), home }
    }

    /// Orders work that is about to be queued on `stream` after the work that it conflicts with.
    /// For a write, the caller has exclusive access until that work is queued.
    #[inline]
    pub(super) fn order(&self, stream: &Stream, access: Access) -> Result<()> {
        let at_home = Arc::ptr_eq(stream.queue(), self.home.queue());
        if at_home && !self.travelled.load(Ordering::Acquire) {
            return Ok(());
        }
        self.order_among_users(stream.queue(), access)
    }

    fn order_among_users(&self, queue: &Arc<Queue>, access: Access) -> Result<()> {
        self.home.allocator().require_own_process()?;
        let mut users = self.users.lock();
        if !self.travelled.swap(true, Ordering::AcqRel) {
            users.push(self.home.queue().clone());
        }
        let is_known = users.iter().any(|user| Arc::ptr_eq(user, queue));
        if is_known && access == Access::Read {
            return Ok(());
        }
        if let Some(block) = self.block.as_ref().filter(|_| !is_known) {
            self.home.allocator().record_stream(block, queue.id)?;
        }
        for user in conflicting(&users, access).iter().filter(|user| !Arc::ptr_eq(user, queue)) {
            user.precede(Some(queue.handle))?;
        }
        // Readers that have come and gone would otherwise pile up on a long-lived buffer.
        let mut is_writer = true;
        users.retain(|user| {
            access == Access::Read && (std::mem::take(&mut is_writer) || !user.has_drained())
        });
        users.push(queue.clone());
        Ok(())
    }

    /// Blocks this thread until the work that conflicts with `access` has ended.
    pub(super) fn wait_on_host(&self, access: Access) -> Result<()> {
        self.home.allocator().require_own_process()?;
        let users = self.users.lock().clone();
        if users.is_empty() {
            return self.home.queue().precede(None);
        }
        conflicting(&users, access).iter().try_for_each(|user| user.precede(None))
    }

    pub(super) fn free(&mut self) -> Result<()> {
        self.block.take().map_or(Ok(()), |block| self.home.allocator().free(block))
    }
}

fn conflicting(users: &[Arc<Queue>], access: Access) -> &[Arc<Queue>] {
    if access == Access::Read { &users[..1] } else { users }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Err(error) = self.free() {
            self.home.context().record_err::<()>(Err(to_cudarc(&error)));
        }
    }
}

/// cudarc keeps the errors that have no caller to go to as one of the driver's codes. None is a
/// sticky one: whoever met it next would take the device for lost.
pub(super) fn to_cudarc(error: &Error) -> DriverError {
    DriverError(match error {
        Error::Driver(error) if error.kind() == crate::hal::ErrorKind::Capture => {
            CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        }
        _ => CUresult::CUDA_ERROR_ILLEGAL_STATE,
    })
}
