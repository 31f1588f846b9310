//! How free blocks pass from one stream to another.

use super::shelves::ShelfIx;
use super::{BlockIx, Heap, Need, Phase, PoolIx, State, StreamIx};
use crate::config::CrossStream;
use crate::platform::Storage;

/// Enough for several rounds of a few streams. A job that has stopped missing then pays nothing.
const TURNS_WATCHED: u32 = 32;

/// The occasion on which finished blocks become common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Handover {
    /// A miss or a poll. The requester keeps its own, so that they go on merging with its frees.
    Routine { requester: StreamIx },
    /// A miss with slack to spare: only what retired streams have left.
    Ownerless,
    /// Every stream that can be waited for has been.
    Full,
}

impl<S: Storage> Heap<S> {
    /// Whether the timing of streams must not affect where the pool's blocks go: while a graph is
    /// captured into it, or because ranks must agree on its offsets.
    pub(crate) fn keeps_blocks_in_place(&self, pool: PoolIx) -> bool {
        let slot = &self.pools[pool];
        let deterministic = slot.pinned
            && !slot.kind.returns_each_block()
            && self.policy.cross_stream == CrossStream::Never;
        slot.captures > 0 || (deterministic && slot.phase != Phase::Released)
    }

    /// Whether no queued work can be using a block that is not live.
    pub(crate) fn is_finished(&self, block: BlockIx) -> bool {
        let slot = &self.blocks[block];
        self.is_unused(self.shelves[slot.shelf].owner, slot.mark)
    }

    /// Moves what streams have finished with to the common shelves.
    pub(crate) fn take_in(&mut self, occasion: Handover) {
        if occasion == Handover::Full {
            self.settle_deferred();
        }
        for shelf in self.shelves.indices() {
            if self.is_private(shelf) && self.hands_over(shelf, occasion) {
                self.take_in_shelf(shelf);
                self.close_shelf_if_unused(shelf);
            }
        }
    }

    fn hands_over(&self, shelf: ShelfIx, occasion: Handover) -> bool {
        let owner = self.shelves[shelf].owner;
        let pool = self.zones[self.shelves[shelf].zone].pool;
        // Replays run on streams that the allocator never sees, so epochs say nothing of them.
        if self.pools[pool].graph {
            return false;
        }
        let requester = match occasion {
            Handover::Full => return true,
            Handover::Routine { requester } => requester,
            Handover::Ownerless => owner,
        };
        if owner == StreamIx::NIL || self.pools[pool].phase == Phase::Released {
            return !self.keeps_blocks_in_place(pool);
        }
        owner != requester && self.policy.cross_stream != CrossStream::Never
    }

    fn take_in_shelf(&mut self, shelf: ShelfIx) {
        let slot = &self.shelves[shelf];
        let (owner, common) = (slot.owner, slot.common);
        if !self.is_unused(owner, slot.oldest_epoch) {
            return;
        }
        let mut oldest = self.streams[owner].epoch;
        self.visit_shelf(shelf, 0, |heap, block| {
            if heap.is_finished(block) {
                heap.unshelve(block);
                heap.stock(block, common, heap.blocks[block].mark);
            } else {
                oldest = oldest.min(heap.blocks[block].mark);
            }
            true
        });
        self.shelves[shelf].oldest_epoch = oldest;
    }

    /// When streams take turns, the start of a turn is the one moment at which the device is idle,
    /// and so a fence behind all of it passes at once. For some turns after a miss, the first
    /// request of each therefore records one.
    pub(crate) fn watch_turns(&mut self, current: StreamIx) {
        if self.awaits_all_streams() && self.policy.config.device_fence {
            self.turns_to_watch = TURNS_WATCHED;
            self.begin_turn(current);
        }
    }

    fn begin_turn(&mut self, current: StreamIx) {
        for stream in self.streams.indices().filter(|&stream| stream != current) {
            self.streams[stream].route = [ShelfIx::NIL; super::CLASSES];
        }
        self.turn = current;
    }

    /// Returns the stream if this request begins a turn that is watched.
    pub(crate) fn note_turn(&mut self, id: crate::StreamId) -> Option<StreamIx> {
        let stream =
            self.stream(id).ok().filter(|&it| it != self.turn && self.turns_to_watch > 0)?;
        self.turns_to_watch -= 1;
        self.begin_turn(stream);
        Some(stream)
    }

    /// Frees the pending blocks whose holds ended while their pool kept its blocks in place.
    pub(crate) fn settle_deferred(&mut self) {
        if self.tally.live.pending_blocks() == 0 {
            return;
        }
        for block in self.blocks.indices() {
            if self.blocks[block].state == State::Pending
                && self.pools[self.zones[self.zone_of(block)].pool].captures == 0
            {
                self.settle_if_unheld(block);
            }
        }
    }

    /// The first stream from `cursor` on that the requester could get memory from by waiting.
    pub(crate) fn next_lender(&self, need: &Need, cursor: u32) -> Option<StreamIx> {
        let borrows = need.stream != StreamIx::NIL
            && self.policy.cross_stream != CrossStream::Never
            && !self.awaits_all_streams()
            && !self.pools[need.pool].graph
            && !need.kind.returns_each_block();
        let lends = |&stream: &StreamIx| {
            let shelf = self.shelf_of(need.zone, stream);
            let has_free = shelf.is_some_and(|shelf| !self.shelves[shelf].is_bare());
            !self.streams[stream].never_waited_for
                && (has_free || self.has_holds_in(stream, need.zone))
        };
        let others = |stream: &StreamIx| borrows && stream.0 >= cursor && *stream != need.stream;
        self.streams.indices().filter(others).find(lends)
    }

    /// The owner of `to` has been made to wait for `epoch` of `from`, so it may have what that
    /// stream had freed by then. Others may have it once the borrower's own work has ended.
    pub(crate) fn borrow(&mut self, to: ShelfIx, from: StreamIx, epoch: u64) {
        let (zone, borrower) = (self.shelves[to].zone, self.shelves[to].owner);
        let now = self.streams[borrower].note_free();
        if let Some(shelf) = self.shelf_of(zone, from) {
            self.visit_shelf(shelf, 0, |heap, block| {
                if heap.blocks[block].mark <= epoch {
                    heap.unshelve(block);
                    heap.stock(block, to, now);
                }
                true
            });
        }
        self.pass_holds(zone, from, epoch, borrower);
        self.adopt_pending(zone, borrower);
        self.tally.counts.device_waits += 1;
    }
}
