//! Regions: reserved ranges of addresses, and plain segments.

use super::holds::HoldIx;
use super::shelves::ShelfIx;
use super::table::{entry, index};
use super::{BlockIx, Heap, State, ZoneIx};
use crate::inspect::EventKind;
use crate::platform::Storage;
use crate::{Result, Tag};
use bytemuck::{Pod, Zeroable};
use core::ops::Range;

index!(RegionIx);

/// Old addresses may reach this multiple of the peak in use.
const STALE_BOUND: u64 = 8;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RegionSlot {
    /// What the driver handed out. The blocks tile an aligned part of it.
    pub(crate) base: u64,
    pub(crate) bytes: u64,
    /// Where the first block starts.
    pub(crate) start: u64,
    /// 0 for a plain segment.
    pub(crate) page_size: u64,
    pub(crate) serial: u64,
    /// The count of misses when it was last seen in use.
    pub(crate) last_used: u64,
    /// For a growable buffer, its length. For a guarded block, its address.
    pub(crate) extent: u64,
    /// For a growable buffer, the most that it may be. For a guarded block, its size.
    pub(crate) max_extent: u64,
    pub(crate) tag: u64,
    /// For a growable buffer, the bits of its stream's id.
    pub(crate) stream: u64,
    /// `NIL` while the slot is vacant.
    pub(crate) zone: ZoneIx,
    pub(crate) first: BlockIx,
    /// Not zero while it is a growable buffer.
    pub(crate) stamp: u32,
    next_vacant: RegionIx,
    /// For a growable buffer, the other streams that use it, as holds on no block.
    pub(crate) users: HoldIx,
    /// The driver has its addresses no longer: a pause gave them up, and lost the race for them.
    pub(crate) unreserved: u32,
}

entry!(RegionSlot, RegionIx, Regions, next_vacant);

impl RegionSlot {
    pub(crate) fn page_floor(&self, address: u64) -> u64 {
        address - (address - self.start) % self.page_size
    }

    pub(crate) fn page_ceiling(&self, address: u64) -> u64 {
        self.start + (address - self.start).next_multiple_of(self.page_size)
    }
}

impl<S: Storage> Heap<S> {
    /// Adds a region with one claimed block, which covers `usable`.
    fn add_region(
        &mut self,
        zone: ZoneIx,
        taken: Range<u64>,
        usable: Range<u64>,
        page_size: u64,
    ) -> Result<RegionIx> {
        self.need_blocks(1)?;
        let mut regions = self.regions.iter().take_while(|_| self.unreserved_regions > 0);
        let overlaps = |it: &RegionSlot| it.base < taken.end && taken.start < it.base + it.bytes;
        if let Some((_, lost)) = regions.find(|(_, slot)| slot.unreserved != 0 && overlaps(slot)) {
            return Err(crate::Error::AddressesTaken(crate::Address(lost.start)));
        }
        drop(regions);
        let region = self.regions.insert(RegionSlot {
            base: taken.start,
            bytes: taken.end - taken.start,
            start: usable.start,
            page_size,
            serial: self.tally.regions_ever + 1,
            last_used: self.tally.misses_ever,
            zone,
            ..Zeroable::zeroed()
        })?;
        self.tally.regions_ever += 1;
        self.private_addresses += self.private_addresses_in(region);
        let first = self.lone_block(usable.start, usable.end - usable.start, region);
        self.blocks[first].shelf = self.zones[zone].common;
        self.regions[region].first = first;
        self.zones[zone].regions += 1;
        Ok(region)
    }

    pub(crate) fn set_unreserved(&mut self, region: RegionIx, unreserved: bool) {
        let was = core::mem::replace(&mut self.regions[region].unreserved, unreserved.into());
        self.unreserved_regions = self.unreserved_regions - was + u32::from(unreserved);
    }

    fn private_addresses_in(&self, region: RegionIx) -> u64 {
        let slot = &self.regions[region];
        if self.zones[slot.zone].pool == super::PoolIx::DEFAULT { 0 } else { slot.bytes }
    }

    /// Adds reserved addresses, as one hole.
    pub(crate) fn add_reservation(
        &mut self,
        zone: ZoneIx,
        taken: Range<u64>,
        usable: Range<u64>,
        page_size: u64,
    ) -> Result<RegionIx> {
        let region = self.add_region(zone, taken, usable, page_size)?;
        self.make_hole(self.regions[region].first);
        Ok(region)
    }

