//! The one free path. Every route ends here, and only the allocator's own record is believed.

use super::{BlockIx, Heap, Kind, RegionIx, State, StreamIx};
use crate::inspect::EventKind;
use crate::platform::Storage;
use crate::{Address, Block, Error, Result};

/// What is left to do after a free, outside the fast lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum Aftercare {
    None,
    /// Give the block to the driver's pool.
    Return,
    /// Wait for the block's work, check its canaries and unmap it.
    Inspect,
}

impl<S: Storage> Heap<S> {
    /// The live block that a handle names.
    #[inline(always)]
    pub(crate) fn block(&self, handle: &Block) -> Option<BlockIx> {
        let (index, generation) = (handle.key as u32, (handle.key >> 32) as u32);
        let slot = self.blocks.get(index)?;
        let current = handle.allocator == self.stamp
            && slot.generation == generation
            && slot.state == State::Live;
        current.then_some(BlockIx(index))
    }

    pub(crate) fn block_or_error(&self, handle: &Block) -> Result<BlockIx> {
        self.block(handle).ok_or_else(|| self.handle_error(handle))
    }

    #[cold]
    pub(crate) fn handle_error(&self, handle: &Block) -> Error {
        if handle.allocator == self.stamp {
            Error::StaleHandle(handle.address())
        } else {
            Error::ForeignBlock(handle.address())
        }
    }

    /// Frees a live block. Its record is erased before its address can be handed out again.
    #[inline(always)]
    pub(crate) fn free(&mut self, block: BlockIx) -> Aftercare {
        self.erase(block);
        let slot = &mut self.blocks[block];
        if slot.special {
            return self.free_special(block);
        }
        let shelf = &self.shelves[slot.shelf];
        slot.mark = self.streams[shelf.owner].note_free();
        if slot.size <= shelf.recent_limit {
            self.push_recent(block);
        } else {
            slot.state = State::Free;
            self.merge_and_shelve(block);
        }
        Aftercare::None
    }

    /// Undoes [`hand_out`](Self::hand_out), but for the block's state.
    #[inline(always)]
    pub(crate) fn erase(&mut self, block: BlockIx) {
        if self.watches_frees {
            self.watch_free(block);
        }
        self.unindex_block(block);
        let slot = &mut self.blocks[block];
        slot.generation = slot.generation.wrapping_add(1);
        let (shelf, size, requested) = (slot.shelf, slot.size, slot.mark);
        self.count_live(shelf, -1, size.wrapping_neg());
        self.tally.live.free(size, requested);
    }

    /// For collection to take the oldest first, each free gets an epoch of its own.
    #[cold]
    fn watch_free(&mut self, block: BlockIx) {
        let owner = self.shelves[self.blocks[block].shelf].owner;
        self.log_block(EventKind::Free, block, owner);
        if self.policy.config.garbage_collection_threshold.is_some() {
            self.close_epoch(owner);
        }
    }

    pub(crate) fn update_watch(&mut self) {
        self.watches_frees =
            self.history.is_on() || self.policy.config.garbage_collection_threshold.is_some();
    }

    #[inline(never)]
    fn free_special(&mut self, block: BlockIx) -> Aftercare {
        let slot = &self.blocks[block];
        let (size, shelf) = (slot.size, slot.shelf);
        let kind = self.kind_of(self.zone_of(block));
        if size >= self.policy.config.max_split_size && !self.is_growable(block) {
            self.tally.oversize_allocations.remove(1);
        }
        if self.holds_of(block).next().is_some() {
            self.park(block);
        } else {
            let epoch = self.streams[self.shelves[shelf].owner].note_free();
            if kind.returns_each_block() {
                self.queue_return(block, epoch);
            } else {
                self.stock(block, shelf, epoch);
            }
        }
        match kind {
            Kind::Ordered => Aftercare::Return,
            Kind::Guarded => Aftercare::Inspect,
            _ => Aftercare::None,
        }
    }

    pub(crate) fn queue_return(&mut self, block: BlockIx, epoch: u64) {
        let slot = &mut self.blocks[block];
        (slot.state, slot.mark) = (State::Returning, epoch);
        self.oldest_returning = self.oldest_returning.min(epoch);
        slot.next = core::mem::replace(&mut self.returning, block);
        self.shelves[slot.shelf].parked += 1;
        self.tally.live.start_pending(slot.size);
    }

    /// Sends back a claimed block that was never handed out.
    pub(crate) fn return_unused(&mut self, block: BlockIx) {
        let epoch = self.streams[self.shelves[self.blocks[block].shelf].owner].note_free();
        self.queue_return(block, epoch);
        self.tally.live.adopt_pending(self.blocks[block].size);
    }

    pub(crate) fn has_returning(&self) -> bool {
        self.returning != BlockIx::NIL && self.is_unused(StreamIx::NIL, self.oldest_returning)
    }

    /// What the driver's stream-ordered pool handed out for a block, padding included, if it is
    /// one of those.
    pub(crate) fn ordered_allocation(&self, block: BlockIx) -> Option<(Address, u64)> {
        let slot = &self.blocks[block];
        let ordered = slot.state != State::Vacant && slot.region == RegionIx::NIL;
        ordered.then(|| (Address(slot.address - slot.padding()), slot.size + slot.padding()))
    }

    /// Takes all returning blocks off their list, and returns the first. Each is then either
    /// [put back](Self::postpone_return) or [unparked](Self::unpark).
    pub(crate) fn take_returning(&mut self) -> BlockIx {
        if !self.has_returning() {
            return BlockIx::NIL;
        }
        self.oldest_returning = u64::MAX;
        core::mem::take(&mut self.returning)
    }

    pub(crate) fn postpone_return(&mut self, block: BlockIx) {
        self.oldest_returning = self.oldest_returning.min(self.blocks[block].mark);
        self.blocks[block].next = core::mem::replace(&mut self.returning, block);
    }
}
