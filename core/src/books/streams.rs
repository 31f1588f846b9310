//! Registered streams, their epochs and their fences.

use super::holds::HoldIx;
use super::shelves::ShelfIx;
use super::table::{entry, index};
use super::{CLASSES, Heap};
use crate::hal::{FenceHandle, StreamHandle};
use crate::ids::fresh_stamp;
use crate::platform::Storage;
use crate::{Error, Result, StreamId, StreamOptions};
use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable};

// `NIL` is nobody: the owner of the common shelves. Its slot holds the device-wide fences.
index!(StreamIx);

const FENCES: usize = 8;

/// The epoch of a retired stream's last fence, which covers every later free too.
pub(crate) const LAST_EPOCH: u64 = u64::MAX;

/// Once this fence has passed, so has all work on blocks freed up to `epoch`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Fence {
    handle: u64,
    pub(crate) epoch: u64,
}

impl Fence {
    pub(crate) fn new(handle: FenceHandle, epoch: u64) -> Self {
        Self { handle: handle.0, epoch }
    }

    pub(crate) fn handle(&self) -> FenceHandle {
        FenceHandle(self.handle)
    }
}

#[derive(Clone, Copy, Debug, Zeroable, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub(crate) struct StreamSlot {
    /// The open epoch, from 1; 0 while the slot is vacant.
    pub(crate) epoch: u64,
    /// The last epoch in which something was freed.
    pub(crate) last_free: u64,
    /// 0 once it is retired.
    pub(crate) stamp: u32,
    /// The shelves that serve its ordinary requests, or `NIL` if those must be looked up.
    pub(crate) route: [ShelfIx; CLASSES],
    /// Threads that wait on one of its fences, which therefore must not be released.
    pub(crate) waiters: u32,
    padding: u32,
    /// All work on blocks freed up to this epoch has ended.
    pub(crate) finished: u64,
    /// The clock when it was retired.
    pub(crate) retired_in: u64,
    handle: u64,
    /// Oldest first.
    fences: [Fence; FENCES],
    /// Holds of pending blocks, in epoch order.
    pub(crate) first_hold: HoldIx,
    pub(crate) last_hold: HoldIx,
    next_vacant: StreamIx,
    fence_count: u16,
    pub(crate) foreign: bool,
    pub(crate) never_waited_for: bool,
}

entry!(StreamSlot, StreamIx, Streams, next_vacant);

impl StreamSlot {
    pub(crate) fn handle(&self) -> StreamHandle {
        StreamHandle(self.handle)
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.epoch != 0 && self.stamp == 0
    }

    pub(crate) fn fences(&self) -> &[Fence] {
        &self.fences[..self.fence_count.into()]
    }

    pub(crate) fn newest_open_fence(&self) -> Option<Fence> {
        self.fences().last().copied().filter(|fence| fence.epoch > self.finished)
    }

    /// Whether work may still be using something that was freed.
    pub(crate) fn is_behind(&self) -> bool {
        self.last_free > self.finished
    }

    /// Whether something was freed that no fence covers.
    pub(crate) fn needs_fence(&self) -> bool {
        self.last_free > self.fences().last().map_or(0, |fence| fence.epoch).max(self.finished)
    }

    /// The epoch of something that is freed now.
    #[inline(always)]
    pub(crate) fn note_free(&mut self) -> u64 {
        self.last_free = self.epoch;
        self.epoch
    }

    /// A full queue makes room by dropping its newest fence, unless a thread may be waiting on it.
    /// The last place is kept for the fence that retires the stream.
    pub(crate) fn can_add_fence(&self) -> bool {
        self.fences().len() < FENCES - 1 || self.waiters == 0
    }

    /// Adds a fence, and returns the one that it displaced, for the caller to release.
    pub(crate) fn add_fence(&mut self, fence: Fence) -> Option<Fence> {
        let full = self.fences().len() >= FENCES - 1 && fence.epoch != LAST_EPOCH;
        self.fence_count += u16::from(!full);
        let old = core::mem::replace(&mut self.fences[usize::from(self.fence_count) - 1], fence);
        full.then_some(old)
    }

    /// Takes out the fences that have passed, for the caller to release.
    pub(crate) fn take_passed_fences(&mut self) -> heapless::Vec<Fence, FENCES> {
        let passed = |fence: &Fence| self.waiters == 0 && fence.epoch <= self.finished;
        let taken: heapless::Vec<_, FENCES> =
            self.fences().iter().copied().take_while(passed).collect();
        self.fences.copy_within(taken.len().., 0);
        self.fence_count -= taken.len() as u16;
        taken
    }
}

