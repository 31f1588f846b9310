//! Small blocks that were just freed, kept unmerged for a request of exactly their size.
//!
//! Most requests repeat a size, and this spares them the merge, the search and the split. A miss
//! merges these first, so they never make the allocator grow. Reports show them as if merged.

use super::policy::SMALL_MAX;
use super::shelves::ShelfIx;
use super::{BlockIx, BlockSlot, Heap, State};
use crate::platform::Storage;

const LISTS: usize = 256;

/// LIFO lists, chosen by a hash of size and shelf.
#[derive(Debug)]
pub(crate) struct Recent {
    heads: [BlockIx; LISTS],
    /// Bit `n` is set if one of the eight lists from `8 * n` may hold a block.
    touched: u32,
}

impl Default for Recent {
    fn default() -> Self {
        Self { heads: [BlockIx::NIL; LISTS], touched: 0 }
    }
}

#[inline(always)]
fn list_of(shelf: ShelfIx, size: u64) -> usize {
    ((size + u64::from(shelf.0)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - LISTS.ilog2()))
        as usize
}

impl<S: Storage> Heap<S> {
    /// The largest block that a new shelf keeps unmerged. In a pinned pool none is: there another
    /// thread's look at the statistics must not change where the next block goes.
    pub(crate) fn recent_limit(pinned: bool) -> u64 {
        if pinned { 0 } else { SMALL_MAX }
    }

    #[inline(always)]
    pub(crate) fn push_recent(&mut self, block: BlockIx) {
        let slot = &mut self.blocks[block];
        let list = list_of(slot.shelf, slot.size);
        slot.state = State::Recent;
        slot.next = core::mem::replace(&mut self.recent.heads[list], block);
        self.recent.touched |= 1 << (list / 8);
    }

    #[inline(always)]
    pub(crate) fn pop_recent(&mut self, shelf: ShelfIx, size: u64) -> Option<BlockIx> {
        let head = &mut self.recent.heads[list_of(shelf, size)];
        // The null block's size is 0, which no request has.
        let slot = &self.blocks[*head];
        (slot.size == size && slot.shelf == shelf).then(|| core::mem::replace(head, slot.next))
    }

    /// Shelves them all. O(1) for each free that it completes.
    #[inline]
    pub(crate) fn merge_recent(&mut self) {
        while self.recent.touched != 0 {
            self.merge_some_recent();
        }
    }

    #[inline(never)]
    fn merge_some_recent(&mut self) {
        let first = 8 * self.recent.touched.trailing_zeros() as usize;
        self.recent.touched &= self.recent.touched - 1;
        for list in first..first + 8 {
            let mut next = core::mem::take(&mut self.recent.heads[list]);
            while let Some(block) = next.some() {
                let slot = self.blocks[block];
                next = slot.next;
                self.stock(block, slot.shelf, slot.mark);
            }
        }
    }

    pub(crate) fn recent_blocks(&self) -> impl Iterator<Item = BlockIx> {
        self.recent.heads.iter().flat_map(|&head| self.list(head))
    }

    /// Whether a free block would merge into the one before it.
    pub(crate) fn continues_a_run(&self, block: BlockIx) -> bool {
        let this = &self.blocks[block];
        let left = &self.blocks[this.neighbours()[0]];
        let free = |slot: &BlockSlot| matches!(slot.state, State::Free | State::Recent);
        free(this) && free(left) && left.shelf == this.shelf
    }

    /// A block as it would be with the free ones that would merge into it.
    pub(crate) fn as_merged(&self, first: BlockIx) -> BlockSlot {
        let mut run = self.blocks[first];
        while run.after != BlockIx::NIL && self.continues_a_run(run.after) {
            let next = &self.blocks[run.after];
            (run.size, run.after) = (run.size + next.size, next.after);
            run.mark = run.mark.max(next.mark);
        }
        run
    }

    /// Every free block, as it would be if merged.
    pub(crate) fn free_runs(&self) -> impl Iterator<Item = BlockSlot> {
        let zones = self.zones.indices();
        let shelved =
            zones.flat_map(|zone| self.shelves_of(zone)).flat_map(|it| self.smallest_first(it, 0));
        (shelved.chain(self.recent_blocks()))
            .filter(|&block| !self.continues_a_run(block))
            .map(|block| self.as_merged(block))
    }
}
