//! Epochs of the device as a whole, which a synchronisation or a device-wide fence finishes.
//!
//! All streams number their epochs from one clock, so one number covers every earlier free.

use super::{BlockIx, Heap, Kind, LAST_EPOCH, RegionIx, State, StreamIx, StreamSlot};
use crate::Tag;
use crate::config::CrossStream;
use crate::inspect::EventKind;
use crate::platform::Storage;

/// Before it grows, a miss turns to the whole device once this share of the peak is out of reach.
const OUT_OF_REACH_SHARE: u64 = 8;

impl<S: Storage> Heap<S> {
    /// Whether any stream, known or not, may be using what was freed.
    pub(crate) fn awaits_all_streams(&self) -> bool {
        self.policy.cross_stream == CrossStream::AllFinished
    }

    /// Whether no queued work can be using what `owner` freed in `epoch`.
    pub(crate) fn is_unused(&self, owner: StreamIx, epoch: u64) -> bool {
        match self.awaits_all_streams() {
            true => epoch <= self.streams[StreamIx::NIL].finished,
            false => self.has_finished(owner, epoch),
        }
    }

    pub(crate) fn latest_free(&self) -> u64 {
        let frees = self.streams.iter().map(|(_, slot)| slot.last_free);
        frees.fold(self.streams[StreamIx::NIL].last_free, u64::max)
    }

    /// Ends every open epoch, and returns one that covers them all.
    pub(crate) fn close_all_epochs(&mut self) -> u64 {
        self.clock += 1;
        for stream in self.streams.indices().chain([StreamIx::NIL]) {
            if self.streams[stream].epoch != 0 {
                self.streams[stream].epoch = self.clock;
            }
        }
        self.clock - 1
    }

    /// All that the device had queued when `epoch` was closed has ended.
    pub(crate) fn finish_device(&mut self, epoch: u64) {
        if epoch <= self.streams[StreamIx::NIL].finished {
            return;
        }
        self.streams[StreamIx::NIL].finished = epoch;
        self.end_replays(epoch);
        for stream in self.streams.indices() {
            let slot = &self.streams[stream];
            if slot.epoch != 0 {
                let drained = slot.is_retired() && slot.retired_in <= epoch;
                self.finish(stream, if drained { LAST_EPOCH } else { epoch });
            }
        }
    }

    pub(crate) fn begin_synchronize(&mut self) -> u64 {
        self.syncs_under_way += 1;
        self.close_all_epochs()
    }

    pub(crate) fn end_synchronize(&mut self, epoch: u64, succeeded: bool) {
        self.syncs_under_way -= 1;
        if succeeded {
            self.finish_device(epoch);
            self.tally.counts.syncs += 1;
            self.log(EventKind::Synchronize, 0, 0, StreamIx::NIL, Tag::NONE);
        }
    }

    /// Whether a foreign stream keeps memory that it cannot reuse, and that no fence covers.
    fn is_out_of_reach(&self, stream: StreamIx, caller: StreamIx) -> bool {
        let slot: &StreamSlot = &self.streams[stream];
        slot.foreign
            && stream != caller
            && slot.needs_fence()
            && (slot.is_retired() || slot.first_hold.some().is_some())
            && self.policy.cross_stream != CrossStream::Never
    }

    /// Whether a device-wide fence would cover more than the last one.
    pub(crate) fn wants_device_fence(&mut self) -> bool {
        self.streams[StreamIx::NIL].last_free = self.latest_free();
        self.streams[StreamIx::NIL].needs_fence() && !self.is_capturing()
    }

    /// Whether much memory waits for streams that are gone, or that may not be touched.
    pub(crate) fn has_much_out_of_reach(&self, caller: StreamIx) -> bool {
        let is_lost = |owner: StreamIx| match self.awaits_all_streams() {
            true => self.streams[owner].stamp == 0,
            false => self.streams[owner].is_retired() && self.is_out_of_reach(owner, caller),
        };
        let owner_of = |block: BlockIx| self.shelves[self.blocks[block].shelf].owner;
        // A stream that only reads others' blocks is fenced when it next says so.
        let held = (self.streams.indices().filter(|&stream| self.is_out_of_reach(stream, caller)))
            .flat_map(|stream| self.queued_holds(stream).map(|hold| self.holds[hold]))
            .filter(|hold| {
                owner_of(hold.block) == hold.stream || self.streams[hold.stream].stamp == 0
            })
            .map(|hold| hold.block);
        let freed = (self.shelves.indices())
            .filter(|&shelf| self.is_private(shelf) && is_lost(self.shelves[shelf].owner))
            .flat_map(|shelf| self.smallest_first(shelf, 0))
            .chain(self.list(self.returning).filter(|&block| is_lost(owner_of(block))))
            .filter(|&block| !self.is_finished(block));
        let bytes: u64 = held.chain(freed).map(|block| self.blocks[block].size).sum();
        bytes > self.tally.live.highest_use() / OUT_OF_REACH_SHARE
    }

    /// Whether some memory is in use by work that only a device synchronisation can vouch for.
    pub(crate) fn needs_synchronize(&self) -> bool {
        let mut streams = self.streams.iter();
        // The driver's pool trims only what a synchronisation has shown to be free.
        let in_driver_pool = self.tally.ordered_reserved > self.in_ordered_blocks();
        in_driver_pool
            || self.awaits_replays()
            || !self.is_unused(StreamIx::NIL, self.latest_free())
            || streams.any(|(_, slot)| slot.foreign && slot.needs_fence())
    }

    /// Whether a trim could give anything back, once all work has ended.
    pub(crate) fn has_memory_to_trim(&self) -> bool {
        self.stale != BlockIx::NIL
            || self.draining
            || self.tally.ordered_reserved > 0
            || self.regions.iter().any(|(region, slot)| {
                !self.pools[self.zones[slot.zone].pool].graph
                    && self.has_unit_with_no_live_block(region)
            })
    }

    pub(crate) fn has_unit_with_no_live_block(&self, region: RegionIx) -> bool {
        let slot = &self.regions[region];
        let pool = &self.pools[self.zones[slot.zone].pool];
        let mut blocks = self.rightwards(slot.first).map(|block| &self.blocks[block]);
        if slot.first == BlockIx::NIL || pool.kind == Kind::Arena {
            return false;
        }
        if slot.page_size == 0 {
            return blocks.all(|block| block.state != State::Live);
        }
        let mut unused_from = slot.start;
        blocks.any(|block| {
            if block.state == State::Live || !block.state.is_backed() {
                unused_from = block.end();
            }
            slot.page_ceiling(unused_from) + slot.page_size <= block.end()
        })
    }
}
