//! Deferred work, trimming and limits.

use super::Allocator;
use crate::books::{Handover, Kind, Phase, Scope, StreamIx};
use crate::config::Limit;
use crate::hal::Device;
use crate::platform::Platform;
use crate::work::Target;
use crate::{Address, Error, Feature, Result, Wait};

const NOBODY: Handover = Handover::Routine { requester: StreamIx::NIL };

impl<P: Platform> Allocator<P> {
    /// Does the work that misses would otherwise do: fences streams, makes what they have finished
    /// with available to all, unmaps old addresses and drains released pools. It does not wait for
    /// queued work, so a background thread can call it often.
    pub fn poll(&self) -> Result<()> {
        self.heap(|heap| heap.usable())?;
        self.work(|work| work.catch_up(StreamIx::NIL, NOBODY))?;
        self.drain(&[Kind::Custom, Kind::Arena])
    }

    /// Waits for the streams that have freed something, and gives the device all idle memory above
    /// the [floor](Self::set_floor). Returns how many bytes went back. During a capture it waits
    /// for nothing.
    pub fn trim(&self) -> Result<u64> {
        let before = self.heap(|heap| heap.usable().map(|()| heap.tally.reserved()))?;
        self.work(|work| work.return_blocks(StreamIx::NIL))?;
        self.wait_for_streams()?;
        self.synchronize_if_needed()?;
        self.work(|work| work.catch_up(StreamIx::NIL, Handover::Full))?;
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
        Ok(before.saturating_sub(self.heap(|heap| heap.tally.reserved())))
    }

    /// Waits for the whole device, and makes all free memory available to every stream.
    pub fn synchronize(&self) -> Result<()> {
        self.heap(|heap| heap.usable())?;
        self.synchronize_device()?;
        self.work(|work| work.catch_up(StreamIx::NIL, Handover::Full))?;
        self.drain(&[Kind::Plain, Kind::Custom, Kind::Arena])
    }

    /// Takes memory ahead of need, so that any stream can get `bytes` from the default pool as one
    /// block or many, with [`Wait::CachedOnly`].
    pub fn prewarm(&self, bytes: u64) -> Result<()> {
        self.obtain(Target::Prewarm(bytes), Wait::Anything)?;
        self.work(|work| work.return_blocks(StreamIx::NIL))
    }

    /// Sets how much [`trim`](Self::trim) leaves reserved.
    pub fn set_floor(&self, bytes: u64) {
        self.heap(|heap| heap.policy.floor = bytes);
    }

    /// Changes the limit, and releases idle memory above it. Live blocks above it stay, and nothing
    /// grows until the total is back under it.
    pub fn set_limit(&self, limit: Limit) -> Result<()> {
        let excess = self.work(|work| {
            work.heap(|heap| {
                let mut config = heap.policy.config.clone();
                config.limit = limit;
                config.validate()?;
                heap.policy.set_limit(limit);
                Ok::<_, Error>(heap.tally.reserved().saturating_sub(heap.policy.limit))
            })
        })?;
        if excess > 0 {
            self.work(|work| work.catch_up(StreamIx::NIL, NOBODY))?;
            self.release(Scope::All, excess, false)?;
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

    pub(super) fn return_segments(&self, scope: Scope, bytes: u64, at_most: bool) -> Result<u64> {
        let mut returned = 0;
        for kind in [Kind::Custom, Kind::Plain] {
            while returned < bytes {
                let most = if at_most { bytes - returned } else { u64::MAX };
                let Some(size) = self.return_segment(kind, scope, most)? else { break };
                returned += size;
            }
        }
        Ok(returned)
    }

    /// Holds no lock across the call: a driver's free may wait for the whole device, and the
    /// embedder's may do anything.
    fn return_segment(&self, kind: Kind, scope: Scope, most: u64) -> Result<Option<u64>> {
        let idle = self.heap(|heap| {
            let allowed = kind != Kind::Plain || !heap.is_capturing();
            let idle = allowed.then(|| heap.claim_idle_segment(kind, scope, most)).flatten();
            heap.segments_leaving += u32::from(idle.is_some() && kind == Kind::Plain);
            idle
        });
        let Some(idle) = idle else { return Ok(None) };
        let at = Address(idle.base);
        let freed = match kind {
            Kind::Plain => self.free_plain(at, idle.bytes),
            Kind::Custom => {
                self.platform.free_custom(idle.key, at, idle.bytes);
                Ok(true)
            }
            _ => Ok(true),
        };
        self.heap(|heap| {
            heap.segments_leaving -= u32::from(kind == Kind::Plain);
            match freed {
                Ok(true) => heap.remove_region(idle.region),
                _ => heap.unclaim(heap.regions[idle.region].first),
            }
        });
        Ok(freed?.then_some(idle.bytes))
    }

    /// Returns false if a capture forbids it.
    fn free_plain(&self, at: Address, bytes: u64) -> Result<bool> {
        let plain = self.device().plain_memory().ok_or(Error::Unsupported(Feature::PlainMemory))?;
        let allowed = self.work(|work| {
            let allowed = !work.any_capture()?;
            work.heap(|heap| heap.frees_under_way += u32::from(allowed));
            Ok::<_, Error>(allowed)
        })?;
        if !allowed {
            return Ok(false);
        }
        let freed = self.heed(plain.free(at, bytes));
        self.heap(|heap| heap.frees_under_way -= 1);
        freed.map(|()| true)
    }

    /// Gives back the idle segments of released pools.
    pub(super) fn drain(&self, kinds: &[Kind]) -> Result<()> {
        if self.heap(|heap| heap.draining) {
            for &kind in kinds {
                while self.return_segment(kind, Scope::ReleasedPools, u64::MAX)?.is_some() {}
            }
            self.work(|work| work.drain_released_pools());
        }
        Ok(())
    }

    /// Waits for the next stream that is behind. Returns false if there is none.
    pub(super) fn wait_for_next(&self, caller: StreamIx, cursor: &mut u32) -> Result<bool> {
        let Some(wait) = self.work(|work| work.begin_host_wait(caller, cursor))? else {
            return Ok(false);
        };
        let passed = self.heed(self.device().streams().wait_on_host(wait.fence.handle()));
        self.work(|work| work.end_host_wait(wait, passed.is_ok()));
        passed.map(|()| true)
    }

    pub(super) fn wait_for_streams(&self) -> Result<()> {
        let mut cursor = 0;
        while self.wait_for_next(StreamIx::NIL, &mut cursor)? {}
        Ok(())
    }

    /// Waits for the whole device if only that can free some memory, and nothing forbids it.
    pub(super) fn synchronize_if_needed(&self) -> Result<bool> {
        let needed = self.heap(|heap| {
            heap.needs_synchronize() && !heap.streams.iter().any(|(_, slot)| slot.never_waited_for)
        });
        match needed.then(|| self.synchronize_device()) {
            None | Some(Err(Error::Capturing)) => Ok(false),
            Some(outcome) => outcome.map(|()| true),
        }
    }

    pub(super) fn synchronize_device(&self) -> Result<()> {
        let number = self.work(|work| match work.any_capture()? {
            true => Err(Error::Capturing),
            false => Ok(work.heap(|heap| heap.begin_synchronize())),
        })?;
        let outcome = self.heed(self.device().streams().synchronize_device());
        self.work(|work| work.heap(|heap| heap.end_synchronize(number, outcome.is_ok())));
        outcome
    }
}
