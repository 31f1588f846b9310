//! Holds: what keeps a freed block pending.
//!
//! A hold takes its slot when it is added, so that freeing needs none. A block with holds has one
//! for its own stream too; it is then simply pending until all of them are gone.

use super::table::{entry, index};
use super::{BlockIx, Heap, Kind, State, StreamIx, ZoneIx};
use crate::Result;
use crate::config::CrossStream;
use crate::inspect::EventKind;
use crate::platform::Storage;
use bytemuck::{Pod, Zeroable};
use core::iter::successors;

index!(HoldIx);

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct HoldSlot {
    /// The stream's epoch when the block was freed.
    pub(crate) epoch: u64,
    pub(crate) block: BlockIx,
    /// `NIL` for a lease, and once the stream has retired and drained.
    pub(crate) stream: StreamIx,
    /// The block's next hold.
    pub(crate) sibling: HoldIx,
    /// The next hold in the stream's queue.
    pub(crate) next: HoldIx,
    /// Not zero if this is a lease, which only its taker ends.
    pub(crate) lease: u32,
    padding: u32,
}

entry!(HoldSlot, HoldIx, Holds, next);

impl<S: Storage> Heap<S> {
    pub(crate) fn holds_of(&self, block: BlockIx) -> impl Iterator<Item = HoldIx> {
        self.siblings(HoldIx(self.blocks[block].previous.0))
    }

    pub(crate) fn siblings(&self, first: HoldIx) -> impl Iterator<Item = HoldIx> {
        successors(first.some(), |&hold| self.holds[hold].sibling.some())
    }

