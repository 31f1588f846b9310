//! Choosing the idle pages that move to fill a claim's holes.

use super::zones::GROWABLE;
use super::{BlockIx, Claim, Heap, Need, State, ZoneIx};
use crate::platform::Storage;

/// Slots to cut whole pages out of a free block.
pub(super) const DONOR_SLOTS: u32 = 2;

/// How many free blocks of a shelf are looked at for one that ends at a hole.
const EDGES_TRIED: usize = 128;

impl<S: Storage> Heap<S> {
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
        for zone in self.zones.indices() {
            if (self.zones[zone].pool == need.pool) != own_pool || !self.may_donate(zone, need) {
                continue;
            }
            for shelf in self.shelves_for(zone, need.stream) {
                // Smallest blocks first: the large ones are the likeliest to serve a hit. Those that
                // end at a hole go before the rest, since taking their pages cuts no run in two.
                for (at_holes, mut tries) in [(true, EDGES_TRIED), (false, usize::MAX)] {
                    self.visit_shelf(shelf, self.zones[zone].page_size, |heap, block| {
                        let more = claim.moved < wanted && heap.spare_blocks() >= DONOR_SLOTS;
                        let due =
                            !at_holes || !heap.blocks[heap.blocks[block].after].state.is_backed();
                        if more
                            && due
                            && (heap.is_finished(block) || heap.may_move_busy(zone, need))
                        {
                            heap.claim_donor(claim, block, wanted - claim.moved);
                        }
                        tries -= 1;
                        more && tries > 0
                    });
                }
            }
        }
        claim.moved - before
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
