//! Taking a pool's pages away while its addresses stay, and bringing pages back.
//!
//! Mapping a page takes about a third as long as copying it, so the two overlap: the pool is cut
//! into chunks, and one is mapped or unmapped while another is copied.

use super::pages::{PageSpec, Source};
use super::{Work, is_out_of_memory};
use crate::books::{Phase, PoolIx};
use crate::hal::{Device, FenceHandle, HostHandle, HostMemory, StreamHandle};
use crate::platform::Platform;
use crate::{Address, Error, Feature, Result};
use core::ops::Range;

const MOST_CHUNKS: usize = 16;

/// Fewer pages than this are not worth a fence.
const LEAST_CHUNK_PAGES: u64 = 4;

/// How an attempt to put pages behind a paused pool ended.
pub(crate) struct Refill {
    /// What it needs.
    pub(crate) bytes: u64,
    /// By how much that is over the limit; 0 if it is mapped.
    pub(crate) short: Result<u64>,
}

/// The pages that start in this range of a pool's host buffer.
type Chunk = Range<u64>;

/// Chunks whose saving is queued, each with the fence after it. The holder releases the fences.
pub(crate) type Saves = heapless::Vec<(Chunk, FenceHandle), MOST_CHUNKS>;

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
            let slot = heap.pools[pool];
            if !slot.kind.maps() || slot.kind.returns_each_block() || !heap.can_pause() {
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

    fn chunks(&self, pool: PoolIx) -> impl Iterator<Item = Chunk> + use<P> {
        let (bytes, page) = self.heap(|heap| (heap.pools[pool].backed, heap.policy.page_sizes[0]));
        let size = bytes.div_ceil(MOST_CHUNKS as u64).max(LEAST_CHUNK_PAGES * page);
        (0..bytes.div_ceil(size)).map(move |chunk| chunk * size..(chunk + 1) * size)
    }

    /// Visits a chunk's part of each run, with that part's offset in the host buffer.
    fn for_each_part(
        &mut self,
        pool: PoolIx,
        chunk: &Chunk,
        mut visit: impl FnMut(&mut Self, Range<u64>, &PageSpec, u64) -> Result<()>,
    ) -> Result<()> {
        self.for_each_run_with_offset(pool, |work, run, spec, offset| {
            let bytes = run.end - run.start;
            let [from, to] = [chunk.start, chunk.end].map(|border| {
                border.saturating_sub(offset).next_multiple_of(spec.bytes).min(bytes)
            });
            if from == to {
                return Ok(());
            }
            visit(work, run.start + from..run.start + to, spec, offset + from)
        })
    }

    fn host_buffer(&self, pool: PoolIx) -> HostHandle {
        HostHandle(self.heap(|heap| heap.pools[pool].host_buffer))
    }

    /// Queues copies of all the pool's pages to its host buffer.
    pub(crate) fn queue_saves(
        &mut self,
        pool: PoolIx,
        stream: StreamHandle,
        saves: &mut Saves,
    ) -> Result<()> {
        let (host, buffer) = (self.host_memory()?, self.host_buffer(pool));
        let mut chunks = self.chunks(pool).peekable();
        while let Some(chunk) = chunks.next() {
            self.for_each_part(pool, &chunk, |work, part, _, offset| {
                let (at, bytes) = (Address(part.start), part.end - part.start);
                work.heed(host.save(stream, at, buffer, offset, bytes))
            })?;
            // The wait for the whole stream covers the last chunk.
            if chunks.peek().is_some() {
                saves.extend([(chunk, self.heed(self.streams().record_fence(stream))?)]);
            }
        }
        Ok(())
    }

    /// Gives up the pages of a chunk that has been saved. From here on the pool counts as paused.
    /// What fails stays mapped, for [`empty_pool`](Self::empty_pool).
    pub(crate) fn empty_saved_chunk(&mut self, pool: PoolIx, chunk: &Chunk) {
        self.heap(|heap| (heap.pools[pool].emptied, heap.pools[pool].saved) = (true, true));
        let _ = self.sweep();
        let _ =
            self.for_each_part(pool, chunk, |work, part, spec, _| work.unmap_run(part, spec.bytes));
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
        outcome?;
        if self.heap(|heap| heap.keeps_released_pages()) {
            self.renew_addresses(pool)
        } else {
            Ok(())
        }
    }

    /// This driver frees pages only with the addresses that mapped them. Another thread may take
    /// those in between.
    fn renew_addresses(&mut self, pool: PoolIx) -> Result<()> {
        let mut outcome = Ok(());
        for region in self.heap(|heap| heap.regions.indices()) {
            let (slot, owner) = self
                .heap(|heap| (heap.regions[region], heap.zones[heap.regions[region].zone].pool));
            if owner != pool {
                continue;
            }
            if slot.unreserved == 0 {
                self.drop_spares(slot.base..slot.base + slot.bytes)?;
                self.heed(self.vm()?.unreserve(Address(slot.base), slot.bytes))?;
            }
            let taken = self.heed(self.vm()?.reserve_at(Address(slot.base), slot.bytes));
            self.heap(|heap| heap.set_unreserved(region, taken.is_err()));
            outcome = outcome.and(taken.map_err(|error| match is_out_of_memory(&error) {
                true => Error::AddressesTaken(Address(slot.start)),
                false => error,
            }));
        }
        outcome
    }

    /// Maps new pages, and queues the return of their contents on `restore`, if that is given.
    ///
    /// After a failure with `restore`, the caller waits for the copies and then empties the pool.
    pub(crate) fn refill_pool(&mut self, pool: PoolIx, restore: Option<StreamHandle>) -> Refill {
        if let Err(error) = self.empty_pool(pool) {
            return Refill { bytes: self.heap(|heap| heap.pools[pool].backed), short: Err(error) };
        }
        // These keep their place in the host buffer until the resume has succeeded.
        let (unused, bytes, short) = self.heap(|heap| {
            let unused = heap.claim_unused_pages(pool);
            let skipped: u64 = heap.list(unused).map(|run| heap.blocks[run].size).sum();
            let bytes = heap.pools[pool].backed - skipped;
            (unused, bytes, (heap.tally.reserved() + bytes).saturating_sub(heap.policy.limit))
        });
        let fits = bytes == 0 || short == 0;
        let short = if fits { self.map_pool(pool, restore).map(|()| 0) } else { Ok(short) };
        self.heap(|heap| heap.unclaim_all(unused));
        if short.is_err() && restore.is_none() {
            let _ = self.empty_pool(pool);
        }
        Refill { bytes, short }
    }

    fn map_pool(&mut self, pool: PoolIx, restore: Option<StreamHandle>) -> Result<()> {
        let map = |work: &mut Self, run, spec: &_| work.map_run(run, spec, |_, _| Source::Create);
        let Some(stream) = restore else { return self.for_each_run(pool, map) };
        let (host, buffer) = (self.host_memory()?, self.host_buffer(pool));
        for chunk in self.chunks(pool) {
            self.for_each_part(pool, &chunk, |work, part, spec, offset| {
                let (at, bytes) = (Address(part.start), part.end - part.start);
                map(work, part, spec)?;
                work.heed(host.restore(stream, buffer, offset, at, bytes))
            })?;
        }
        Ok(())
    }
}
