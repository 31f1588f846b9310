//! Choosing the zone, and so the size of page, that serves a request.

use super::policy::{FIRST, LARGE, MEDIUM, SMALL};
use super::{Heap, Kind, Need, PoolIx, StreamIx, ZoneIx};
use crate::platform::Storage;

/// A small pool stays on small pages up to twice as long while this share of it is idle.
const IDLE_SHARE: u64 = 16;

impl<S: Storage> Heap<S> {
    /// The zone that serves a size in a pool, as its class and page size.
    pub(crate) fn zone_for(&self, pool: PoolIx, size: u64) -> (u32, u64) {
        let (slot, class) = (self.pools[pool], self.policy.class_of(size));
        let class = match slot.kind {
            Kind::Paged => self.paged_class(pool, size),
            Kind::Arena => LARGE,
            _ if class == MEDIUM || slot.unsplit => LARGE,
            _ => class,
        };
        let page_size = self.policy.page_sizes[if class == FIRST { SMALL } else { class }];
        (class as u32, if slot.kind == Kind::Paged { page_size } else { 0 })
    }

    fn paged_class(&self, pool: PoolIx, size: u64) -> usize {
        match self.policy.class_of(size) {
            SMALL => SMALL,
            _ if self.is_still_small(pool, size) => FIRST,
            MEDIUM if self.pools[pool].pinned || !self.pins.keeps_medium_apart() => LARGE,
            class => class,
        }
    }

    fn is_still_small(&self, pool: PoolIx, size: u64) -> bool {
        let slot = &self.pools[pool];
        // A pinned pool could never move its first pages to where they are needed later, and some
        // drivers would not take them back.
        let has_begun = || self.zones_of(pool).any(|zone| self.zones[zone].class == FIRST as u32);
        let could_release = self.unmaps_freely() && !self.keeps_released_pages();
        if slot.grown || !could_release || (slot.pinned && !has_begun()) {
            return false;
        }
        let in_use = self.pool_stats(pool).allocated_bytes;
        let (wanted, idle) = (slot.backed.max(in_use + size), slot.backed - in_use);
        // Idle pages that queued work may still use could not be released, only held twice.
        let stretch = if idle > wanted / IDLE_SHARE && has_begun() { 2 } else { 1 };
        wanted <= self.policy.config.small_pages_until.saturating_mul(stretch)
    }

    /// Called before pages are mapped for a request. Returns how much of what the pools have
    /// outgrown may be released.
    pub(crate) fn note_growth(&mut self, need: &Need) -> u64 {
        let class = self.zones[need.zone].class as usize;
        if matches!(class, MEDIUM | LARGE)
            && !core::mem::replace(&mut self.pools[need.pool].grown, true)
        {
            self.forget_routes();
        }
        self.above_floor()
    }

    /// The same request on small pages, if `created` bytes of large ones would take the total too
    /// high, and idle small ones cover half of it and leave no more than that to create. Those that
    /// could be released have been, so these are mostly pages that queued work still uses: the
    /// stream can move them, or else hold the memory twice.
    pub(crate) fn on_idle_small_pages(&mut self, need: &Need, created: u64) -> Option<Need> {
        let total = self.tally.reserved() + created;
        let wanted = (need.size / 2).max(need.size.saturating_sub(created));
        let (zone, small_page) = (self.zones[need.zone], self.policy.page_sizes[SMALL]);
        let applies = matches!(zone.class as usize, MEDIUM | LARGE)
            && zone.page_size > small_page
            && need.stream != StreamIx::NIL
            && self.pools[need.pool].lends_pages()
            && total > self.moving_threshold(need.size);
        if !applies {
            return None;
        }
        // Small requests will want their pages back, so those go only past the wider bound.
        let over_bound = total > self.growth_bound(need.size);
        let donates = |&zone: &ZoneIx| match self.zones[zone].class as usize {
            FIRST => true,
            SMALL => over_bound,
            _ => false,
        };
        let mut idle = 0;
        let enough = (self.zones_of(need.pool).filter(donates))
            .flat_map(|zone| self.shelves_for(zone, need.stream))
            .flat_map(|shelf| self.smallest_first(shelf, small_page))
            .filter(|&block| self.policy.double_maps() || self.is_finished(block))
            .any(|block| {
                let pages = self.whole_pages(block);
                idle += pages.end - pages.start;
                idle >= wanted
            });
        if !enough {
            return None;
        }
        let home = self.open_shelf(need.pool, (FIRST as u32, small_page), need.stream).ok()?;
        Some(Need { zone: self.shelves[home].zone, home, ..*need })
    }
}
