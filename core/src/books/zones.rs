//! Zones: the regions of one pool that share a page size and a purpose, and their shelves.

use super::shelves::ShelfIx;
use super::table::{entry, index};
use super::{Heap, Kind, PoolIx, ShelfSlot, State, StreamIx};
use crate::Result;
use crate::platform::Storage;
use bytemuck::{Pod, Zeroable};
use core::iter::successors;

index!(ZoneIx);

/// The class of a zone whose regions are growable buffers. No request is served from it.
pub(crate) const GROWABLE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ZoneSlot {
    /// 0 unless the pool is paged.
    pub(crate) page_size: u64,
    /// `NIL` while the slot is vacant.
    pub(crate) pool: PoolIx,
    pub(crate) class: u32,
    /// The first of its shelves of free blocks.
    pub(crate) common: ShelfIx,
    /// `NIL` if the pool maps no pages.
    pub(crate) holes: ShelfIx,
    pub(crate) regions: u32,
    /// The pool's next zone.
    pub(crate) next: ZoneIx,
}

entry!(ZoneSlot, ZoneIx, FreeLists, next);

impl<S: Storage> Heap<S> {
    pub(crate) fn zones_of(&self, pool: PoolIx) -> impl Iterator<Item = ZoneIx> {
        successors(self.pools[pool].first_zone.some(), |&zone| self.zones[zone].next.some())
    }

    /// The zone's shelves of free blocks, the common one first.
    pub(crate) fn shelves_of(&self, zone: ZoneIx) -> impl Iterator<Item = ShelfIx> {
        successors(self.zones[zone].common.some(), |&shelf| self.shelves[shelf].next.some())
    }

    /// The shelf of `owner`; for nobody, the common one.
    pub(crate) fn shelf_of(&self, zone: ZoneIx, owner: StreamIx) -> Option<ShelfIx> {
        self.shelves_of(zone).find(|&shelf| self.shelves[shelf].owner == owner)
    }

    /// The shelves that a stream may take from: its own, and then the common one.
    pub(crate) fn shelves_for(
        &self,
        zone: ZoneIx,
        stream: StreamIx,
    ) -> impl Iterator<Item = ShelfIx> + use<S> {
        let own = stream.some().and_then(|stream| self.shelf_of(zone, stream));
        own.into_iter().chain([self.zones[zone].common])
    }

    /// The shelf of `owner` in the pool's zone of this class and page size, set up if it is new.
    pub(crate) fn open_shelf(
        &mut self,
        pool: PoolIx,
        (class, page_size): (u32, u64),
        owner: StreamIx,
    ) -> Result<ShelfIx> {
        let known = self.zones_of(pool).find(|&zone| {
            (self.zones[zone].class, self.zones[zone].page_size) == (class, page_size)
        });
        if let Some(shelf) = known.and_then(|zone| self.shelf_of(zone, owner)) {
            return Ok(shelf);
        }
        let zone_shelves =
            if known.is_some() { 0 } else { 1 + self.pools[pool].kind.maps() as u32 };
        let wanted = zone_shelves + u32::from(owner != StreamIx::NIL);
        if self.shelves.available() < wanted {
            self.fold_ownerless_shelves();
        }
        self.shelves.need(wanted)?;
        let zone = match known {
            Some(zone) => zone,
            None => self.open_zone(pool, class, page_size)?,
        };
        let common = self.zones[zone].common;
        if owner == StreamIx::NIL {
            return Ok(common);
        }
        let shelf = self.new_shelf(zone, owner);
        self.shelves[shelf].next = core::mem::replace(&mut self.shelves[common].next, shelf);
        Ok(shelf)
    }

    fn open_zone(&mut self, pool: PoolIx, class: u32, page_size: u64) -> Result<ZoneIx> {
        let next = self.pools[pool].first_zone;
        let zone =
            self.zones.insert(ZoneSlot { pool, class, page_size, next, ..Zeroable::zeroed() })?;
        self.pools[pool].first_zone = zone;
        let common = self.new_shelf(zone, StreamIx::NIL);
        (self.zones[zone].common, self.shelves[common].common) = (common, common);
        if self.pools[pool].kind.maps() {
            self.zones[zone].holes = self.new_shelf(zone, StreamIx::NIL);
        }
        Ok(zone)
    }

