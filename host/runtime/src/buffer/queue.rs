//! What a buffer remembers of a stream that used it, without keeping that stream registered.

use crate::hal::{Device as _, FenceHandle, StreamHandle, Streams};
use crate::{Allocator, Result, StreamId};
use parking_lot::Mutex;
use std::sync::Arc;

#[derive(Debug)]
pub(super) struct Queue {
    pub(super) allocator: Arc<Allocator>,
    pub(super) id: StreamId,
    pub(super) handle: StreamHandle,
    /// The end of its work, once the stream has been retired.
    last_fence: Mutex<Option<FenceHandle>>,
}

impl Queue {
    pub(super) fn new(allocator: Arc<Allocator>, id: StreamId, handle: StreamHandle) -> Self {
        Self { allocator, id, handle, last_fence: Mutex::new(None) }
    }

    fn streams(&self) -> &dyn Streams {
        self.allocator.device().streams()
    }

    /// Makes `waiter`, or else this thread, wait for the work queued here so far.
    pub(super) fn precede(&self, waiter: Option<StreamHandle>) -> Result<()> {
        let streams = self.streams();
        let (fence, is_last) = match *self.last_fence.lock() {
            Some(fence) => (fence, true),
            None => (streams.record_fence(self.handle)?, false),
        };
        let waited = match waiter {
            Some(waiter) => streams.wait_on_device(waiter, fence),
            None => streams.wait_on_host(fence),
        };
        if !is_last {
            streams.release_fence(fence);
        }
        Ok(waited?)
    }

    /// Whether the stream is retired and all its work has ended.
    pub(super) fn has_drained(&self) -> bool {
        let fence = *self.last_fence.lock();
        fence.is_some_and(|fence| self.streams().fence_passed(fence) == Ok(true))
    }

    /// A stream that cannot be fenced now stays registered until no buffer remembers it.
    pub(super) fn retire(&self) {
        let mut last_fence = self.last_fence.lock();
        *last_fence = self.streams().record_fence(self.handle).ok();
        if last_fence.is_some() {
            drop(last_fence);
            let _ = self.allocator.retire_stream(self.id);
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        match *self.last_fence.get_mut() {
            Some(fence) => self.streams().release_fence(fence),
            None => drop(self.allocator.retire_stream(self.id)),
        }
    }
}
