//! Giving whole segments back, to the driver or the embedder.

use super::Allocator;
use crate::books::{Kind, Scope};
use crate::hal::Device;
use crate::platform::Platform;
use crate::{Address, Error, Feature, Result};

impl<P: Platform> Allocator<P> {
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
    #[inline(never)]
    fn return_segment(&self, kind: Kind, scope: Scope, most: u64) -> Result<Option<u64>> {
        let idle = self.heap(|heap| {
            let allowed = kind != Kind::Plain || !heap.is_capturing();
            let idle = allowed.then(|| heap.claim_idle_segment(kind, scope, most)).flatten();
            // Nothing waits for the embedder's free, which may itself be making a request.
            heap.segments_leaving += u32::from(idle.is_some() && kind == Kind::Plain);
            idle
        });
        let Some(idle) = idle else { return Ok(None) };
        let at = Address(idle.base);
        let freed = match kind {
            Kind::Plain => self.free_plain(at, idle.bytes),
            Kind::Custom => {
                self.platform.releasing_segment(at, idle.bytes);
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
        self.platform.releasing_segment(at, bytes);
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
}