impl<S: Storage> Heap<S> {
    pub(crate) fn add_stream(
        &mut self,
        handle: StreamHandle,
        options: StreamOptions,
    ) -> Result<StreamId> {
        self.usable()?;
        let stamp = fresh_stamp();
        let slot = self.streams.insert(StreamSlot {
            epoch: self.clock,
            stamp,
            handle: handle.0,
            foreign: options.foreign,
            never_waited_for: options.never_waited_for,
            ..Zeroable::zeroed()
        })?;
        Ok(StreamId { slot: slot.0, stamp })
    }

    pub(crate) fn stream(&self, id: StreamId) -> Result<StreamIx> {
        match self.streams.get(id.slot) {
            Some(slot) if slot.stamp == id.stamp => Ok(StreamIx(id.slot)),
            _ => Err(Error::UnknownStream),
        }
    }

    pub(crate) fn stream_id(&self, stream: StreamIx) -> Option<StreamId> {
        let stamp = self.streams[stream].stamp;
        (stamp != 0).then_some(StreamId { slot: stream.0, stamp })
    }

    /// Ends the open epoch and returns it. This comes before its fence is recorded: in the other
    /// order, a concurrent free would be covered by a fence that precedes its work.
    pub(crate) fn close_epoch(&mut self, stream: StreamIx) -> u64 {
        self.clock += 1;
        core::mem::replace(&mut self.streams[stream].epoch, self.clock)
    }

    /// Ends a stream's id. From here on no hit can give it memory.
    pub(crate) fn end_stream(&mut self, id: StreamId) -> Result<StreamIx> {
        let stream = self.stream(id)?;
        (self.streams[stream].stamp, self.streams[stream].retired_in) = (0, self.clock);
        self.streams[StreamIx::NIL].note_free();
        Ok(stream)
    }

    pub(crate) fn has_finished(&self, stream: StreamIx, epoch: u64) -> bool {
        stream == StreamIx::NIL || epoch <= self.streams[stream].finished
    }

    /// Whether the allocator may fence or query `stream` on behalf of a call that names `caller`.
    pub(crate) fn may_query(&self, stream: StreamIx, caller: StreamIx) -> bool {
        !self.is_capturing() || stream == caller
    }

    pub(crate) fn may_fence(&self, stream: StreamIx, caller: StreamIx) -> bool {
        let slot = &self.streams[stream];
        self.may_query(stream, caller) && slot.stamp != 0 && (!slot.foreign || stream == caller)
    }

    /// Whether a call that waits for the whole device is allowed by every stream.
    pub(crate) fn may_wait_for_every_stream(&self) -> bool {
        !self.streams.iter().any(|(_, slot)| slot.never_waited_for)
    }

    pub(crate) fn has_abandoned_streams(&self) -> bool {
        self.streams.iter().any(|(_, slot)| slot.foreign && slot.is_retired())
    }

    /// The first stream from `cursor` on that is behind, and that may be waited for.
    pub(crate) fn next_laggard(&self, cursor: u32) -> Option<StreamIx> {
        self.streams.indices().filter(|stream| stream.0 >= cursor).find(|&stream| {
            let slot = &self.streams[stream];
            (slot.is_behind() || slot.is_retired()) && !slot.never_waited_for
        })
    }

    /// All work on what the stream freed up to `epoch` has ended.
    pub(crate) fn finish(&mut self, stream: StreamIx, epoch: u64) {
        self.streams[stream].finished = self.streams[stream].finished.max(epoch);
        self.end_finished_holds(stream);
    }

    /// Frees the slot of a retired stream whose work has ended. Its shelves become ownerless.
    pub(crate) fn vacate_if_drained(&mut self, stream: StreamIx) {
        let slot = &self.streams[stream];
        if slot.finished != LAST_EPOCH || slot.waiters > 0 || slot.fence_count > 0 {
            return;
        }
        for shelf in self.shelves.indices() {
            if self.shelves[shelf].owner == stream {
                self.shelves[shelf].owner = StreamIx::NIL;
            }
        }
        self.disown_holds(stream);
        self.streams[StreamIx::NIL].last_free = self.latest_free();
        self.streams.remove(stream);
    }
}
