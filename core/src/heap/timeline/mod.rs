//! The timeline: how far each stream, and the device as a whole, has got.
//!
//! A free belongs to its stream's open epoch. Closing the epoch and then recording a fence covers
//! it, and once that fence has passed the epoch is finished. All streams number their epochs from
//! one clock, so a fence behind the whole device covers every earlier free with one number.
//!
//! Blocks are only numbers here.

mod holds;
mod stream;
#[cfg(test)]
mod tests;

pub(crate) use holds::HoldSlot;
pub(crate) use stream::{Fence, Fences, LAST_EPOCH, StreamSlot};

use super::index::{HoldIx, ListIx, StreamIx};
use crate::hal::StreamHandle;
use crate::ids::fresh_stamp;
use crate::inspect::{Checked, ensure};
use crate::platform::Storage;
use crate::table::{Table, getters, readable};
use crate::tuning::TURNS_WATCHED;
use crate::{Capacity, Error, Result, StreamId, StreamOptions};

/// The slot whose fences are behind every stream.
pub(crate) const DEVICE: StreamIx = StreamIx::NIL;

pub(crate) struct Timeline<S: Storage> {
    streams: Table<S, StreamSlot>,
    holds: Table<S, HoldSlot>,
    /// The latest epoch that has been opened.
    clock: u64,
    /// Any stream, known or not, may be using what was freed: `cross_stream:all_finished`.
    awaits_all_streams: bool,
    /// The stream that made the last request, while changes of stream are watched.
    turn: StreamIx,
    turns_to_watch: u32,
}

readable!(Timeline<S> { StreamIx => streams: StreamSlot, HoldIx => holds: HoldSlot });

/// Registering streams.
impl<S: Storage> Timeline<S> {
    pub(super) fn new(
        storage: &mut S,
        capacity: &Capacity,
        awaits_all_streams: bool,
    ) -> Result<Self> {
        let mut streams = Table::<S, StreamSlot>::new(storage, capacity.streams)?;
        streams[DEVICE].epoch = 1;
        let holds = Table::new(storage, capacity.holds)?;
        Ok(Self {
            streams,
            holds,
            clock: 1,
            awaits_all_streams,
            turn: StreamIx::NIL,
            turns_to_watch: 0,
        })
    }

    getters!(awaits_all_streams: bool);

    /// Every slot that has been used, vacant ones too.
    pub(crate) fn streams(&self) -> impl Iterator<Item = StreamIx> + use<S> {
        self.streams.indices()
    }

    pub(crate) fn any(&self, test: impl Fn(&StreamSlot) -> bool) -> bool {
        self.streams.iter().any(|(_, slot)| test(slot))
    }

    pub(crate) fn is_full(&self) -> bool {
        self.streams.available() == 0
    }

    pub(crate) fn register(
        &mut self,
        handle: StreamHandle,
        options: StreamOptions,
    ) -> Result<StreamId> {
        let stamp = fresh_stamp();
        let slot = self.streams.insert(StreamSlot::new(handle, options, stamp, self.clock))?;
        Ok(StreamId { slot: slot.0, stamp })
    }

    #[inline(always)]
    pub(super) fn get(&self, id: StreamId) -> Option<&StreamSlot> {
        self.streams.get(id.slot).filter(|slot| slot.stamp == id.stamp)
    }

    pub(crate) fn find(&self, id: StreamId) -> Result<StreamIx> {
        self.get(id).map(|_| StreamIx(id.slot)).ok_or(Error::UnknownStream)
    }

    pub(crate) fn id_of(&self, stream: StreamIx) -> Option<StreamId> {
        let stamp = self[stream].stamp;
        (stamp != 0).then_some(StreamId { slot: stream.0, stamp })
    }

    /// Ends a stream's id. From here on no hit can give it memory, so one more fence covers all
    /// its work.
    pub(crate) fn retire(&mut self, id: StreamId) -> Result<StreamIx> {
        let stream = self.find(id)?;
        self.streams[stream].stamp = 0;
        self.streams[stream].retired_in = self.clock;
        self.note_free(DEVICE);
        Ok(stream)
    }

    /// Undoes [`retire`](Self::retire), when that fence could not be recorded.
    pub(crate) fn reinstate(&mut self, id: StreamId) {
        self.streams[StreamIx(id.slot)].stamp = id.stamp;
    }

    /// Retires a stream that must never be touched again.
    pub(crate) fn abandon(&mut self, id: StreamId) -> Result<StreamHandle> {
        let stream = self.retire(id)?;
        self.streams[stream].foreign = true;
        Ok(self[stream].handle())
    }

    /// Whether a retired stream's work has ended, and nothing is left of its fences.
    pub(super) fn is_drained(&self, stream: StreamIx) -> bool {
        let slot = &self[stream];
        slot.finished == LAST_EPOCH && slot.waiters == 0 && slot.fences().is_empty()
    }

    pub(super) fn remove(&mut self, stream: StreamIx) {
        debug_assert!(self.is_drained(stream) && !self[stream].has_holds());
        self.disown_holds(stream);
        self.streams[DEVICE].last_free = self.latest_free();
        self.streams.remove(stream);
    }

    /// Whether a call that waits for the whole device is allowed by every stream.
    pub(crate) fn may_wait_for_every_stream(&self) -> bool {
        !self.any(StreamSlot::never_waited_for)
    }

    /// The first stream from `cursor` on that is behind, and that may be waited for.
    pub(crate) fn next_behind(&self, cursor: u32) -> Option<StreamIx> {
        self.streams().filter(|stream| stream.0 >= cursor).find(|&stream| {
            let slot = &self[stream];
            (slot.is_behind() || slot.is_retired()) && !slot.never_waited_for()
        })
    }
}

