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
    /// All, in the order in which it was freed.
    OldestFirst,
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
            Scope::All | Scope::OldestFirst => true,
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

    /// Makes about `bytes` of idle pages stale, so that the next sweep releases them. Rounds up
    /// unless `at_most`. Cannot fail: each page has two block slots in reserve. Returns how much of
    /// `bytes` it found.
    pub(crate) fn abandon_idle_pages(&mut self, scope: Scope, bytes: u64, at_most: bool) -> u64 {
        let keeps_pages = self.keeps_released_pages();
        if !self.may_unmap() {
            return 0;
        }
        if scope == Scope::OldestFirst && !keeps_pages {
            return self.abandon_oldest_pages(bytes);
        }
        let mut left = bytes;
        for shelf in self.shelves.indices() {
            let zone = self.shelves[shelf].zone;
            if !self.has_pages_in(scope, zone) || shelf == self.zones[zone].holes {
                continue;
            }
            // A page that the driver would keep is better reused, unless its pool must drain.
            if keeps_pages && self.pools[self.zones[zone].pool].phase != Phase::Released {
                continue;
            }
            self.visit_shelf(shelf, self.zones[zone].page_size, |heap, block| {
                let idle = heap.whole_pages(block);
                let page_size = heap.regions[heap.blocks[block].region].page_size;
                let wanted = if at_most { left / page_size } else { left.div_ceil(page_size) };
                let size = wanted.saturating_mul(page_size).min(idle.end - idle.start);
                if size > 0 && heap.is_idle(block) {
                    let run = heap.carve(block, idle.end - size, idle.end, State::Claimed);
                    heap.abandon(run);
                    left = left.saturating_sub(size);
                }
                left > 0
            });
        }
        if keeps_pages && !self.has_quirk(Quirks::RELEASE_LEAKS) {
            left = self.abandon_idle_regions(scope, left, at_most);
        }
        bytes - left
    }

    fn abandon_oldest_pages(&mut self, bytes: u64) -> u64 {
        let mut left = bytes;
        while left > 0 {
            let oldest = (self.zones.indices().filter(|&zone| self.has_pages_in(Scope::All, zone)))
                .flat_map(|zone| self.shelves_of(zone).map(move |shelf| (zone, shelf)))
                .flat_map(|(zone, shelf)| self.smallest_first(shelf, self.zones[zone].page_size))
                .filter(|&block| self.is_idle(block) && !self.whole_pages(block).is_empty())
                .min_by_key(|&block| self.blocks[block].mark);
            let Some(block) = oldest else { break };
            let idle = self.whole_pages(block);
            let page_size = self.regions[self.blocks[block].region].page_size;
            let size = left.min(idle.end - idle.start).next_multiple_of(page_size);
            let run = self.carve(block, idle.end - size, idle.end, State::Claimed);
            self.abandon(run);
            left = left.saturating_sub(size);
        }
        bytes - left
    }

    fn has_pages_in(&self, scope: Scope, zone: ZoneIx) -> bool {
        zone != ZoneIx::NIL && self.kind_of(zone).maps() && self.covers(scope, zone)
    }

    /// For a driver that frees pages only with their addresses. Returns what is left of `bytes`.
    fn abandon_idle_regions(&mut self, scope: Scope, mut bytes: u64, at_most: bool) -> u64 {
        for region in self.regions.indices() {
            let slot = self.regions[region];
            if bytes == 0 || slot.stamp != 0 || !self.has_pages_in(scope, slot.zone) {
                continue;
            }
            let idle = self.rightwards(slot.first).try_fold(0, |sum, block| {
                let this = &self.blocks[block];
                let whole =
                    self.is_idle(block) && self.whole_pages(block) == (this.address..this.end());
                let unmapped = matches!(this.state, State::Hole | State::Stale);
                if unmapped { Some(sum) } else { whole.then_some(sum + this.size) }
            });
            let Some(idle) = idle.filter(|&idle| !at_most || idle <= bytes) else { continue };
            let mut next = slot.first;
            while let Some(block) = next.some() {
                next = self.blocks[block].after;
                if self.blocks[block].state == State::Free {
                    self.unshelve(block);
                    self.abandon(block);
                }
            }
            bytes = bytes.saturating_sub(idle);
        }
        bytes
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
        let last_free = |first| self.rightwards(first).map(|block| self.blocks[block].mark).max();
        let (region, &slot) = candidates.min_by_key(|(_, slot)| match scope {
            Scope::OldestFirst => (last_free(slot.first), slot.last_used),
            _ => (None, slot.last_used),
        })?;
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
