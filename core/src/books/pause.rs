//! What a pause keeps of a pool: its addresses, and outside a graph's pool only the pages that are
//! under live blocks.

use super::shelves::ShelfIx;
use super::{BlockIx, BlockSlot, Heap, PoolIx, State, ZoneIx};
use crate::platform::Storage;
use core::ops::Range;

impl<S: Storage> Heap<S> {
    /// No work uses the pool, so all its freed blocks can merge.
    fn gather_freed(&mut self, pool: PoolIx) {
        self.end_pending_in(pool);
        for shelf in self.shelves.indices() {
            if self.is_private(shelf) && self.zones[self.shelves[shelf].zone].pool == pool {
                let common = self.shelves[shelf].common;
                self.visit_shelf(shelf, 0, |heap, block| {
                    heap.unshelve(block);
                    heap.stock(block, common, 0);
                    true
                });
            }
        }
    }

    /// Claims the whole pages of a quiet pool that hold no live byte, and returns their list.
    pub(crate) fn claim_unused_pages(&mut self, pool: PoolIx) -> BlockIx {
        let mut claimed = BlockIx::NIL;
        if self.pools[pool].graph {
            return claimed;
        }
        self.gather_freed(pool);
        let mut next: ZoneIx = self.pools[pool].first_zone;
        while let Some(zone) = next.some() {
            let common: ShelfIx = self.zones[zone].common;
            next = self.zones[zone].next;
            self.visit_shelf(common, self.zones[zone].page_size, |heap, block| {
                let idle = heap.whole_pages(block);
                if !idle.is_empty() {
                    let run = heap.carve(block, idle.start, idle.end, State::Claimed);
                    heap.blocks[run].next = core::mem::replace(&mut claimed, run);
                }
                true
            });
        }
        claimed
    }

    /// From `first` on: the claimed bytes before the next run that has memory behind it, that run,
    /// and the block after it. Under the slow lock, no other thread changes that block.
    pub(crate) fn next_kept_run(&self, first: BlockIx) -> Option<(u64, Range<u64>, BlockIx)> {
        let paused = self.pools[self.zones[self.zone_of(first.some()?)].pool].emptied;
        let left_out = |slot: &BlockSlot| paused && slot.state == State::Claimed;
        let (mut skipped, mut run) = (0, 0..0);
        for block in self.rightwards(first) {
            let slot = &self.blocks[block];
            if slot.state.is_backed() && !left_out(slot) {
                run = if run.is_empty() { slot.address } else { run.start }..slot.end();
            } else if !run.is_empty() {
                return Some((skipped, run, block));
            } else if left_out(slot) {
                skipped += slot.size;
            }
        }
        Some((skipped, run, BlockIx::NIL))
    }

    pub(crate) fn unclaim_all(&mut self, mut claimed: BlockIx) {
        while let Some(run) = claimed.some() {
            claimed = self.blocks[run].next;
            self.unclaim(run);
        }
    }

    pub(crate) fn abandon_unused_pages(&mut self, pool: PoolIx) {
        let mut claimed = self.claim_unused_pages(pool);
        while let Some(run) = claimed.some() {
            claimed = self.blocks[run].next;
            self.abandon(run);
        }
    }
}
