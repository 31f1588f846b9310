//! Regions: reserved ranges of addresses, and plain segments.

use super::Pools;
use crate::heap::index::{BlockIx, HoldIx, PoolIx, RegionIx, ZoneIx};
use crate::ids::fresh_stamp;
use crate::platform::Storage;
use crate::slot_set::SlotSet;
use crate::table::{entry, getters};
use crate::{Address, Error, GrowableId, GrowableOptions, Result, StreamId, Tag};
use bytemuck::{Pod, Zeroable};
use core::ops::Range;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct RegionSlot {
    /// What the driver handed out. The blocks tile an aligned part of it, from `start`.
    base: u64,
    bytes: u64,
    start: u64,
    /// 0 for a plain segment.
    page_size: u64,
    /// Its place in the order in which regions were taken.
    serial: u64,
    /// The count of misses when it was last seen in use.
    last_used: u64,
    /// The length and label of what it was reserved for: a [`Buffer`] or an [`Occupant`].
    len: u64,
    tag: u64,
    max_len_or_address: u64,
    stream: u64,
    /// `NIL` while the slot is vacant.
    zone: ZoneIx,
    first: BlockIx,
    /// Not zero while it is a growable buffer.
    stamp: u32,
    next_vacant: RegionIx,
    users: HoldIx,
    /// Not zero if a pause gave its addresses up, and lost the race to take them again.
    lost: u32,
}

entry!(RegionSlot, RegionIx, Regions, next_vacant);

/// A region that is a growable buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    /// What was promised. More may be mapped.
    pub(crate) len: u64,
    pub(crate) max_len: u64,
    pub(crate) stream: StreamId,
    pub(crate) tag: Tag,
}

/// The one block that a region was reserved for, which is remembered after its free.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Occupant {
    pub(crate) address: u64,
    pub(crate) size: u64,
    pub(crate) tag: Tag,
}

impl RegionSlot {
    getters!(base: u64, bytes: u64, start: u64, page_size: u64, serial: u64, last_used: u64);
    getters!(zone: ZoneIx, first: BlockIx);

    /// The streams that use a growable buffer, as the first of their holds.
    pub(crate) fn users(&self) -> HoldIx {
        self.users
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.base..self.base + self.bytes
    }

    pub(crate) fn is_segment(&self) -> bool {
        self.page_size == 0
    }

    pub(crate) fn is_buffer(&self) -> bool {
        self.stamp != 0
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.lost != 0
    }

    pub(crate) fn buffer(&self) -> Buffer {
        debug_assert!(self.is_buffer());
        let (stream, tag) = (StreamId::from_bits(self.stream), Tag(self.tag));
        Buffer { len: self.len, max_len: self.max_len_or_address, stream, tag }
    }

    pub(crate) fn occupant(&self) -> Occupant {
        debug_assert!(!self.is_buffer());
        Occupant { address: self.max_len_or_address, size: self.len, tag: Tag(self.tag) }
    }

    #[inline(always)]
    pub(crate) fn page_floor(&self, address: u64) -> u64 {
        let offset = address - self.start;
        // Only a dedicated page has another size, and a division is slow.
        let is_power_of_two = self.page_size & self.page_size.wrapping_sub(1) == 0;
        address
            - if is_power_of_two {
                offset & self.page_size.wrapping_sub(1)
            } else {
                offset % self.page_size
            }
    }

    /// How many pages there are in a whole number of them.
    #[inline(always)]
    pub(crate) fn pages_in(&self, bytes: u64) -> u64 {
        if self.page_size.is_power_of_two() {
            bytes >> self.page_size.ilog2()
        } else {
            bytes / self.page_size
        }
    }

    #[inline(always)]
    pub(crate) fn page_ceiling(&self, address: u64) -> u64 {
        self.page_floor(address + (self.page_size - 1))
    }

    /// The pages that lie wholly inside `range`.
    #[inline(always)]
    pub(crate) fn whole_pages(&self, range: Range<u64>) -> Range<u64> {
        let start = self.page_ceiling(range.start);
        start..self.page_floor(range.end).max(start)
    }
}

impl<S: Storage> Pools<S> {
    /// Every slot that has been used, vacant ones too.
    pub(crate) fn region_slots(&self) -> impl Iterator<Item = RegionIx> + use<S> {
        self.regions.indices()
    }

    pub(crate) fn regions(&self) -> impl Iterator<Item = (RegionIx, &RegionSlot)> {
        self.regions.iter().filter(|(_, slot)| slot.zone != ZoneIx::NIL)
    }

    pub(crate) fn regions_high_water(&self) -> u32 {
        self.regions.high_water()
    }

    pub(crate) fn region_around(&self, address: u64) -> Option<RegionIx> {
        self.regions().find(|(_, slot)| slot.range().contains(&address)).map(|(region, _)| region)
    }

