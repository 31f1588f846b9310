//! Guard mode's free, which waits for the block's work so that it can report an overrun at once.

use super::Allocator;
use crate::heap::{Handover, StreamIx};
use crate::platform::Platform;
use crate::{Error, Result, upkeep};

impl<P: Platform> Allocator<P> {
    /// If a wait or a driver call fails, the block stays pending, and a later free reports on it.
    pub(super) fn check_guards(&self) -> Result<()> {
        let _ = self.wait_for_streams();
        if self.view(|view| view.timeline().awaits_all_streams()) {
            let _ = self.synchronize_if_needed(StreamIx::NIL);
        }
        let overrun = self.slow(|slow| {
            let _ = upkeep::catch_up(slow, StreamIx::NIL, Handover::ALL);
            slow.state.overrun.take()
        });
        overrun.map_or(Ok(()), |(block, at)| Err(Error::Overrun { block, at }))
    }
}
