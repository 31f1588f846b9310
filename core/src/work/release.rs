//! Giving memory and addresses back to the device.

use super::Work;
use super::guard::QUARANTINED_REGIONS;
use crate::books::{Kind, Phase, RegionIx, Scope, StreamIx};
use crate::platform::Platform;
use crate::{Address, Result};

impl<P: Platform> Work<'_, P> {
    /// Unmaps the old addresses that no work can be using. What fails stays for the next sweep.
    pub(crate) fn sweep(&mut self) -> Result<()> {
        self.sweep_keeping_spares(false)
    }

    #[inline(never)]
    pub(crate) fn sweep_keeping_spares(&mut self, keep: bool) -> Result<()> {
        let mut outcome = Ok(());
        if !self.heap(|heap| heap.may_unmap()) {
            return outcome;
        }
        let mut next = self.heap(|heap| heap.take_finished_stale());
        while let Some(block) = next.some() {
            let (slot, region, may_return) = self.heap(|heap| {
                let slot = heap.blocks[block];
                (slot, heap.regions[slot.region], heap.pages_may_return(block))
            });
            next = slot.next;
            let (run, page_size) = (slot.address..slot.end(), region.page_size);
            let kept = keep && may_return && self.keep_as_spares(run.clone(), page_size);
            let unmapped = if kept { Ok(()) } else { self.unmap_run(run, page_size) };
            let (empty, guarded) = self.heap(|heap| {
                match unmapped {
                    Ok(()) => heap.make_hole(block),
                    Err(_) => heap.push_stale(block),
                }
                (heap.is_empty(slot.region), heap.kind_of(region.zone) == Kind::Guarded)
            });
            outcome = outcome.and(unmapped).and(match (empty, guarded) {
                (false, _) => Ok(()),
                (true, false) => self.unreserve_if_empty(slot.region),
                (true, true) => self.end_oldest_quarantine(),
            });
        }
        outcome
    }

    pub(crate) fn unreserve_if_empty(&mut self, region: RegionIx) -> Result<()> {
        let empty = self.heap(|heap| heap.is_empty(region).then(|| heap.regions[region]));
        if let Some(slot) = empty {
            self.drop_spares(slot.base..slot.base + slot.bytes)?;
            if slot.unreserved == 0 {
                self.heed(self.vm()?.unreserve(Address(slot.base), slot.bytes))?;
            }
            self.heap(|heap| heap.remove_region(region));
        }
        Ok(())
    }

    fn end_oldest_quarantine(&mut self) -> Result<()> {
        let oldest = self.heap(|heap| {
            let empty = || heap.regions.iter().filter(|&(region, _)| heap.is_empty(region));
            let over = empty().count() > QUARANTINED_REGIONS;
            empty()
                .min_by_key(|(_, slot)| slot.last_used)
                .filter(|_| over)
                .map(|(region, _)| region)
        });
        oldest.map_or(Ok(()), |region| self.unreserve_if_empty(region))
    }

    /// Releases about `bytes` of idle pages, and returns how many bytes it found.
    pub(crate) fn release_pages(&mut self, scope: Scope, bytes: u64, at_most: bool) -> u64 {
        let found = self.heap(|heap| heap.abandon_idle_pages(scope, bytes, at_most));
        if found > 0 {
            let _ = self.sweep();
        }
        found
    }

    /// Tries again whatever an earlier failure left behind, and frees empty regions.
    pub(crate) fn release_leftovers(&mut self) -> Result<()> {
        let mut outcome =
            self.sweep().and(self.drop_spares(0..u64::MAX)).and(self.clear_import_litter());
        for mapping in self.shop.mappings.table.indices() {
            if !self.shop.mappings.has_unmapped_pages() {
                break;
            }
            let slot = &self.shop.mappings.table[mapping];
            if slot.bytes > 0 && !slot.mapped {
                outcome = outcome.and(self.let_go(mapping));
            }
        }
        let mut from = 0;
        while let Some(region) = self.heap(|heap| heap.next_empty_region(from)) {
            outcome = outcome.and(self.unreserve_if_empty(region));
            from = region.0;
        }
        outcome
    }

    /// Gives the driver the freed blocks that it takes back one by one.
    #[inline(never)]
    pub(crate) fn return_blocks(&mut self, caller: StreamIx) -> Result<()> {
        let mut outcome = Ok(());
        let mut next = self.heap(|heap| heap.take_returning());
        while let Some(block) = next.some() {
            let kind;
            (next, kind) =
                self.heap(|heap| (heap.blocks[block].next, heap.kind_of(heap.zone_of(block))));
            let returned = match kind {
                Kind::Guarded => self.return_guarded(block),
                _ => self.return_ordered(block, caller),
            };
            if returned != Ok(true) {
                self.heap(|heap| heap.postpone_return(block));
            }
            outcome = outcome.and(returned.map(drop));
        }
        outcome
    }

    pub(crate) fn drain_released_pools(&mut self) {
        self.heap(|heap| heap.abandon_idle_pages(Scope::ReleasedPools, u64::MAX, false));
        let _ = self.release_leftovers();
        for pool in self.heap(|heap| heap.pools.indices()) {
            if self.heap(|heap| heap.pools[pool].phase == Phase::Released) {
                let _ = self.free_host_buffer(pool);
            }
        }
        self.heap(|heap| heap.close_drained_pools());
    }
}