/// Epochs and fences.
impl<S: Storage> Timeline<S> {
    /// The epoch of something that is freed now.
    #[inline(always)]
    pub(crate) fn note_free(&mut self, stream: StreamIx) -> u64 {
        let slot = &mut self.streams[stream];
        slot.last_free = slot.epoch;
        slot.epoch
    }

    /// Ends the open epoch and returns it. This comes before its fence is recorded: in the other
    /// order, a concurrent free would be covered by a fence that precedes its work.
    pub(crate) fn close_epoch(&mut self, stream: StreamIx) -> u64 {
        self.clock += 1;
        core::mem::replace(&mut self.streams[stream].epoch, self.clock)
    }

    /// Ends every open epoch, and returns one that covers them all.
    pub(crate) fn close_all_epochs(&mut self) -> u64 {
        self.clock += 1;
        for stream in self.streams().chain([DEVICE]) {
            if self[stream].epoch != 0 {
                self.streams[stream].epoch = self.clock;
            }
        }
        self.clock - 1
    }

    pub(crate) fn latest_free(&self) -> u64 {
        self.streams().chain([DEVICE]).map(|stream| self[stream].last_free).fold(0, u64::max)
    }

    /// Whether a device-wide fence would cover more than the last one.
    pub(crate) fn needs_device_fence(&mut self) -> bool {
        self.streams[DEVICE].last_free = self.latest_free();
        self[DEVICE].needs_fence()
    }

    /// Whether the stream's own work on what it freed in `epoch` has ended. Nobody has no work.
    pub(crate) fn has_finished(&self, stream: StreamIx, epoch: u64) -> bool {
        stream == StreamIx::NIL || epoch <= self[stream].finished
    }

    /// Whether no queued work at all can be using what `owner` freed in `epoch`.
    pub(crate) fn is_unused(&self, owner: StreamIx, epoch: u64) -> bool {
        match self.awaits_all_streams {
            true => epoch <= self[DEVICE].finished,
            false => self.has_finished(owner, epoch),
        }
    }

    pub(super) fn finish(&mut self, stream: StreamIx, epoch: u64) {
        self.streams[stream].finished = self[stream].finished.max(epoch);
    }

    /// What it means for a stream that the device has finished `epoch`; `None` for a vacant slot.
    pub(super) fn covered_by_device(&self, stream: StreamIx, epoch: u64) -> Option<u64> {
        let slot = &self[stream];
        let drained = slot.is_retired() && slot.retired_in <= epoch;
        (slot.epoch != 0).then_some(if drained { LAST_EPOCH } else { epoch })
    }

    /// Adds a fence, and returns the one that it displaced, for the caller to release.
    pub(crate) fn add_fence(&mut self, stream: StreamIx, fence: Fence) -> Option<Fence> {
        self.streams[stream].add_fence(fence)
    }

    /// Takes out the fences that have passed, for the caller to release.
    pub(super) fn take_passed_fences(&mut self, stream: StreamIx) -> Fences {
        self.streams[stream].take_passed_fences()
    }

    /// The newest fence that has not passed. It is not released until the wait is ended.
    pub(crate) fn begin_wait(&mut self, stream: StreamIx) -> Option<Fence> {
        let slot = &mut self.streams[stream];
        slot.newest_open_fence().inspect(|_| slot.waiters += 1)
    }

    pub(crate) fn end_wait(&mut self, stream: StreamIx) {
        self.streams[stream].waiters -= 1;
    }
}

/// The lists that hits use.
impl<S: Storage> Timeline<S> {
    pub(super) fn set_hit_list(&mut self, stream: StreamIx, size: u64, list: ListIx) {
        self.streams[stream].hit_lists[stream::octave_of(size)] = list;
    }

    /// Makes each stream's next request look its lists up again.
    pub(crate) fn forget_hit_lists(&mut self) {
        self.forget_hit_lists_except(StreamIx::NIL);
    }

    fn forget_hit_lists_except(&mut self, kept: StreamIx) {
        for stream in self.streams().filter(|&stream| stream != kept) {
            self.streams[stream].hit_lists = [ListIx::NIL; stream::OCTAVES];
        }
    }

    /// When streams take turns, the start of a turn is the one moment at which the device is idle,
    /// and so a fence behind all of it passes at once. This makes the first request of each of the
    /// next turns leave the hit's path.
    pub(crate) fn watch_turns(&mut self, current: StreamIx) {
        self.turns_to_watch = TURNS_WATCHED;
        self.turn = current;
        self.forget_hit_lists_except(current);
    }

    /// Returns the stream if its request begins a turn that is watched.
    pub(crate) fn note_turn(&mut self, id: StreamId) -> Option<StreamIx> {
        let stream = self.find(id).ok()?;
        if stream == self.turn || self.turns_to_watch == 0 {
            return None;
        }
        self.turns_to_watch -= 1;
        self.turn = stream;
        self.forget_hit_lists_except(stream);
        Some(stream)
    }

    pub(super) fn check(&self) -> Checked {
        for stream in self.streams().chain([DEVICE]) {
            let slot = &self[stream];
            ensure(slot.fences().is_sorted_by_key(Fence::epoch), "fences are in epoch order")?;
            ensure(slot.epoch <= self.clock, "epochs come from the clock")?;
            ensure(
                slot.stamp == 0 || slot.finished < slot.epoch,
                "an open epoch has not finished",
            )?;
            let queue = || self.queued_holds(stream).map(|hold| &self[hold]);
            ensure(queue().all(|hold| hold.stream() == stream), "a queue holds its stream's own")?;
            ensure(queue().is_sorted_by_key(HoldSlot::epoch), "holds queue in epoch order")?;
        }
        Ok(())
    }
}
