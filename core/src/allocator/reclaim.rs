//! Deferred work, trimming and limits.

use super::Allocator;
use crate::books::{Handover, Kind, Phase, Scope, StreamIx};
use crate::config::Limit;
use crate::platform::Platform;
use crate::work::Target;
use crate::{Error, Result, Wait};

impl<P: Platform> Allocator<P> {
    /// Does the work that misses would otherwise do: fences streams, makes what they have finished
    /// with available to all, unmaps old addresses and drains released pools. It does not wait for
    /// queued work, so a background thread can call it often.
    pub fn poll(&self) -> Result<()> {
        self.heap(|heap| heap.usable())?;
        self.work(|work| work.poll())?;
        // A plain segment's free may wait for the device, so only pages go here.
        if let excess @ 1.. = self.heap(|heap| heap.excess_over_limit())
            && self.heap(|heap| heap.unmaps_freely())
        {
            self.work(|work| work.release_pages(Scope::All, excess, false));
        }
        self.drain(&[Kind::Custom, Kind::Arena])
    }

    /// Waits for the streams that have freed something, and gives the device all idle memory above
    /// the [floor](Self::set_floor). Returns how many bytes went back. During a capture it waits
    /// for nothing. From then on, [slack](crate::Config::slack) goes by the peak since the trim.
    ///
    #[doc = example!()]
    /// allocator.free(allocator.allocate(64 * MIB, stream)?)?;
    /// assert_eq!(allocator.trim()?, 64 * MIB);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn trim(&self) -> Result<u64> {
        let before = self.heap(|heap| heap.usable().map(|()| heap.tally.reserved()))?;
        self.work(|work| work.return_blocks(StreamIx::NIL))?;
        // As with PyTorch's, a trim that has nothing to give back does not wait for the device.
        if self.heap(|heap| !heap.awaits_all_streams() || heap.has_memory_to_trim()) {
            self.wait_for_all()?;
        }
        self.drain(&[Kind::Plain, Kind::Custom, Kind::Arena])?;
        let spare = self.heap(|heap| heap.above_floor());
        self.release(Scope::All, spare, true)?;
        self.work(|work| {
            for pool in work.heap(|heap| heap.pools.indices()) {
                if work.heap(|heap| heap.pools[pool].phase == Phase::Active) {
                    work.free_host_buffer(pool)?;
                }
            }
            work.release_leftovers()
        })?;
        Ok(self.heap(|heap| {
            heap.tally.live.expect_use(heap.tally.live.highest_use().min(heap.policy.floor));
            heap.tally.highest_demand = 0;
            before.saturating_sub(heap.tally.reserved())
        }))
    }

    /// Waits for the whole device, and makes all free memory available to every stream.
    pub fn synchronize(&self) -> Result<()> {
        self.heap(|heap| heap.usable())?;
        self.synchronize_device()?;
        self.work(|work| work.catch_up(StreamIx::NIL, Handover::Full))?;
        self.drain(&[Kind::Plain, Kind::Custom, Kind::Arena])?;
        self.return_excess()
    }

    /// Takes memory ahead of need, so that any stream can get `bytes` from the default pool as one
    /// block or many, with [`Wait::CachedOnly`].
    ///
    #[doc = example!()]
    /// allocator.prewarm(64 * MIB)?;
    /// let block = allocator.allocate_with(Request::new(8 * MIB, stream).waiting(Wait::CachedOnly))?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn prewarm(&self, bytes: u64) -> Result<()> {
        self.obtain(Target::Prewarm(bytes), Wait::Anything)?;
        self.work(|work| work.return_blocks(StreamIx::NIL))
    }

    /// Applies `key:value,…` on top of the settings that the allocator was opened with, so an empty
    /// text undoes an earlier call. Live blocks stay as they are.
    ///
    /// These keys can change: `slack`, `roundup_power2_divisions`, `garbage_collection_threshold`,
    /// `large_segment_size_mb`, `max_split_size_mb` and `max_non_split_rounding_mb`. A new value for
    /// any other is an error, and nothing changes. The limit has [`set_limit`](Self::set_limit).
    ///
    #[doc = example!()]
    /// allocator.reconfigure("slack:5%")?;
    /// assert_eq!(allocator.config().slack, 0.05);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn reconfigure(&self, settings: &str) -> Result<()> {
        self.work(|work| work.heap(|heap| heap.reconfigure(settings)))
    }

    /// Sets how much [`trim`](Self::trim) leaves reserved.
    pub fn set_floor(&self, bytes: u64) {
        self.heap(|heap| heap.policy.floor = bytes);
    }

    /// Changes the limit, and releases idle memory above it. Live blocks above it stay, but no
    /// request takes them further past it, and the rest goes back as it becomes idle.
    pub fn set_limit(&self, limit: Limit) -> Result<()> {
        self.work(|work| {
            work.heap(|heap| {
                let mut config = heap.policy.config.clone();
                config.limit = limit;
                config.validate()?;
                heap.policy.set_limit(limit);
                heap.over_limit = true;
                heap.forget_routes();
                Ok::<_, Error>(())
            })
        })?;
        self.return_excess()
    }

    pub(super) fn return_excess(&self) -> Result<()> {
        if self.heap(|heap| heap.excess_over_limit()) > 0 {
            self.work(|work| work.poll())?;
            self.release(Scope::All, self.heap(|heap| heap.excess_over_limit()), false)?;
        }
        Ok(())
    }

    /// Gives back about `bytes` of finished, idle memory, of any backing. Returns how much of that
    /// was in segments.
    pub(super) fn release(&self, scope: Scope, bytes: u64, at_most: bool) -> Result<u64> {
        let left = self.work(|work| {
            let left = bytes - work.release_pages(scope, bytes, at_most);
            if left > 0 && at_most && work.heap(|heap| heap.tally.ordered_reserved > 0) {
                work.settle_service_stream()?;
            }
            work.trim_ordered_pool(left).map(|trimmed| left.saturating_sub(trimmed))
        })?;
        self.return_segments(scope, left, at_most)
    }
}
