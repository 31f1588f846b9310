//! Leases: holds that only their taker ends.

use super::holds::HoldIx;
use super::{BlockIx, Heap, PoolIx, State, StreamIx, ZoneIx};
use crate::ids::fresh_stamp;
use crate::platform::Storage;
use crate::share::{Exported, Layout, LeaseId};
use crate::{Address, Error, Feature, Result, Tag};

impl<S: Storage> Heap<S> {
    fn pool_around(&self, block: BlockIx) -> PoolIx {
        self.zones[self.zone_of(block)].pool
    }

    /// A pause refuses a pool with leases, and this refuses a pool that is paused, or about to be.
    pub(crate) fn add_lease(&mut self, block: BlockIx) -> Result<LeaseId> {
        self.usable()?;
        let pool = self.pool_around(block);
        if self.pools[pool].emptied || self.need_active(pool) == Err(Error::PoolPaused) {
            return Err(Error::PoolPaused);
        }
        let hold = self.add_hold(block, StreamIx::NIL)?;
        self.holds[hold].lease = fresh_stamp();
        Ok(LeaseId { slot: hold.0, stamp: self.holds[hold].lease })
    }

    fn lease(&self, id: LeaseId) -> Result<HoldIx> {
        match self.holds.get(id.slot) {
            Some(hold) if hold.lease == id.stamp => Ok(HoldIx(id.slot)),
            _ => Err(Error::UnknownLease),
        }
    }

    pub(crate) fn end_lease(&mut self, id: LeaseId) -> Result<()> {
        self.lease(id).map(|hold| self.end_hold(hold))
    }

    fn need_shareable(&self, pool: PoolIx) -> Result<()> {
        if self.pools[pool].shareable { Ok(()) } else { Err(Error::NotShareable) }
    }

    /// For a live block of a shareable pool.
    fn layout_of(&self, block: BlockIx) -> Layout {
        let slot = &self.blocks[block];
        let region = &self.regions[slot.region];
        Layout {
            pool: self.pool_id(self.pool_around(block)).to_bits(),
            region: Address(region.start),
            region_bytes: region.page_floor(region.base + region.bytes) - region.start,
            page_size: region.page_size,
            offset: slot.address - region.start,
            size: slot.mark,
        }
    }

    pub(crate) fn export(&mut self, block: BlockIx) -> Result<Exported> {
        self.need_shareable(self.pool_around(block))?;
        let (layout, tag) = (self.layout_of(block), Tag(self.blocks[block].tag));
        Ok(Exported { lease: self.add_lease(block)?, layout, tag })
    }

    pub(crate) fn export_pool(
        &mut self,
        pool: PoolIx,
        exports: &mut impl Extend<Exported>,
    ) -> Result<()> {
        self.need_shareable(pool)?;
        self.need_active(pool)?;
        let wanted = |heap: &Self, block| {
            heap.blocks[block].state == State::Live
                && heap.pool_around(block) == pool
                && !heap.is_growable(block)
        };
        // With the slots checked for, only the first lease can fail.
        let blocks = self.blocks.indices().filter(|&block| wanted(self, block));
        let slots = blocks.map(|block| if self.holds_of(block).next().is_some() { 1 } else { 2 });
        self.holds.need(slots.fold(0, u32::saturating_add))?;
        for block in self.blocks.indices() {
            if wanted(self, block) {
                exports.extend([self.export(block)?]);
            }
        }
        Ok(())
    }

    /// The zone, address and size of the page under a byte of a live block.
    pub(crate) fn live_page_at(&self, address: Address) -> Result<(ZoneIx, u64, u64)> {
        self.usable()?;
        let block = self.block_around(address.0).filter(|&it| self.blocks[it].state == State::Live);
        let block = block.ok_or(Error::UnknownAddress(address))?;
        let (region, pool) = (&self.regions[self.blocks[block].region], self.pool_around(block));
        if region.page_size == 0 {
            return Err(Error::Unsupported(Feature::VirtualMemory));
        }
        if self.pools[pool].emptied || self.need_active(pool) == Err(Error::PoolPaused) {
            return Err(Error::PoolPaused);
        }
        Ok((region.zone, region.page_floor(address.0), region.page_size))
    }

    /// The address and size of a page of its region that a leased block touches.
    pub(crate) fn leased_page(&self, id: LeaseId, page: u64) -> Result<(u64, u64)> {
        self.usable()?;
        let block = self.holds[self.lease(id)?].block;
        self.need_shareable(self.pool_around(block))?;
        let slot = &self.blocks[block];
        let region = &self.regions[slot.region];
        let address = page.saturating_mul(region.page_size).saturating_add(region.start);
        let touched = region.page_floor(slot.address)..slot.end();
        touched.contains(&address).then_some((address, region.page_size)).ok_or(Error::BadLayout)
    }
}