    /// Whether a look at no more than `most` regions shows that no block covers `address`.
    pub(crate) fn rules_out(&self, address: u64, most: u32) -> bool {
        // The blocks of the driver's pool are in no region.
        self.totals().in_ordered_blocks == 0
            && self.regions_high_water() <= most
            && self.region_around(address).is_none()
    }

    pub(crate) fn need_region(&self) -> Result<()> {
        self.regions.require(1)
    }

    /// Adds a region, whose first block the caller [names](Self::set_first) next.
    pub(in crate::heap) fn add_region(
        &mut self,
        zone: ZoneIx,
        taken: Range<u64>,
        start: u64,
        page_size: u64,
    ) -> Result<RegionIx> {
        self.need_none_lost_in(&taken)?;
        let region = self.regions.insert(RegionSlot {
            base: taken.start,
            bytes: taken.end - taken.start,
            start,
            page_size,
            serial: self.regions_ever + 1,
            zone,
            ..Zeroable::zeroed()
        })?;
        self.regions_ever += 1;
        self.private_addresses += self.private_addresses_in(region);
        self.zones[zone].regions += 1;
        self.segments += u32::from(page_size == 0);
        self.update_sets(self[zone].pool);
        Ok(region)
    }

    /// The driver may hand out addresses that it has taken from a paused pool.
    pub(crate) fn need_none_lost_in(&self, taken: &Range<u64>) -> Result<()> {
        if self.lost_regions == 0 {
            return Ok(());
        }
        let overlaps = |slot: &RegionSlot| slot.base < taken.end && taken.start < slot.range().end;
        match self.regions().find(|(_, slot)| slot.is_lost() && overlaps(slot)) {
            Some((_, lost)) => Err(Error::AddressesTaken(Address(lost.start))),
            None => Ok(()),
        }
    }

    fn private_addresses_in(&self, region: RegionIx) -> u64 {
        let slot = &self[region];
        if self[slot.zone].pool == PoolIx::DEFAULT { 0 } else { slot.bytes }
    }

    pub(in crate::heap) fn set_first(&mut self, region: RegionIx, first: BlockIx) {
        self.regions[region].first = first;
    }

    pub(in crate::heap) fn remove_region(&mut self, region: RegionIx) {
        debug_assert!(!self[region].is_buffer());
        let zone = self[region].zone;
        self.set_lost(region, false);
        self.private_addresses -= self.private_addresses_in(region);
        self.zones[zone].regions -= 1;
        self.segments -= u32::from(self[region].is_segment());
        self.set_empty(region, false);
        self.update_sets(self[zone].pool);
        self.regions.remove(region);
    }

    /// The regions that are one hole, and no growable buffer.
    pub(crate) fn empty_regions(&self) -> &SlotSet<S, RegionIx> {
        &self.empty_regions
    }

    pub(in crate::heap) fn set_empty(&mut self, region: RegionIx, is_empty: bool) {
        self.empty_regions.set(region, is_empty);
    }

    pub(crate) fn set_lost(&mut self, region: RegionIx, lost: bool) {
        let was_lost = core::mem::replace(&mut self.regions[region].lost, lost.into());
        self.lost_regions = self.lost_regions - was_lost + u32::from(lost);
    }

    pub(crate) fn set_last_used(&mut self, region: RegionIx, misses: u64) {
        self.regions[region].last_used = misses;
    }

    pub(crate) fn set_occupant(&mut self, region: RegionIx, occupant: Occupant) {
        let slot = &mut self.regions[region];
        debug_assert!(!slot.is_buffer());
        slot.max_len_or_address = occupant.address;
        slot.len = occupant.size;
        slot.tag = occupant.tag.0;
    }

    pub(crate) fn make_buffer(
        &mut self,
        region: RegionIx,
        options: &GrowableOptions,
    ) -> GrowableId {
        self.empty_regions.set(region, false);
        let slot = &mut self.regions[region];
        slot.stamp = fresh_stamp();
        slot.max_len_or_address = options.max_bytes;
        slot.stream = options.stream.to_bits();
        slot.tag = options.tag.0;
        GrowableId { slot: region.0, stamp: slot.stamp }
    }

    pub(crate) fn find_buffer(&self, id: GrowableId) -> Result<RegionIx> {
        match self.regions.get(id.slot) {
            Some(slot) if slot.stamp == id.stamp => Ok(RegionIx(id.slot)),
            _ => Err(Error::UnknownGrowable),
        }
    }

    pub(in crate::heap) fn set_buffer_len(&mut self, region: RegionIx, len: u64) {
        debug_assert!(len <= self[region].buffer().max_len);
        self.regions[region].len = len;
    }

    pub(in crate::heap) fn set_users(&mut self, region: RegionIx, first: HoldIx) {
        self.regions[region].users = first;
    }

    /// Ends a buffer's id, and returns its users.
    pub(in crate::heap) fn end_buffer(&mut self, region: RegionIx) -> HoldIx {
        self.regions[region].stamp = 0;
        core::mem::take(&mut self.regions[region].users)
    }
}
