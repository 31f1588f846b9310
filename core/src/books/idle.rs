//! Choosing idle memory to give back to the device.

use super::policy::FIRST;
use super::{BlockIx, Heap, Kind, Phase, PoolIx, RegionIx, State, ZoneIx};
use crate::config::CrossStream;
use crate::hal::Quirks;
use crate::platform::Storage;

/// Which idle memory may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    All,
    /// Pages that could move, but not to a request with this page size.
    OtherPageSizes {
        page_size: u64,
    },
    /// All that cannot move to a request with this page size: of one pool, or of any.
    Unmovable {
        page_size: u64,
        pool: Option<PoolIx>,
    },
    /// The small pages that served all of a pool's requests before it grew.
    Outgrown,
    ReleasedPools,
}

/// A segment that was claimed, for the caller to give back.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Idle {
    pub(crate) region: RegionIx,
    pub(crate) base: u64,
    pub(crate) bytes: u64,
    pub(crate) key: u64,
}

impl<S: Storage> Heap<S> {
    fn covers(&self, scope: Scope, zone: ZoneIx) -> bool {
        let index = self.zones[zone].pool;
        let pool = &self.pools[index];
        let open = matches!(pool.phase, Phase::Active | Phase::Released) && !pool.graph;
        open && match scope {
            Scope::All => true,
            Scope::OtherPageSizes { page_size } => {
                pool.lends_pages() && self.zones[zone].page_size != page_size
            }
            Scope::Unmovable { page_size, pool: only } => {
                only.is_none_or(|only| only == index)
                    && !(pool.lends_pages() && self.zones[zone].page_size == page_size)
            }
            Scope::Outgrown => {
                pool.grown && pool.lends_pages() && self.zones[zone].class == FIRST as u32
            }
            Scope::ReleasedPools => pool.phase == Phase::Released,
        }
    }

    /// Under `cross_stream:never` only common blocks go, so that timing decides nothing.
    fn is_idle(&self, block: BlockIx) -> bool {
        let slot = &self.blocks[block];
        let owned = self.is_private(slot.shelf) && self.policy.cross_stream == CrossStream::Never;
        slot.state == State::Free && self.is_finished(block) && !owned
    }

    /// Whether releasing the region's idle pages would give the device anything back.
    fn release_helps(&self, region: RegionIx) -> bool {
        if self.pools[self.zones[self.regions[region].zone].pool].phase == Phase::Released {
            return true;
        }
        let unused = |block| {
            self.is_idle(block) || matches!(self.blocks[block].state, State::Hole | State::Stale)
        };
        !self.has_quirk(Quirks::RELEASE_LEAKS)
            && (!self.has_quirk(Quirks::RELEASE_NEEDS_UNRESERVE)
                || self.rightwards(self.regions[region].first).all(unused))
    }

    /// Makes about `bytes` of idle pages stale, so that the next sweep releases them. Rounds up to
    /// whole pages unless `at_most`. Cannot fail: each page has two block slots in reserve.
    /// Returns how much of `bytes` it found.
    pub(crate) fn abandon_idle_pages(&mut self, scope: Scope, bytes: u64, at_most: bool) -> u64 {
        let mut left = bytes;
        let mut verdict = (RegionIx::NIL, false);
        for shelf in self.shelves.indices() {
            let zone = self.shelves[shelf].zone;
            if zone == ZoneIx::NIL || !self.kind_of(zone).maps() || !self.covers(scope, zone) {
                continue;
            }
            if shelf == self.zones[zone].holes {
                continue;
            }
            self.visit_shelf(shelf, self.zones[zone].page_size, |heap, block| {
                let region = heap.blocks[block].region;
                if verdict.0 != region {
                    verdict = (region, heap.release_helps(region));
                }
                let (idle, page_size) = (heap.whole_pages(block), heap.regions[region].page_size);
                let wanted = if at_most { left / page_size } else { left.div_ceil(page_size) };
                let size = wanted.saturating_mul(page_size).min(idle.end - idle.start);
                if size > 0 && verdict.1 && heap.is_idle(block) {
                    let run = heap.carve(block, idle.end - size, idle.end, State::Claimed);
                    heap.abandon(run);
                    left = left.saturating_sub(size);
                }
                left > 0
            });
        }
        bytes - left
    }

    /// Claims the segment of this kind, no larger than `most`, that has been idle the longest.
    pub(crate) fn claim_idle_segment(
        &mut self,
        kind: Kind,
        scope: Scope,
        most: u64,
    ) -> Option<Idle> {
        let candidates = self.regions.iter().filter(|(_, slot)| {
            slot.zone != ZoneIx::NIL
                && slot.bytes <= most
                && self.kind_of(slot.zone) == kind
                && self.covers(scope, slot.zone)
                && self.rightwards(slot.first).all(|block| self.is_idle(block))
        });
        let (region, &slot) = candidates.min_by_key(|(_, slot)| slot.last_used)?;
        self.unshelve(slot.first);
        while let Some(next) = self.blocks[slot.first].after.some() {
            self.unshelve(next);
            self.absorb(slot.first, next);
        }
        let first = &mut self.blocks[slot.first];
        (first.state, first.shelf, first.mark) = (State::Claimed, self.zones[slot.zone].common, 0);
        let key = self.pools[self.zones[slot.zone].pool].key;
        Some(Idle { region, base: slot.base, bytes: slot.bytes, key })
    }

    /// Notes which plain segments are in use, so that collection can take the oldest first.
    pub(crate) fn age_segments(&mut self) {
        for region in self.regions.indices() {
            let slot = self.regions[region];
            if !self.rightwards(slot.first).all(|block| self.blocks[block].state == State::Free) {
                self.regions[region].last_used = self.tally.misses_ever;
            }
        }
    }
}
