//! Choosing the idle pages that move to fill a claim's holes.

use super::shelves::ShelfIx;
use super::zones::GROWABLE;
use super::{BlockIx, Claim, Heap, Need, State, Window, ZoneIx};
use crate::platform::Storage;

/// Slots to cut whole pages out of a free block.
pub(super) const DONOR_SLOTS: u32 = 2;

/// How many free blocks of a shelf are looked at for one that ends at a hole.
const EDGES_TRIED: usize = 128;

/// How many donors are chosen at a time.
const BATCH: usize = 64;

impl<S: Storage> Heap<S> {
    /// The free blocks whose pages may move to `need`, from its own pool or from the others.
    fn donor_shelves(
        &self,
        need: &Need,
        own_pool: bool,
    ) -> impl Iterator<Item = (ZoneIx, ShelfIx)> {
        (self.zones.indices())
            .filter(move |&zone| (self.zones[zone].pool == need.pool) == own_pool)
            .filter(|&zone| self.may_donate(zone, need))
            .flat_map(|zone| self.shelves_for(zone, need.stream).map(move |shelf| (zone, shelf)))
    }

    /// How many idle pages outside a window could move into it, up to `wanted`.
    pub(crate) fn movable_pages(
        &self,
        need: &Need,
        window: &Window,
        wanted: u64,
        own_pool: bool,
    ) -> u64 {
        let mut found = 0;
        for (zone, shelf) in self.donor_shelves(need, own_pool) {
            let page_size = self.zones[zone].page_size;
            for block in self.smallest_first(shelf, page_size) {
                if found >= wanted {
                    return wanted;
                }
                if self.is_finished(block) || self.may_move_busy(zone, need) {
                    let idle = self.whole_pages(block);
                    let (start, end) = (window.start, window.start + need.size);
                    let overlaps = start < idle.end && idle.start < end;
                    let used =
                        if overlaps { self.whole_pages_within(block, start..end) } else { 0 };
                    found += (idle.end - idle.start) / page_size - used;
                }
            }
        }
        found.min(wanted)
    }

    /// Claims idle pages, of the requester's pool or of the others, until `wanted` will move.
    /// Returns how many it added.
    pub(super) fn claim_donors(
        &mut self,
        claim: &mut Claim,
        need: &Need,
        wanted: u64,
        own_pool: bool,
    ) -> u64 {
        let before = claim.moved;
        loop {
            let batch = self.choose_donors(need, wanted - claim.moved, own_pool);
            for &block in &batch {
                if self.spare_blocks() < DONOR_SLOTS {
                    return claim.moved - before;
                }
                self.claim_donor(claim, block, wanted - claim.moved);
            }
            if !batch.is_full() {
                return claim.moved - before;
            }
        }
    }

    /// Smallest blocks first: the large ones are the likeliest to serve a hit. Those that end at a
    /// hole go before the rest, since taking their pages cuts no run in two.
    fn choose_donors(
        &self,
        need: &Need,
        mut pages: u64,
        own_pool: bool,
    ) -> heapless::Vec<BlockIx, BATCH> {
        let mut batch = heapless::Vec::new();
        for (zone, shelf) in self.donor_shelves(need, own_pool) {
            let page_size = self.zones[zone].page_size;
            let at_holes = (self.smallest_first(shelf, page_size).take(EDGES_TRIED))
                .filter(|&block| !self.blocks[self.blocks[block].after].state.is_backed());
            for block in at_holes.chain(self.smallest_first(shelf, page_size)) {
                if pages == 0 || batch.is_full() {
                    return batch;
                }
                let idle = self.whole_pages(block);
                let movable = self.is_finished(block) || self.may_move_busy(zone, need);
                if movable && !idle.is_empty() && !batch.contains(&block) {
                    pages = pages.saturating_sub((idle.end - idle.start) / page_size);
                    batch.extend([block]);
                }
            }
        }
        batch
    }

    fn may_donate(&self, zone: ZoneIx, need: &Need) -> bool {
        let page_size = self.zones[need.zone].page_size;
        page_size != 0
            && self.zones[zone].page_size == page_size
            && self.pools[self.zones[zone].pool].lends_pages()
            && !self.pools[need.pool].shareable
    }

    /// Stream order keeps a page's old and new uses apart. That does not hold for replays or for a
    /// growable buffer's other users, and a growable buffer must be able to take its address back.
    fn may_move_busy(&self, from: ZoneIx, need: &Need) -> bool {
        let same_pool = self.zones[from].pool == need.pool;
        self.policy.double_maps()
            && (!self.awaits_all_streams() || (same_pool && !self.has_much_stale()))
            && !self.pools[need.pool].pinned
            && self.zones[from].class != GROWABLE
            && self.zones[need.zone].class != GROWABLE
    }

    /// Whether pages that left these addresses could later move back to them.
    pub(crate) fn pages_may_return(&self, block: BlockIx) -> bool {
        let zone = &self.zones[self.zone_of(block)];
        zone.class != GROWABLE && self.pools[zone.pool].lends_pages()
    }

    fn claim_donor(&mut self, claim: &mut Claim, block: BlockIx, most: u64) {
        let page_size = self.regions[self.blocks[block].region].page_size;
        let idle = self.whole_pages(block);
        let pages = ((idle.end - idle.start) / page_size).min(most);
        if pages > 0 {
            let donor = self.carve(block, idle.end - pages * page_size, idle.end, State::Claimed);
            self.blocks[donor].next = core::mem::replace(&mut claim.donors, donor);
            claim.moved += pages;
        }
    }
}
