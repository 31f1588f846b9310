//! Judging which blocks would waste too much among larger ones.
//!
//! Most jobs are as tight with all their blocks over 1 MiB together on large pages, since the
//! smaller ones fill the gaps, and they then need an eighth of the driver calls. So that is where
//! they go, unless the job grows by medium blocks alone, or its pages are seen to strand too much.
//! A job of a few giant blocks strands little on pages that are larger still.

use super::zones;
use crate::heap::{Need, PoolIx, View, ZoneIx, scale};
use crate::platform::Storage;
use crate::tuning::{
    BLOCKS_COUNTED, CROWDED, EARLY_IN_PAGES, FEWEST_GIANTS, FIRST_REGION, GIANT, LARGE_OUTWEIGHS,
    MEDIUM_IN_PAGES, MEDIUM_RUN_IN_PAGES, SPARSE, STALE_BOUND, STRANDED_EARLY, STRANDED_LATE,
};
use core::mem::replace;

/// Which requests are kept apart from larger ones, and which pages the rest have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Zoning {
    pub(super) tiny: bool,
    /// Those up to this size stay off the large zone.
    pub(super) medium_max: u64,
    pub(super) giant_page: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stranding {
    /// The peak in use at the last miss.
    peak: u64,
    /// How far smaller requests have raised it, less a multiple of how far large ones then have.
    medium_run: u64,
    /// The most blocks over 1 MiB that were live at a miss.
    most_blocks: u64,
    stranded_early: bool,
    stranded_late: bool,
    /// Survivors have cut the addresses into holes that are too short to use again.
    scattered: bool,
    zoning: Zoning,
}

impl Stranding {
    pub(super) fn zoning(&self) -> Zoning {
        self.zoning
    }

    /// As it will be once a request has missed, which matters if that request is most of the job.
    /// Pages change only while no stream is behind: busy ones could not go, and would be held twice.
    pub(super) fn zoning_for<S: Storage>(
        &self,
        view: View<'_, S>,
        pool: PoolIx,
        size: u64,
    ) -> Zoning {
        let most_at_stake = scale(view.stats().peak_with(size), GIANT);
        let suits = |page: u64| self.most_blocks.max(FEWEST_GIANTS) * page <= most_at_stake;
        let is_behind =
            || view.pools().zones_of(pool).any(|zone| view.lists_behind(zone).next().is_some());
        let [giant, double] = zones::giant_pages(view);
        let giant_page = match self.zoning.giant_page {
            _ if !view.settings().adapts() || !suits(giant) => None,
            // A job that goes on growing keeps its pages: replacing them would cost more than it saves.
            Some(page) => Some(if suits(page) { page } else { giant }),
            None if is_behind() => None,
            None => Some(if suits(2 * double) { double } else { giant }),
        };
        Zoning { giant_page, ..self.zoning }
    }

    pub(super) fn stranded_late(&self) -> bool {
        self.stranded_late || self.scattered
    }

    pub(super) fn after_miss<S: Storage>(mut self, view: View<'_, S>, need: &Need) -> Self {
        let [_, page] = view.page_sizes();
        let (live, peak) =
            (view.stats().live_bytes() + need.size, view.stats().peak_with(need.size));
        let rise = peak.saturating_sub(replace(&mut self.peak, peak));
        if need.size > MEDIUM_IN_PAGES * page {
            self.medium_run = self.medium_run.saturating_sub(rise.min(need.size) * LARGE_OUTWEIGHS);
        } else {
            self.medium_run += rise;
        }

        let (blocks, small_bytes) = count_live(view, need);
        self.most_blocks = self.most_blocks.max(blocks);
        self.zoning.tiny |= small_bytes > page;
        let strands = |share| stranded(view, need) > scale(peak, share);
        if peak < EARLY_IN_PAGES * page {
            self.stranded_early |= blocks * page > scale(peak, CROWDED) && strands(STRANDED_EARLY);
        } else {
            self.stranded_late |= live >= peak && strands(STRANDED_LATE);
        }
        let regions = u64::from(view[need.zone].regions());
        self.scattered |= need.pool == PoolIx::DEFAULT
            && regions > 1
            && regions * FIRST_REGION > STALE_BOUND * peak;

        // Against today's peak, so that a job whose blocks turn out large goes back to large pages.
        let is_sparse = self.most_blocks * page <= scale(peak, SPARSE);
        self.zoning.medium_max = if self.stranded_early && !is_sparse {
            EARLY_IN_PAGES * page
        } else if (self.stranded_late && !is_sparse)
            || self.scattered
            || self.medium_run > MEDIUM_RUN_IN_PAGES * page
        {
            MEDIUM_IN_PAGES * page
        } else {
            0
        };
        self.zoning = self.zoning_for(view, need.pool, need.size);
        self
    }
}

/// The free bytes that share a large page with a live block, and so can neither move nor go back.
pub(super) fn stranded<S: Storage>(view: View<'_, S>, need: &Need) -> u64 {
    let [_, large] = view.page_sizes();
    let has_large_pages =
        |&zone: &ZoneIx| !view[zone].is_small() && view[zone].page_size() >= large;
    (view.pools().zones_of(need.pool).filter(has_large_pages))
        .flat_map(|zone| view.lists_for(zone, need.stream))
        .flat_map(|list| view.arena().largest_first(list).take(BLOCKS_COUNTED))
        .map(|block| view[block].size() - view.whole_page_bytes(block))
        .sum()
}

/// The number of the pool's live blocks over 1 MiB, and the bytes of the others.
fn count_live<S: Storage>(view: View<'_, S>, need: &Need) -> (u64, u64) {
    let (mut blocks, mut small_bytes) = (0, 0);
    for zone in view.pools().zones_of(need.pool).map(|zone| view[zone]) {
        match zone.is_small() {
            true => small_bytes += zone.live_bytes(),
            false => blocks += u64::from(zone.live_blocks()),
        }
    }
    (blocks, small_bytes)
}