    fn new_shelf(&mut self, zone: ZoneIx, owner: StreamIx) -> ShelfIx {
        let index = self.shelves.take();
        let mut shelf = ShelfSlot::zeroed();
        (shelf.zone, shelf.owner, shelf.common) = (zone, owner, self.zones[zone].common);
        shelf.recent_limit = Self::recent_limit(self.pools[self.zones[zone].pool].pinned);
        shelf.first_head = (index.0 - 1) * self.bins;
        self.shelves[index] = shelf;
        index
    }

    /// Whether this is a stream's shelf, even if the stream is gone.
    pub(crate) fn is_private(&self, shelf: ShelfIx) -> bool {
        let zone = &self.zones[self.shelves[shelf].zone];
        zone.pool != PoolIx::NIL && shelf != zone.common && shelf != zone.holes
    }

    /// Removes a shelf whose owner is gone, if no block names it.
    pub(crate) fn close_shelf_if_unused(&mut self, shelf: ShelfIx) {
        let slot = self.shelves[shelf];
        if slot.owner != StreamIx::NIL || !slot.is_bare() || slot.live + slot.parked > 0 {
            return;
        }
        let mut stale = self.stale;
        while let Some(block) = stale.some() {
            let block = &mut self.blocks[block];
            if block.shelf == shelf {
                block.shelf = slot.common;
            }
            stale = block.next;
        }
        let previous = self.shelves_of(slot.zone).find(|&other| self.shelves[other].next == shelf);
        if let Some(previous) = previous {
            self.shelves[previous].next = slot.next;
        }
        self.shelves.remove(shelf);
    }

    /// Blocks that outlive their stream keep its shelf. When shelves run out, one pass over all
    /// blocks sends them to one shelf a zone instead: the common one, unless a free must wait for
    /// the whole device.
    fn fold_ownerless_shelves(&mut self) {
        for block in self.blocks.indices() {
            let slot = self.blocks[block];
            let shelf = self.shelves[slot.shelf];
            let foldable = slot.state == State::Live
                && shelf.owner == StreamIx::NIL
                && !self.keeps_blocks_in_place(self.zones[shelf.zone].pool);
            if foldable {
                let heir = self
                    .shelves_of(shelf.zone)
                    .skip(usize::from(self.awaits_all_streams()))
                    .find(|&other| self.shelves[other].owner == StreamIx::NIL)
                    .unwrap_or(slot.shelf);
                self.count_live(slot.shelf, -1, slot.size.wrapping_neg());
                self.count_live(heir, 1, slot.size);
                self.blocks[block].shelf = heir;
            }
        }
        for shelf in self.shelves.indices() {
            if self.is_private(shelf) {
                self.close_shelf_if_unused(shelf);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn count_live(&mut self, shelf: ShelfIx, blocks: i32, bytes: u64) {
        let shelf = &mut self.shelves[shelf];
        shelf.live = shelf.live.wrapping_add_signed(blocks);
        shelf.live_bytes = shelf.live_bytes.wrapping_add(bytes);
    }

    /// Removes all the zones of a pool that has no blocks.
    pub(crate) fn close_zones(&mut self, pool: PoolIx) {
        while let Some(zone) = self.pools[pool].first_zone.some() {
            let slot = self.zones[zone];
            let mut next = slot.common;
            while let Some(shelf) = next.some() {
                next = self.shelves[shelf].next;
                self.shelves.remove(shelf);
            }
            if let Some(holes) = slot.holes.some() {
                self.shelves.remove(holes);
            }
            self.pools[pool].first_zone = slot.next;
            self.zones.remove(zone);
        }
    }

    pub(crate) fn kind_of(&self, zone: ZoneIx) -> Kind {
        self.pools[self.zones[zone].pool].kind
    }
}
