//! Deferred work, trimming and limits.

use super::Allocator;
use super::segments::ALL_SEGMENTS;
use crate::backing::{self, ordered, segments};
use crate::config::Limit;
use crate::heap::trimmable::Trimmable;
use crate::heap::{Handover, Heap, Kind, Phase, StreamIx, spill};
use crate::miss::Target;
use crate::pages::{pause, release};
use crate::platform::Platform;
use crate::policy::{Amount, Notice, Scope};
use crate::{Result, Wait, upkeep};

impl<P: Platform> Allocator<P> {
    /// Does the work that misses would otherwise do: fences streams, makes what they have finished
    /// with available to all, unmaps old addresses and drains released pools. It does not wait for
    /// queued work, so a background thread can call it often.
    #[inline(never)]
    pub fn poll(&self) -> Result<()> {
        self.heap(|heap| heap.usable())?;
        self.slow(upkeep::poll)?;
        if self.unmerged(|heap| spill::watches_clock(heap.view())) {
            self.release_long_idle_host_pages();
        }
        // A plain segment's free may wait for the device, so only pages go here.
        let excess = self.heap(Heap::excess_over_limit);
        if excess > 0 && self.view(|view| view.settings().unmaps_freely()) {
            self.slow(|slow| release::release_idle(slow, Scope::All, Amount::AtLeast(excess)));
        }
        self.drain(&[Kind::Custom, Kind::Arena])
    }

    /// Waits for the streams that have freed something, and gives the device all idle memory above
    /// the [floor](Self::set_floor). Returns how many bytes went back. During a capture it waits
    /// for nothing. From then on, [slack](crate::Config::slack) goes by the peak since the trim.
    /// Idle host pages go too, and are not in the count.
    ///
    #[doc = example!()]
    /// allocator.free(allocator.allocate(64 * MIB, stream)?)?;
    /// assert_eq!(allocator.trim()?, 64 * MIB);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline(never)]
    pub fn trim(&self) -> Result<u64> {
        let before = self.heap(|heap| heap.usable().map(|()| heap.stats().reserved()))?;
        self.slow(|slow| backing::return_blocks(slow, StreamIx::NIL))?;
        // As with PyTorch's, a trim that has nothing to give back does not wait for the device.
        if self.view(|view| !view.timeline().awaits_all_streams())
            || self.report(|heap| Trimmable::in_all(heap.view())).found
        {
            self.wait_for_all()?;
        }
        self.drain(ALL_SEGMENTS)?;
        self.release(Scope::All, Amount::AtMost(self.view(|view| view.above_floor())))?;
        self.slow(|slow| {
            for pool in slow.view(|view| view.pools().indices()) {
                if slow.view(|view| view[pool].phase() == Phase::Active) {
                    pause::trim_host_buffer(slow, pool)?;
                }
            }
            let _ = segments::free_stray_segment(slow, StreamIx::NIL, Wait::Anything);
            release::release_leftovers(slow).and(backing::spill::release_unused(slow))
        })?;
        Ok(self.access().decide(|heap, policy| {
            let peak = heap.stats().peak_in_use().min(heap.settings().floor());
            heap.stats_mut().set_peak_in_use(peak);
            policy.notice(Notice::Trimmed);
            heap.timeline_mut().forget_hit_lists();
            heap.set_hits_skip_shared(false);
            heap.set_giants_are_apart(false);
            before.saturating_sub(heap.stats().reserved())
        }))
    }

    /// Waits for the whole device, and makes all free memory available to every stream.
    #[inline(never)]
    pub fn synchronize(&self) -> Result<()> {
        self.heap(|heap| heap.usable())?;
        self.synchronize_device(StreamIx::NIL)?;
        self.slow(|slow| upkeep::catch_up(slow, StreamIx::NIL, Handover::Full))?;
        self.drain(ALL_SEGMENTS)?;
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
    #[inline(never)]
    pub fn prewarm(&self, bytes: u64) -> Result<()> {
        // Over a lowered limit, the memory that served it may be just what goes back afterwards.
        loop {
            let before = self.heap(Heap::excess_over_limit);
            self.obtain(Target::Prewarm(bytes), Wait::Anything)?;
            if self.heap(Heap::excess_over_limit) >= before {
                break;
            }
        }
        self.slow(|slow| backing::return_blocks(slow, StreamIx::NIL))
    }

    /// Applies `key:value,…` on top of the settings that the allocator was opened with, so an empty
    /// text undoes an earlier call. Live blocks stay as they are.
    ///
    /// These keys can change: `slack`, `spill`, `adaptive_pages`, `roundup_power2_divisions`,
    /// `garbage_collection_threshold`, `large_segment_size_mb`, `max_split_size_mb` and
    /// `max_non_split_rounding_mb`. A new value for any other is an error, and nothing changes. The
    /// limit has [`set_limit`](Self::set_limit).
    ///
    #[doc = example!()]
    /// allocator.reconfigure("slack:5%")?;
    /// assert_eq!(allocator.config().slack, 0.05);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline(never)]
    pub fn reconfigure(&self, settings: &str) -> Result<()> {
        self.locked(|heap| heap.reconfigure(settings))?;
        if self.unmerged(|heap| heap.stats().host_reserved() > heap.settings().config().spill) {
            self.release_idle_host_pages();
        }
        Ok(())
    }

    /// Sets how much [`trim`](Self::trim) leaves reserved.
    #[inline(never)]
    pub fn set_floor(&self, bytes: u64) {
        self.heap(|heap| heap.set_floor(bytes));
    }

    /// Changes the limit, and releases idle memory above it. Live blocks above it stay, but no
    /// request takes them further past it, and the rest goes back as it becomes idle.
    #[inline(never)]
    pub fn set_limit(&self, limit: Limit) -> Result<()> {
        self.locked(|heap| heap.set_limit(limit))?;
        self.return_excess()
    }

    /// Gives back what is idle above a limit that was lowered.
    pub(super) fn return_excess(&self) -> Result<()> {
        if self.heap(Heap::excess_over_limit) > 0 {
            self.slow(upkeep::poll)?;
            self.release(Scope::All, Amount::AtLeast(self.heap(Heap::excess_over_limit)))?;
        }
        Ok(())
    }

    /// Gives back finished, idle memory, of any backing. Returns how much of it was in segments.
    pub(super) fn release(&self, scope: Scope, amount: Amount) -> Result<u64> {
        let left = self.slow(|slow| {
            let left = amount.less(release::release_idle(slow, scope, amount));
            if matches!(left, Amount::AtMost(1..))
                && slow.view(|view| view.stats().in_driver_pool() > 0)
            {
                ordered::settle_service_stream(slow)?;
            }
            ordered::trim(slow, left.bytes()).map(|trimmed| left.less(trimmed))
        })?;
        self.return_segments(scope, left)
    }
}
