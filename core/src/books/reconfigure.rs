//! Changing the settings of an allocator that is in use.

use super::{Heap, State};
use crate::platform::Storage;
use crate::{Config, Result};

impl<S: Storage> Heap<S> {
    pub(crate) fn reconfigure(&mut self, settings: &str) -> Result<()> {
        let (old, mut new) = (self.policy.config.clone(), self.policy.opened.clone());
        new.apply(settings, |_| {})?;
        new.check_fixed(&self.policy.opened, self.policy.auto_backing())?;
        self.policy.config = Config { limit: old.limit, backing: old.backing, ..new };
        // A hit neither rounds to octaves nor keeps blocks whole.
        self.forget_routes();
        self.update_watch();
        if self.policy.config.max_split_size != old.max_split_size {
            self.recount_oversize();
        }
        Ok(())
    }

    /// O(blocks). Each such block's free must take it off the count again.
    fn recount_oversize(&mut self) {
        let (least, mut allocations) = (self.policy.config.max_split_size, 0);
        for block in self.blocks.indices() {
            let slot = &self.blocks[block];
            if slot.state == State::Live && slot.size >= least && !self.is_growable(block) {
                self.blocks[block].special = true;
                allocations += 1;
            }
        }
        let segments = self.regions.iter().filter(|(_, it)| it.page_size == 0 && it.bytes >= least);
        self.tally.set_oversize(allocations, segments.count() as u64);
    }
}
