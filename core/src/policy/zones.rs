//! Choosing the zone, and so the size of page, that serves a request.
//!
//! A block of a few MiB between large ones strands up to two large pages if it outlives them. Keeping
//! the sizes apart prevents that, but most jobs are tighter with them mixed, since medium blocks
//! fill the gaps. So they are mixed until the risk grows, and kept apart for good once it has cost.

use crate::heap::{BlockIx, LARGE, MEDIUM, Need, PoolIx, SMALL, State, View, ZoneIx, ZoneKey};
use crate::platform::Storage;
use crate::tuning::{
    BLOCKS_PER_MISS, COVERED_DIVISOR, EXPOSED_DIVISOR, IDLE_DIVISOR, LEAST_SURVEYED_PAGES,
    MISSES_PER_SURVEY, SMALL_POOL_STRETCH, STRANDED_DIVISOR,
};

/// The class of medium and large requests on small pages: while their pool is still small, or has
/// idle ones that it cannot release. Otherwise its zone is left to drain.
pub(super) const ON_SMALL_PAGES: u32 = 3;

/// What medium blocks do to large pages.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Survey {
    /// Many lie between live large blocks, and would each keep a large page if those were freed.
    could_strand: bool,
    /// Many have done so. This is never taken back.
    has_stranded: bool,
    /// The count of misses at which it is made again.
    next: u64,
}

impl Survey {
    pub(super) fn keeps_medium_apart(self) -> bool {
        self.could_strand || self.has_stranded
    }

    pub(super) fn renewed<S: Storage>(self, view: View<'_, S>) -> Self {
        let (misses, page_size) = (view.stats().misses_ever(), view.settings().page_size(LARGE));
        if self.has_stranded || misses < self.next {
            return self;
        }
        let is_live = |block: BlockIx| view[block].state() == State::Live;
        let is_of = |block: BlockIx, class| {
            is_live(block) && view.settings().class_of(view[block].size()) == class
        };
        let large_pages = ZoneKey { class: LARGE as u32, page_size };
        let (mut exposed, mut stranded) = (0, 0);
        for block in view
            .blocks()
            .filter(|&it| is_of(it, MEDIUM) && view[view.zone_of(it)].key() == large_pages)
        {
            let sides = view[block].neighbours();
            if sides.iter().all(|&side| is_of(side, LARGE)) {
                exposed += page_size;
            }
            if sides.iter().all(|&side| side != BlockIx::NIL && !is_live(side)) {
                stranded += page_size - view[block].size();
            }
        }
        let peak = view.stats().peak_in_use().max(LEAST_SURVEYED_PAGES * page_size);
        Self {
            could_strand: exposed > peak / EXPOSED_DIVISOR,
            has_stranded: stranded > peak / STRANDED_DIVISOR,
            next: misses
                + MISSES_PER_SURVEY
                + u64::from(view.arena().slots_ever_used()) / BLOCKS_PER_MISS,
        }
    }
}

fn small_page_zone<S: Storage>(view: View<'_, S>) -> ZoneKey {
    ZoneKey { class: ON_SMALL_PAGES, page_size: view.settings().page_size(SMALL) }
}

pub(super) fn zone<S: Storage>(
    view: View<'_, S>,
    survey: Survey,
    pool: PoolIx,
    size: u64,
) -> ZoneKey {
    let class = match view.settings().class_of(size) {
        SMALL => SMALL,
        _ if is_still_small(view, pool, size) => return small_page_zone(view),
        MEDIUM if view[pool].pinned() || !survey.keeps_medium_apart() => LARGE,
        class => class,
    };
    ZoneKey { class: class as u32, page_size: view.settings().page_size(class) }
}

fn is_still_small<S: Storage>(view: View<'_, S>, pool: PoolIx, size: u64) -> bool {
    let (slot, settings) = (&view[pool], view.settings());
    let has_begun = || view.pools().find_zone(pool, small_page_zone(view)).is_some();
    // A pinned pool could never move its first pages to where they are needed later, and some
    // drivers would not take them back.
    let could_release = settings.unmaps_freely() && !settings.keeps_released_pages();
    if slot.grown() || !could_release || (slot.pinned() && !has_begun()) {
        return false;
    }
    let live = view.live_in(pool);
    let (wanted, idle) = (slot.backed().max(live + size), slot.backed() - live);
    let stretch = if idle > wanted / IDLE_DIVISOR && has_begun() { SMALL_POOL_STRETCH } else { 1 };
    wanted <= settings.config().small_pages_until.saturating_mul(stretch)
}

/// Whether the request's pool is small, and has blocks of several classes on its small pages.
pub(super) fn is_all_on_small_pages<S: Storage>(view: View<'_, S>, need: &Need) -> bool {
    !view[need.pool].grown()
        && !has_large_pages(view, need.zone)
        && view.pools().find_zone(need.pool, small_page_zone(view)).is_some()
}

/// Whether a zone has large pages for medium or large requests.
pub(super) fn has_large_pages<S: Storage>(view: View<'_, S>, zone: ZoneIx) -> bool {
    matches!(view[zone].class() as usize, MEDIUM | LARGE)
}

/// The zone of small pages, if idle ones cover half of a request and leave no more than `created`
/// to create. Those that could be released have been, so these are mostly pages that queued work
/// still uses: the stream can move them, or else hold the memory twice. Small requests will want
/// theirs back, so those count only if `takes_small`.
pub(super) fn on_idle_small_pages<S: Storage>(
    view: View<'_, S>,
    need: &Need,
    created: u64,
    takes_small: bool,
) -> Option<ZoneKey> {
    let small = small_page_zone(view);
    let applies = has_large_pages(view, need.zone)
        && view[need.zone].page_size() > small.page_size
        && need.stream.some().is_some()
        && view[need.pool].lends_pages();
    if !applies {
        return None;
    }
    let wanted = (need.size / COVERED_DIVISOR).max(need.size.saturating_sub(created));
    let mut idle = 0;
    let is_enough = (view.pools().zones_of(need.pool))
        .filter(|&zone| {
            view[zone].class() == ON_SMALL_PAGES || (takes_small && view[zone].is_small())
        })
        .flat_map(|zone| view.lists_for(zone, need.stream))
        .flat_map(|list| view.arena().smallest_first(list, small.page_size))
        .filter(|&block| view.settings().double_maps() || view.is_finished(block))
        .any(|block| {
            idle += view.whole_page_bytes(block);
            idle >= wanted
        });
    is_enough.then_some(small)
}
