//! Taking a pool's pages away while its addresses stay, and bringing pages back.

use super::Work;
use super::pages::Source;
use crate::books::{Phase, PoolIx};
use crate::hal::{Device, HostHandle, HostMemory, Quirks, StreamHandle};
use crate::platform::Platform;
use crate::{Address, Error, Feature, Result};

impl<'a, P: Platform> Work<'a, P> {
    fn host_memory(&self) -> Result<&'a dyn HostMemory> {
        self.device.host_memory().ok_or(Error::Unsupported(Feature::HostMemory))
    }

    /// Keeps requests and other threads' pauses out of the pool. Returns the phase that it was in.
    pub(crate) fn begin_change(&mut self, pool: PoolIx) -> Result<Phase> {
        if self.any_capture()? {
            return Err(Error::Capturing);
        }
        self.heap(|heap| {
            heap.usable()?;
            let keeps_memory = Quirks::RELEASE_LEAKS | Quirks::RELEASE_NEEDS_UNRESERVE;
            let slot = heap.pools[pool];
            if !slot.kind.maps() || slot.kind.returns_each_block() || heap.has_quirk(keeps_memory) {
                return Err(Error::Unsupported(Feature::Pause));
            }
            if slot.phase == Phase::Changing || heap.is_leased(pool) {
                return Err(Error::PoolBusy);
            }
            heap.pools[pool].phase = Phase::Changing;
            heap.add_reference(pool);
            heap.forget_routes();
            Ok(slot.phase)
        })
    }

    pub(crate) fn end_change(&mut self, pool: PoolIx) {
        self.heap(|heap| {
            let slot = &mut heap.pools[pool];
            slot.phase = if slot.emptied { Phase::Paused } else { Phase::Active };
            heap.drop_reference(pool);
        });
    }

    pub(crate) fn free_host_buffer(&mut self, pool: PoolIx) -> Result<()> {
        let slot = self.heap(|heap| heap.pools[pool]);
        if slot.host_bytes > 0 {
            self.heed(self.host_memory()?.free_host(HostHandle(slot.host_buffer)))?;
            self.heap(|heap| heap.pools[pool].host_bytes = 0);
        }
        Ok(())
    }

    /// Queues copies of all the pool's pages to or from its host buffer.
    pub(crate) fn queue_copies(
        &mut self,
        pool: PoolIx,
        stream: StreamHandle,
        save: bool,
    ) -> Result<()> {
        let host = self.host_memory()?;
        let buffer = HostHandle(self.heap(|heap| heap.pools[pool].host_buffer));
        let mut offset = 0;
        self.for_each_run(pool, |work, run, _| {
            let (at, bytes) = (Address(run.start), run.end - run.start);
            offset += bytes;
            work.heed(match save {
                true => host.save(stream, at, buffer, offset - bytes, bytes),
                false => host.restore(stream, buffer, offset - bytes, at, bytes),
            })
        })
    }

    /// Goes on after a failure, so that as much as possible returns.
    pub(crate) fn empty_pool(&mut self, pool: PoolIx) -> Result<()> {
        self.heap(|heap| heap.pools[pool].emptied = true);
        // Pages that moved here are released only once their old addresses are unmapped too.
        let mut outcome = self.sweep();
        self.for_each_run(pool, |work, run, spec| {
            outcome = outcome.clone().and(work.unmap_run(run, spec.bytes));
            Ok(())
        })?;
        outcome
    }

    /// Returns how many bytes the limit is short of, if it is.
    pub(crate) fn refill_pool(&mut self, pool: PoolIx) -> Result<Result<(), u64>> {
        self.empty_pool(pool)?;
        let short = self.heap(|heap| match heap.pools[pool].backed {
            0 => 0,
            bytes => (heap.tally.reserved() + bytes).saturating_sub(heap.policy.limit),
        });
        if short > 0 {
            return Ok(Err(short));
        }
        self.for_each_run(pool, |work, run, spec| work.map_run(run, spec, |_, _| Source::Create))
            .inspect_err(|_| drop(self.empty_pool(pool)))
            .map(Ok)
    }
}