    /// Notes that work on `stream` uses a live block.
    #[inline]
    pub(crate) fn record_use(&mut self, block: BlockIx, stream: StreamIx) -> Result<()> {
        let mut known = stream == self.shelves[self.blocks[block].shelf].owner;
        // A long-lived block would otherwise collect a hold for each stream that came and went.
        let mut spent = None;
        for hold in self.holds_of(block) {
            let slot = &self.holds[hold];
            known |= slot.stream == stream;
            spent = spent.or(((slot.stream, slot.lease) == (StreamIx::NIL, 0)).then_some(hold));
        }
        match spent {
            _ if known => {}
            Some(hold) => self.holds[hold].stream = stream,
            None => drop(self.add_hold(block, stream)?),
        }
        if self.history.is_on() {
            self.log_block(EventKind::Use, block, stream);
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn add_hold(&mut self, block: BlockIx, stream: StreamIx) -> Result<HoldIx> {
        let first = self.holds_of(block).next().is_none();
        self.holds.need(1 + u32::from(first))?;
        if first {
            self.link_hold(block, self.shelves[self.blocks[block].shelf].owner);
        }
        Ok(self.link_hold(block, stream))
    }

    /// Takes a slot that the caller has checked for.
    #[inline(always)]
    pub(crate) fn link_hold(&mut self, block: BlockIx, stream: StreamIx) -> HoldIx {
        let hold = self.holds.take();
        let slot = &mut self.blocks[block];
        let sibling = HoldIx(slot.previous.0);
        (slot.previous, slot.special) = (BlockIx(hold.0), true);
        self.holds[hold] = HoldSlot { block, stream, sibling, ..Zeroable::zeroed() };
        hold
    }

    /// Makes a block that was just freed pending, on each stream that used it.
    #[inline(always)]
    pub(crate) fn park(&mut self, block: BlockIx) {
        let slot = &mut self.blocks[block];
        slot.state = State::Pending;
        slot.mark = self.streams[self.shelves[slot.shelf].owner].note_free();
        self.shelves[slot.shelf].parked += 1;
        self.tally.live.start_pending(slot.size);
        let mut next = HoldIx(slot.previous.0);
        while let Some(hold) = next.some() {
            let slot = self.holds[hold];
            next = slot.sibling;
            match slot.stream.some() {
                Some(stream) => self.queue_hold(hold, stream),
                None if slot.lease == 0 => self.end_hold(hold),
                None => {}
            }
        }
    }

    /// Makes a hold last until the work queued on `stream` so far has ended.
    fn queue_hold(&mut self, hold: HoldIx, stream: StreamIx) {
        let epoch = self.streams[stream].note_free();
        (self.holds[hold].stream, self.holds[hold].epoch) = (stream, epoch);
        self.append_hold(hold, stream);
    }

    fn append_hold(&mut self, hold: HoldIx, stream: StreamIx) {
        self.holds[hold].next = HoldIx::NIL;
        match core::mem::replace(&mut self.streams[stream].last_hold, hold).some() {
            Some(last) => self.holds[last].next = hold,
            None => self.streams[stream].first_hold = hold,
        }
    }

    /// Removes a hold that is in no queue.
    #[inline(always)]
    pub(crate) fn end_hold(&mut self, hold: HoldIx) {
        let HoldSlot { block, sibling, .. } = self.holds[hold];
        let previous = self.holds_of(block).find(|&other| self.holds[other].sibling == hold);
        match previous {
            Some(previous) => self.holds[previous].sibling = sibling,
            None => self.blocks[block].previous = BlockIx(sibling.0),
        }
        self.holds.remove(hold);
        let was_last = previous.is_none() && sibling == HoldIx::NIL;
        if was_last && !self.keeps_blocks_in_place(self.zones[self.zone_of(block)].pool) {
            self.settle_if_unheld(block);
        }
    }

    /// Frees a pending block that has no hold left. Its declared uses have ended.
    #[inline(always)]
    pub(crate) fn settle_if_unheld(&mut self, block: BlockIx) {
        if self.blocks[block].state != State::Pending || self.holds_of(block).next().is_some() {
            return;
        }
        let home = self.blocks[block].shelf;
        let pool = self.pools[self.zones[self.zone_of(block)].pool];
        let undeclared_uses = self.awaits_all_streams() && !self.is_finished(block);
        let freed_in = self.blocks[block].mark;
        let epoch = if undeclared_uses { freed_in } else { 0 };
        self.unpark(block);
        if pool.kind.returns_each_block() {
            self.queue_return(block, epoch);
        } else if undeclared_uses || pool.graph || self.policy.cross_stream == CrossStream::Never {
            self.stock(block, home, epoch);
        } else {
            self.stock(block, self.shelves[home].common, freed_in);
        }
    }

    pub(crate) fn unpark(&mut self, block: BlockIx) {
        self.shelves[self.blocks[block].shelf].parked -= 1;
        self.tally.live.end_pending(self.blocks[block].size);
    }

    /// Ends the holds that the stream has finished with: a prefix of its queue.
    pub(crate) fn end_finished_holds(&mut self, stream: StreamIx) {
        let mut next = self.streams[stream].first_hold;
        while let Some(hold) = next.some()
            && self.has_finished(stream, self.holds[hold].epoch)
        {
            next = self.holds[hold].next;
            self.end_hold(hold);
        }
        self.streams[stream].first_hold = next;
        if next == HoldIx::NIL {
            self.streams[stream].last_hold = HoldIx::NIL;
        }
    }

    /// Goes through a stream's queue; `take` returns true for each hold that it has dealt with.
    pub(crate) fn sift_holds(
        &mut self,
        stream: StreamIx,
        mut take: impl FnMut(&mut Self, HoldIx) -> bool,
    ) {
        let mut next = core::mem::take(&mut self.streams[stream].first_hold);
        self.streams[stream].last_hold = HoldIx::NIL;
        while let Some(hold) = next.some() {
            next = self.holds[hold].next;
            if !take(self, hold) {
                self.append_hold(hold, stream);
            }
        }
    }

    pub(crate) fn queued_holds(&self, stream: StreamIx) -> impl Iterator<Item = HoldIx> {
        successors(self.streams[stream].first_hold.some(), |&hold| self.holds[hold].next.some())
    }

    pub(crate) fn has_holds_in(&self, stream: StreamIx, zone: ZoneIx) -> bool {
        self.queued_holds(stream).any(|hold| self.zone_of(self.holds[hold].block) == zone)
    }

    /// `to` has been made to wait for `epoch` of `from`, so its own work stands in for that work.
    pub(crate) fn pass_holds(&mut self, zone: ZoneIx, from: StreamIx, epoch: u64, to: StreamIx) {
        self.sift_holds(from, |heap, hold| {
            let slot = heap.holds[hold];
            let covered = slot.epoch <= epoch && heap.zone_of(slot.block) == zone;
            if covered {
                heap.queue_hold(hold, to);
            }
            covered
        });
    }

    /// Gives a stream the zone's pending blocks that wait for no one else.
    pub(crate) fn adopt_pending(&mut self, zone: ZoneIx, stream: StreamIx) {
        let pool = self.zones[zone].pool;
        let Some(shelf) = self.shelf_of(zone, stream) else { return };
        let cached = !matches!(self.pools[pool].kind, Kind::Ordered | Kind::Guarded);
        if !cached || self.keeps_blocks_in_place(pool) || self.pools[pool].graph {
            return;
        }
        let any_owner =
            matches!(self.policy.cross_stream, CrossStream::Finished | CrossStream::Wait);
        self.sift_holds(stream, |heap, hold| {
            let HoldSlot { block, epoch, .. } = heap.holds[hold];
            let ours = heap.holds_of(block).all(|other| heap.holds[other].stream == stream)
                && heap.zone_of(block) == zone
                && (any_owner || heap.blocks[block].shelf == shelf);
            if !ours {
                return false;
            }
            // The queue is in epoch order, so the hold that goes last has the latest epoch.
            if heap.holds_of(block).nth(1).is_some() {
                heap.end_hold(hold);
            } else {
                heap.holds.remove(hold);
                heap.unpark(block);
                heap.stock(block, shelf, epoch);
            }
            true
        });
    }

    /// The stream is gone, and all its work has ended.
    pub(crate) fn disown_holds(&mut self, stream: StreamIx) {
        self.end_finished_holds(stream);
        for hold in self.holds.indices() {
            if self.holds[hold].stream == stream {
                self.holds[hold].stream = StreamIx::NIL;
            }
        }
    }
}
