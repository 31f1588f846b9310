//! Waiting on the host. No lock is held meanwhile.

use super::Allocator;
use crate::hal::Device;
use crate::heap::{Handover, StreamIx, progress};
use crate::platform::Platform;
use crate::{Error, Result, fences, upkeep};

impl<P: Platform> Allocator<P> {
    /// Waits for all that may be waited for, and makes what that frees available to every stream.
    pub(super) fn wait_for_all(&self) -> Result<()> {
        self.wait_for_streams()?;
        self.synchronize_if_needed(StreamIx::NIL)?;
        self.slow(|slow| upkeep::catch_up(slow, StreamIx::NIL, Handover::Full))
    }

    /// Waits for the next stream that is behind. Returns false if there is none.
    pub(super) fn wait_for_next(&self, caller: StreamIx, cursor: &mut u32) -> Result<bool> {
        let Some(wait) = self.slow(|slow| fences::begin_host_wait(slow, caller, cursor))? else {
            return Ok(false);
        };
        let passed = self.checked(self.device().streams().wait_on_host(wait.fence.handle()));
        self.slow(|slow| fences::end_host_wait(slow, wait, passed.is_ok()));
        passed.map(|()| true)
    }

    pub(super) fn wait_for_streams(&self) -> Result<()> {
        let mut cursor = 0;
        while self.wait_for_next(StreamIx::NIL, &mut cursor)? {}
        Ok(())
    }

    /// Waits for the whole device if only that can free some memory, and nothing forbids it.
    pub(super) fn synchronize_if_needed(&self, caller: StreamIx) -> Result<bool> {
        let needed = self.view(|view| {
            progress::needs_synchronize(view) && view.timeline().may_wait_for_every_stream()
        });
        match needed.then(|| self.synchronize_device(caller)) {
            None | Some(Err(Error::Capturing)) => Ok(false),
            Some(outcome) => outcome.map(|()| true),
        }
    }

    pub(super) fn synchronize_device(&self, caller: StreamIx) -> Result<()> {
        let epoch = self.slow(|slow| match fences::any_capture(slow, caller)? {
            true => Err(Error::Capturing),
            false => Ok(slow.heap(progress::begin_synchronize)),
        })?;
        let outcome = self.checked(self.device().streams().synchronize_device());
        self.locked(|heap| progress::end_synchronize(heap, outcome.is_ok().then_some(epoch)));
        outcome
    }
}
