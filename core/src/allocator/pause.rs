//! Pausing and resuming a pool.

use super::Allocator;
use crate::books::{Kind, Phase, PoolIx, Scope, StreamIx};
use crate::hal::{Device, StreamHandle};
use crate::platform::{Lock, Platform};
use crate::work::{Saves, is_out_of_memory, twice};
use crate::{Error, Feature, PoolId, Result};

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
    pub fn pause(&self, pool: PoolId, contents: Contents) -> Result<()> {
        self.change(pool, |pool, was| {
            if was == Phase::Active {
                self.synchronize_device()?;
                self.work(|work| work.heap(|heap| heap.abandon_unused_pages(pool)));
                if contents == Contents::Save {
                    self.reserve_host_buffer(pool)?;
                    self.save(pool)?;
                }
                self.books.with(|heap| heap.pools[pool].saved = contents == Contents::Save);
            } else {
                self.idle_copier(pool)?;
            }
            self.work(|work| work.empty_pool(pool).and(work.release_leftovers()))
        })
    }

    /// Puts pages behind a paused pool's addresses again, releasing other pools' idle memory if it
    /// must. All or nothing: after a failure the pool is still paused, with its saved contents.
    pub fn resume(&self, pool: PoolId) -> Result<()> {
        self.change(pool, |pool, was| {
            if was == Phase::Active {
                return Ok(());
            }
            self.refill(pool)?;
            self.work(|work| {
                work.heap(|heap| {
                    heap.abandon_unused_pages(pool);
                    heap.pools[pool].emptied = false;
                });
                let _ = work.sweep();
            });
            Ok(())
        })
    }

    fn change(&self, pool: PoolId, change: impl FnOnce(PoolIx, Phase) -> Result<()>) -> Result<()> {
        let (pool, was) = self.work(|work| {
            let pool = work.heap(|heap| heap.pool(pool))?;
            work.begin_change(pool).map(|was| (pool, was))
        })?;
        let outcome = change(pool, was);
        self.work(|work| work.end_change(pool));
        outcome
    }

    fn reserve_host_buffer(&self, pool: PoolIx) -> Result<()> {
        let host = self.device().host_memory().ok_or(Error::Unsupported(Feature::HostMemory))?;
        let slot = self.books.with(|heap| heap.pools[pool]);
        if slot.host_bytes < slot.backed {
            self.work(|work| work.free_host_buffer(pool))?;
            let buffer = self.heed(host.allocate_host(slot.backed))?;
            self.books.with(|heap| {
                let pool = &mut heap.pools[pool];
                (pool.host_buffer, pool.host_bytes) = (buffer.0, slot.backed);
            });
        }
        Ok(())
    }

    /// Copies the pool to its host buffer, and gives up all but the last chunk's pages meanwhile.
    fn save(&self, pool: PoolIx) -> Result<()> {
        let (streams, mut saves) = (self.device().streams(), Saves::new());
        let stream = self.work(|work| work.service_stream())?;
        let queued = self.work(|work| work.queue_saves(pool, stream, &mut saves));
        for (chunk, fence) in saves {
            // A failed wait only ends the overlap: the wait for the stream covers this chunk too.
            if queued.is_ok() && self.heed(streams.wait_on_host(fence)).is_ok() {
                self.work(|work| work.empty_saved_chunk(pool, &chunk));
            }
            streams.release_fence(fence);
        }
        queued.and(self.wait_for_copies(stream))
    }

    /// Some copies may be queued even after a failure, and nothing may be unmapped under them.
    fn wait_for_copies(&self, stream: StreamHandle) -> Result<()> {
        twice(|| self.heed(self.device().streams().synchronize_stream(stream)))
    }

    /// The stream for a paused pool's contents, if it has any, with no copy of a failed call left.
    fn idle_copier(&self, pool: PoolIx) -> Result<Option<StreamHandle>> {
        if !self.books.with(|heap| heap.pools[pool].saved) {
            return Ok(None);
        }
        let stream = self.work(|work| work.service_stream())?;
        self.wait_for_copies(stream).map(|()| Some(stream))
    }

    fn refill(&self, pool: PoolIx) -> Result<()> {
        let (restore, mut device_full, mut bytes) = (self.idle_copier(pool)?, false, 0);
        // The limit may be in the way of one try, and a full device of the next.
        for last in [false, false, true] {
            let refill = self.work(|work| work.refill_pool(pool, restore));
            let refilled = refill.short;
            bytes = refill.bytes;
            if let Some(stream) = restore {
                self.wait_for_copies(stream)?;
                if refilled.is_err() {
                    let _ = self.work(|work| work.empty_pool(pool));
                }
            }
            let short = match refilled {
                Ok(0) => return Ok(()),
                Ok(short) => short,
                Err(error) if is_out_of_memory(&error) => {
                    device_full = true;
                    bytes
                }
                Err(error) => return Err(error),
            };
            if !last {
                self.wait_for_all()?;
                self.drain(&[Kind::Plain, Kind::Custom, Kind::Arena])?;
                self.release(Scope::All, short, false)?;
            }
        }
        Err(self.books.with(|heap| heap.out_of_memory(bytes, StreamIx::NIL, pool, device_full)))
    }
}