    /// Adds a plain segment to a shelf, and returns its one free block.
    pub(crate) fn add_segment(&mut self, shelf: ShelfIx, taken: Range<u64>) -> Result<BlockIx> {
        let (zone, quantum) = (self.shelves[shelf].zone, self.policy.quantum);
        let usable = taken.start.next_multiple_of(quantum)..taken.end / quantum * quantum;
        if usable.is_empty() {
            return Err(crate::Error::BadAlignment(quantum));
        }
        let region = self.add_region(zone, taken, usable, 0)?;
        let RegionSlot { base, bytes, first, .. } = self.regions[region];
        self.add_backed(self.zones[zone].pool, self.blocks[first].size);
        self.tally.add_segment(self.is_small(zone), bytes, self.policy.config.max_split_size);
        self.log(EventKind::SegmentAllocate, base, bytes, self.shelves[shelf].owner, Tag::NONE);
        self.stock(first, shelf, 0);
        Ok(first)
    }

    /// Removes a region whose only block is a hole, or is claimed.
    pub(crate) fn remove_region(&mut self, region: RegionIx) {
        let RegionSlot { zone, first, base, bytes, page_size, .. } = self.regions[region];
        if page_size == 0 {
            self.pools[self.zones[zone].pool].backed -= self.blocks[first].size;
            let oversize = self.policy.config.max_split_size;
            self.tally.remove_segment(self.is_small(zone), bytes, oversize);
            self.log(EventKind::SegmentFree, base, bytes, Default::default(), Tag::NONE);
        } else {
            self.unshelve(first);
        }
        self.set_unreserved(region, false);
        self.private_addresses -= self.private_addresses_in(region);
        self.discard_block(first);
        self.zones[zone].regions -= 1;
        self.regions.remove(region);
    }

    /// Whether a region is one hole, and no growable buffer.
    pub(crate) fn is_empty(&self, region: RegionIx) -> bool {
        let first = &self.blocks[self.regions[region].first];
        first.state == State::Hole && first.after == BlockIx::NIL && self.regions[region].stamp == 0
    }

    pub(crate) fn next_empty_region(&self, after: u32) -> Option<RegionIx> {
        (after + 1..self.regions.high_water()).map(RegionIx).find(|&region| self.is_empty(region))
    }

    pub(crate) fn is_small(&self, zone: ZoneIx) -> bool {
        self.zones[zone].class == super::policy::SMALL as u32
    }

    /// Turns a block that is on no list, and has nothing mapped, into a hole.
    pub(crate) fn make_hole(&mut self, block: BlockIx) {
        let slot = &mut self.blocks[block];
        let holes = self.zones[self.regions[slot.region].zone].holes;
        (slot.state, slot.shelf, slot.mark) = (State::Hole, holes, 0);
        self.merge_and_shelve(block);
    }

    /// The pages behind a claimed block leave it. It keeps its owner and epoch, since queued work
    /// may still use these addresses.
    pub(crate) fn abandon(&mut self, block: BlockIx) {
        let slot = self.blocks[block];
        let (zone, owner) = (self.zone_of(block), self.shelves[slot.shelf].owner);
        self.pools[self.zones[zone].pool].backed -= slot.size;
        self.earmarked -= 2 * (slot.size / self.regions[slot.region].page_size) as u32;
        self.log(EventKind::Unmap, slot.address, slot.size, owner, Tag::NONE);
        self.push_stale(block);
    }

    pub(crate) fn push_stale(&mut self, block: BlockIx) {
        self.stale_bytes += self.blocks[block].size;
        self.blocks[block].state = State::Stale;
        self.blocks[block].next = core::mem::replace(&mut self.stale, block);
    }

    /// Old addresses pile up behind a stream that stands still, or where unmapping is put off.
    pub(crate) fn has_much_stale(&self) -> bool {
        self.stale_bytes / STALE_BOUND > self.tally.live.highest_use()
    }

    /// Takes the old addresses that no work can be using off their list, and returns the first.
    pub(crate) fn take_finished_stale(&mut self) -> BlockIx {
        let mut finished = BlockIx::NIL;
        let mut next = core::mem::take(&mut self.stale);
        self.stale_bytes = 0;
        while let Some(block) = next.some() {
            next = self.blocks[block].next;
            if self.is_finished(block) {
                let common = self.shelves[self.blocks[block].shelf].common;
                let slot = &mut self.blocks[block];
                (slot.shelf, slot.mark) = (common, 0);
                slot.next = core::mem::replace(&mut finished, block);
            } else {
                self.push_stale(block);
            }
        }
        finished
    }

    /// The first run of a region that has memory behind it, from the address `from` on.
    pub(crate) fn next_backed_run(&self, region: RegionIx, from: u64) -> Option<Range<u64>> {
        let mut blocks = self
            .rightwards(self.regions[region].first)
            .map(|block| &self.blocks[block])
            .skip_while(|block| block.end() <= from || !block.state.is_backed())
            .take_while(|block| block.state.is_backed());
        let first = blocks.next()?;
        Some(first.address.max(from)..blocks.last().unwrap_or(first).end())
    }
}
