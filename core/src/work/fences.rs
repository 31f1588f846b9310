//! Fences: learning how far streams have got, and making one wait for another.

use super::Work;
use crate::books::{Fence, Handover, LAST_EPOCH, Need, Scope, StreamIx};
use crate::hal::{Device, ErrorKind, StreamHandle};
use crate::platform::Platform;
use crate::{Error, Result};

/// A fence that is kept from release, so that a thread can wait on it with no lock held.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub(crate) struct HostWait {
    stream: StreamIx,
    pub(crate) fence: Fence,
}

impl<P: Platform> Work<'_, P> {
    pub(crate) fn is_capturing(&self, stream: StreamHandle) -> Result<bool> {
        self.heed(self.streams().is_capturing(stream))
    }

    /// Whether any stream that can be asked is capturing, declared or not.
    pub(crate) fn any_capture(&self) -> Result<bool> {
        self.any_capture_seen_by(StreamIx::NIL)
    }

    fn any_capture_seen_by(&self, caller: StreamIx) -> Result<bool> {
        let (declared, streams) = self.heap(|heap| (heap.is_capturing(), heap.streams.indices()));
        for stream in streams.take_while(|_| !declared) {
            let handle = self
                .heap(|heap| heap.may_fence(stream, caller).then(|| heap.streams[stream].handle()));
            if handle.map_or(Ok(false), |handle| self.is_capturing(handle))? {
                return Ok(true);
            }
        }
        Ok(declared)
    }

    /// Fences what the stream has freed, if it may be fenced. Returns false if it has nothing
    /// unfinished, or if its fences must not be used now.
    pub(crate) fn fence(&mut self, stream: StreamIx, caller: StreamIx) -> Result<bool> {
        let (active, handle, epoch) = self.heap(|heap| {
            let (may_query, may_fence) =
                (heap.may_query(stream, caller), heap.may_fence(stream, caller));
            let slot = &heap.streams[stream];
            // Where frees wait for the whole device, a stream's own fences only end its holds.
            let behind = slot.is_behind()
                && (!heap.awaits_all_streams() || slot.first_hold.some().is_some());
            let active = may_query && (behind || slot.is_retired() || !slot.fences().is_empty());
            let due = may_fence && behind && slot.needs_fence() && slot.can_add_fence();
            (active, may_fence.then(|| slot.handle()), due.then(|| heap.close_epoch(stream)))
        });
        let Some(handle) = handle.filter(|_| active) else { return Ok(active) };
        if self.is_capturing(handle)? {
            return Ok(false);
        }
        match epoch {
            Some(epoch) if self.heed(self.streams().is_idle(handle))? => self.finish(stream, epoch),
            Some(epoch) => {
                // A fence that has passed must be seen before this one takes its place.
                self.query(stream)?;
                self.record(stream, handle, epoch)?;
            }
            None => {}
        }
        Ok(true)
    }

    fn record(&mut self, stream: StreamIx, handle: StreamHandle, epoch: u64) -> Result<()> {
        let fence = Fence::new(self.heed(self.streams().record_fence(handle))?, epoch);
        self.keep_fence(stream, fence);
        Ok(())
    }

    fn keep_fence(&mut self, stream: StreamIx, fence: Fence) {
        if let Some(displaced) = self.heap(|heap| heap.streams[stream].add_fence(fence)) {
            self.streams().release_fence(displaced.handle());
        }
    }

    /// Learns how far the whole device has got, and fences it again if that would cover more.
    pub(crate) fn fence_device(&mut self, caller: StreamIx) -> Result<()> {
        let allowed = self.heap(|heap| heap.policy.config.device_fence);
        let Some(fences) = self.device.device_fences().filter(|_| allowed) else { return Ok(()) };
        self.query(StreamIx::NIL)?;
        if !self.heap(|heap| heap.wants_device_fence()) || self.any_capture_seen_by(caller)? {
            return Ok(());
        }
        let epoch = self.heap(|heap| heap.close_all_epochs());
        match fences.record_device_fence() {
            // Another allocator has been told of a capture.
            Err(error) if error.kind() == ErrorKind::Capture => return Ok(()),
            answer => self.keep_fence(StreamIx::NIL, Fence::new(self.heed(answer)?, epoch)),
        }
        self.query(StreamIx::NIL)
    }

    fn query(&mut self, stream: StreamIx) -> Result<()> {
        let slot = self.heap(|heap| heap.streams[stream]);
        let mut finished = slot.finished;
        for fence in slot.fences().iter().filter(|fence| fence.epoch > slot.finished) {
            if !self.heed(self.streams().fence_passed(fence.handle()))? {
                break;
            }
            finished = fence.epoch;
        }
        self.finish(stream, finished);
        Ok(())
    }

    fn finish(&mut self, stream: StreamIx, epoch: u64) {
        let passed = self.heap(|heap| {
            match stream.some() {
                Some(stream) => heap.finish(stream, epoch),
                None => heap.finish_device(epoch),
            }
            let passed = heap.streams[stream].take_passed_fences();
            heap.vacate_if_drained(stream);
            passed
        });
        passed.iter().for_each(|fence| self.streams().release_fence(fence.handle()));
    }

    /// Does all the deferred work that needs no waiting.
    pub(crate) fn catch_up(&mut self, caller: StreamIx, occasion: Handover) -> Result<()> {
        self.take_stock(caller, occasion).map(|()| self.unmap_finished(false))
    }

    /// Catches up on behalf of no stream.
    pub(crate) fn poll(&mut self) -> Result<()> {
        self.take_stock(StreamIx::NIL, Handover::Routine { requester: StreamIx::NIL })?;
        if self.heap(|heap| heap.unmaps_freely() || heap.has_much_stale()) {
            self.unmap_finished(false);
        }
        Ok(())
    }

    /// The part of catching up that unmaps nothing, and so stalls on no driver.
    #[inline(never)]
    pub(crate) fn take_stock(&mut self, caller: StreamIx, occasion: Handover) -> Result<()> {
        match self.heap(|heap| heap.awaits_all_streams()) {
            true => self.fence_device(caller)?,
            false => self.query(StreamIx::NIL)?,
        }
        for stream in self.heap(|heap| heap.streams.indices()) {
            if self.fence(stream, caller)? {
                self.query(stream)?;
            }
        }
        let returning = self.heap(|heap| {
            heap.take_in(occasion);
            heap.has_returning()
        });
        // What cannot be given back stays counted, and must not fail an unrelated request.
        if returning {
            let _ = self.return_blocks(caller);
        }
        Ok(())
    }

    pub(crate) fn unmap_finished(&mut self, keep_spares: bool) {
        if self.heap(|heap| heap.draining) {
            self.drain_released_pools();
        }
        let _ = self.sweep_keeping_spares(keep_spares);
        if !keep_spares {
            let _ = self.drop_spares(0..u64::MAX);
            self.release_pages(Scope::Outgrown, self.heap(|heap| heap.above_floor()), true);
        }
    }

    /// Makes the requester wait on the device for the next stream, from `cursor` on, that has
    /// memory to lend. Returns false if there is none.
    pub(crate) fn borrow_from_next(&mut self, need: &Need, cursor: &mut u32) -> Result<bool> {
        while let Some((lender, borrower)) = self.heap(|heap| {
            let lender = heap.next_lender(need, *cursor)?;
            Some((lender, heap.streams[need.stream].handle()))
        }) {
            *cursor = lender.0 + 1;
            if self.is_capturing(borrower)? {
                break;
            }
            if !self.fence(lender, need.stream)? {
                continue;
            }
            match self.heap(|heap| heap.streams[lender].newest_open_fence()) {
                Some(fence) => {
                    self.heed(self.streams().wait_on_device(borrower, fence.handle()))?;
                    self.heap(|heap| heap.borrow(need.home, lender, fence.epoch));
                }
                // It turned out to be idle.
                None => {
                    self.heap(|heap| heap.take_in(Handover::Routine { requester: need.stream }))
                }
            }
            return Ok(true);
        }
        Ok(false)
    }

    /// The next stream, from `cursor` on, that is behind and may be waited for.
    pub(crate) fn begin_host_wait(
        &mut self,
        caller: StreamIx,
        cursor: &mut u32,
    ) -> Result<Option<HostWait>> {
        while let Some(stream) = self.heap(|heap| heap.next_laggard(*cursor)) {
            *cursor = stream.0 + 1;
            if !self.fence(stream, caller)? {
                continue;
            }
            self.query(stream)?;
            let fence = self.heap(|heap| {
                let slot = &mut heap.streams[stream];
                slot.newest_open_fence().inspect(|_| slot.waiters += 1)
            });
            if let Some(fence) = fence {
                return Ok(Some(HostWait { stream, fence }));
            }
        }
        Ok(None)
    }

    pub(crate) fn end_host_wait(&mut self, wait: HostWait, passed: bool) {
        self.heap(|heap| heap.streams[wait.stream].waiters -= 1);
        self.finish(wait.stream, if passed { wait.fence.epoch } else { 0 });
    }

    /// Ends a stream's id, and records the fence after which its slot is free.
    pub(crate) fn retire(&mut self, id: crate::StreamId) -> Result<()> {
        let (stream, handle) = self.heap(|heap| {
            let stream = heap.end_stream(id)?;
            Ok::<_, Error>((stream, heap.streams[stream].handle()))
        })?;
        let fenced = self.is_capturing(handle).and_then(|capturing| match capturing {
            true => Err(Error::Capturing),
            false => self.record(stream, handle, LAST_EPOCH),
        });
        match fenced {
            Ok(()) | Err(Error::DeviceLost) => {
                let _ = self.heed(self.streams().release_stream(handle));
                Ok(())
            }
            Err(error) => {
                self.heap(|heap| heap.streams[stream].stamp = id.stamp);
                Err(error)
            }
        }
    }
}
