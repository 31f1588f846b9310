//! Pausing and resuming a pool.

use super::Allocator;
use super::retry::HookProgress;
use super::segments::ALL_SEGMENTS;
use crate::hal::{Device, StreamHandle};
use crate::heap::out_of_memory::{Refusal, refuse};
use crate::heap::{self, Phase, PoolIx, StreamIx};
use crate::pages::pause::{self, Saves};
use crate::pages::release::{self, OldMappings};
use crate::platform::Platform;
use crate::policy::{Amount, Scope};
use crate::slow_path::{is_out_of_memory, twice};
use crate::tuning::REFILLS;
use crate::{Error, Feature, PoolId, Result, Wait, fences};

/// What a pause does with a pool's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Contents {
    /// They are lost.
    Discard,
    /// They wait in pinned host memory, and come back on resume. Pinning is slow, so that memory is
    /// kept for the next pause until a trim.
    Save,
}

impl<P: Platform> Allocator<P> {
    /// Waits for the device, then gives it the pool's pages and keeps their addresses, so that
    /// graphs still replay after [`resume`](Self::resume). Blocks stay allocated and can be freed.
    /// Outside a graph's pool, only the pages under live blocks are saved, and come back.
    ///
    /// If saving cannot be queued the pool stays as it was. After a failure once pages have begun
    /// to go the pool is paused, with its contents, and pausing again retries the rest.
    ///
    #[doc = example!()]
    /// let weights = allocator.allocate(64 * MIB, stream)?;
    /// allocator.pause(allocator.default_pool(), Contents::Save)?;
    /// assert_eq!(allocator.stats().reserved_bytes.all.current, 0);
    /// allocator.resume(allocator.default_pool())?;
    /// allocator.free(weights)?;
    /// # Ok::<(), Error>(())
    /// ```
    #[inline(never)]
    pub fn pause(&self, pool: PoolId, contents: Contents) -> Result<()> {
        self.take_back_spilled(pool)?;
        self.change(pool, |pool, was| {
            if was == Phase::Active {
                self.synchronize_device(StreamIx::NIL)?;
                self.locked(|heap| heap::pause::detach_unused_pages(heap, pool));
                if contents == Contents::Save {
                    self.reserve_host_buffer(pool)?;
                    self.save(pool)?;
                }
                self.unmerged(|heap| heap.pools_mut().set_saved(pool, contents == Contents::Save));
            } else {
                self.idle_copier(pool)?;
            }
            self.slow(|slow| pause::empty_pool(slow, pool).and(release::release_leftovers(slow)))
        })
    }

    /// Puts pages behind a paused pool's addresses again, releasing other pools' idle memory and
    /// calling the reclaim hook if it must. All or nothing: after a failure the pool is still
    /// paused, with its saved contents.
    #[inline(never)]
    pub fn resume(&self, pool: PoolId) -> Result<()> {
        let mut hook = HookProgress::default();
        while let Some(refusal) = self.try_resume(pool)? {
            if !self.call_hook(&mut hook, refusal.requested) {
                return self
                    .unmerged(|heap| {
                        // The hook may have released the pool.
                        heap.pools().find(pool)?;
                        Err(refuse(heap, refusal))
                    })
                    .map_err(|error| self.explain(error, Wait::Anything));
            }
        }
        Ok(())
    }

    fn try_resume(&self, pool: PoolId) -> Result<Option<Refusal>> {
        self.change(pool, |pool, was| {
            if was == Phase::Active {
                return Ok(None);
            }
            if let Some(refusal) = self.refill(pool)? {
                return Ok(Some(refusal));
            }
            self.slow(|slow| {
                slow.heap(|heap| {
                    heap::pause::detach_unused_pages(heap, pool);
                    heap.pools_mut().set_emptied(pool, false);
                });
                let _ = release::sweep_even_if_it_waits(slow, OldMappings::Unmap);
            });
            Ok(None)
        })
    }

    fn change<T>(
        &self,
        pool: PoolId,
        change: impl FnOnce(PoolIx, Phase) -> Result<T>,
    ) -> Result<T> {
        let (pool, was) = self.slow(|slow| {
            let pool = slow.view(|view| view.pools().find(pool))?;
            if fences::any_capture(slow, StreamIx::NIL)? {
                return Err(Error::Capturing);
            }
            slow.heap(|heap| heap::pause::begin_change(heap, pool)).map(|was| (pool, was))
        })?;
        let outcome = change(pool, was);
        self.locked(|heap| heap::pause::end_change(heap, pool));
        outcome
    }

    fn reserve_host_buffer(&self, pool: PoolIx) -> Result<()> {
        let host = self.device().host_memory().ok_or(Error::Unsupported(Feature::HostMemory))?;
        let slot = self.unmerged(|heap| heap[pool]);
        if slot.host_bytes() < slot.backed() {
            self.slow(|slow| pause::free_host_buffer(slow, pool))?;
            let buffer = self.checked(host.allocate_host(slot.backed()))?;
            self.unmerged(|heap| heap.pools_mut().set_host_buffer(pool, buffer, slot.backed()));
        }
        Ok(())
    }

    /// Copies the pool to its host buffer, and gives up all but the last chunk's pages meanwhile.
    fn save(&self, pool: PoolIx) -> Result<()> {
        let (streams, mut saves) = (self.device().streams(), Saves::new());
        let stream = self.slow(|slow| slow.service_stream())?;
        let queued = self.slow(|slow| pause::queue_saves(slow, pool, stream, &mut saves));
        for (chunk, fence) in saves {
            // A failed wait only ends the overlap: the wait for the stream covers this chunk too.
            if queued.is_ok() && self.checked(streams.wait_on_host(fence)).is_ok() {
                self.slow(|slow| pause::empty_saved_chunk(slow, pool, &chunk));
            }
            streams.release_fence(fence);
        }
        queued.and(self.wait_for_copies(stream))
    }

    /// Some copies may be queued even after a failure, and nothing may be unmapped under them.
    pub(super) fn wait_for_copies(&self, stream: StreamHandle) -> Result<()> {
        twice(|| self.checked(self.device().streams().synchronize_stream(stream)))
    }

    /// The stream for a paused pool's contents, if it has any, with no copy of a failed call left.
    fn idle_copier(&self, pool: PoolIx) -> Result<Option<StreamHandle>> {
        if !self.unmerged(|heap| heap[pool].saved()) {
            return Ok(None);
        }
        let stream = self.slow(|slow| slow.service_stream())?;
        self.wait_for_copies(stream).map(|()| Some(stream))
    }

    fn refill(&self, pool: PoolIx) -> Result<Option<Refusal>> {
        let (restore, mut device_full, mut bytes) = (self.idle_copier(pool)?, false, 0);
        for nth in 1..=REFILLS {
            let refill = self.slow(|slow| pause::refill_pool(slow, pool, restore));
            let refilled = refill.short;
            bytes = refill.bytes;
            if let Some(stream) = restore {
                self.wait_for_copies(stream)?;
                if refilled.is_err() {
                    let _ = self.slow(|slow| pause::empty_pool(slow, pool));
                }
            }
            let short = match refilled {
                Ok(0) => return Ok(None),
                Ok(short) => short,
                Err(error) if is_out_of_memory(&error) => {
                    device_full = true;
                    bytes
                }
                Err(error) => return Err(error),
            };
            if nth < REFILLS {
                self.wait_for_all()?;
                self.drain(ALL_SEGMENTS)?;
                self.release(Scope::All, Amount::AtLeast(short))?;
            }
        }
        Ok(Some(Refusal { requested: bytes, stream: StreamIx::NIL, pool, device_full }))
    }
}
