//! Putting a pool's live blocks back as a checkpoint lists them.

use super::shelves::ShelfIx;
use super::zones::GROWABLE;
use super::{BlockIx, Heap, Kind, PoolIx, RegionIx, State};
use crate::inspect::BlockInfo;
use crate::platform::Storage;
use crate::{Error, Feature, Result};

impl<S: Storage> Heap<S> {
    /// Checks everything before it changes anything. `wanted` is in address order.
    pub(crate) fn restore(&mut self, pool: PoolIx, wanted: &[BlockInfo]) -> Result<()> {
        self.need_active(pool)?;
        if !self.pools[pool].graph {
            return Err(Error::Unsupported(Feature::Graphs));
        }
        if self.is_leased(pool) {
            return Err(Error::PoolBusy);
        }
        let mut end = 0;
        for info in wanted {
            let region = self.restorable(pool, info).filter(|_| info.address.0 >= end);
            self.home_for(region.ok_or(Error::BadCheckpoint(info.address))?, info)?;
            end = info.address.0 + info.size;
        }
        self.need_blocks(2 * wanted.len() as u64)?;

        let listed = |heap: &Self, block: BlockIx| {
            let slot = &heap.blocks[block];
            let at = wanted.binary_search_by_key(&slot.address, |info| info.address.0);
            at.is_ok_and(|at| (wanted[at].size, wanted[at].requested) == (slot.size, slot.mark))
        };
        let goes = |heap: &Self, block: BlockIx| {
            heap.blocks[block].state == State::Live
                && heap.zones[heap.zone_of(block)].pool == pool
                && !heap.is_growable(block)
                && !listed(heap, block)
        };
        let sealed =
            self.blocks.iter().find(|&(block, slot)| goes(self, block) && slot.is_sealed());
        if let Some((_, slot)) = sealed {
            return Err(Error::Sealed(crate::Address(slot.address)));
        }
        for block in self.blocks.indices() {
            if goes(self, block) {
                let _ = self.free(block);
            }
        }
        // Reviving carves up free blocks, so those just freed must be on their shelves.
        self.merge_recent();
        self.end_pending_in(pool);
        wanted.iter().try_for_each(|info| self.revive(info))
    }

    pub(crate) fn is_leased(&self, pool: PoolIx) -> bool {
        let mut leases = self.holds.iter().filter(|(_, hold)| hold.lease != 0);
        leases.any(|(_, hold)| self.zones[self.zone_of(hold.block)].pool == pool)
    }

    fn restorable(&self, pool: PoolIx, info: &BlockInfo) -> Option<RegionIx> {
        let (start, end) = (info.address.0, info.address.0.checked_add(info.size)?);
        let region = self.region_around(start)?;
        let (slot, run) = (&self.regions[region], self.next_backed_run(region, start)?);
        let zone = &self.zones[slot.zone];
        let fits = zone.pool == pool
            && zone.class != GROWABLE
            && (start | end).is_multiple_of(self.policy.quantum)
            && info.requested.max(1) <= info.size
            && run.start == start
            && end <= run.end
            && (self.pools[pool].kind != Kind::Dedicated || info.size == slot.page_size);
        fits.then_some(region)
    }

    fn home_for(&mut self, region: RegionIx, info: &BlockInfo) -> Result<ShelfIx> {
        let zone = self.zones[self.regions[region].zone];
        let stream = info.stream.and_then(|id| self.stream(id).ok()).unwrap_or_default();
        self.open_shelf(zone.pool, (zone.class, zone.page_size), stream)
    }

    /// Ends the uses of the pool's freed blocks on other streams, which the caller vouches for.
    pub(crate) fn end_pending_in(&mut self, pool: PoolIx) {
        for stream in self.streams.indices() {
            self.sift_holds(stream, |heap, hold| {
                let ours = heap.zones[heap.zone_of(heap.holds[hold].block)].pool == pool;
                if ours {
                    heap.end_hold(hold);
                }
                ours
            });
        }
        for block in self.blocks.indices() {
            if self.zones[self.zone_of(block)].pool == pool {
                self.settle_if_unheld(block);
            }
        }
    }

    fn revive(&mut self, info: &BlockInfo) -> Result<()> {
        let missing = Error::BadCheckpoint(info.address);
        let (start, end) = (info.address.0, info.address.0 + info.size);
        let region = self.region_around(start).ok_or(missing.clone())?;
        let first = self.regions[region].first;
        let block = self.rightwards(first).find(|&block| self.blocks[block].contains(start));
        let block = block.ok_or(missing)?;
        if self.blocks[block].state == State::Live {
            self.blocks[block].tag = info.tag.0;
            return Ok(());
        }
        let home = self.home_for(region, info)?;
        let block = self.carve(block, start, end.min(self.blocks[block].end()), State::Claimed);
        while self.blocks[block].end() < end {
            let next = self.blocks[block].after;
            let slot = self.blocks[next];
            let part = self.carve(next, slot.address, end.min(slot.end()), State::Claimed);
            self.absorb(block, part);
        }
        self.deliver(block, home, info.requested, info.tag);
        Ok(())
    }
}
