//! Choosing the zone, and so the size of page, that serves a request.
//!
//! A block that outlives its neighbours strands up to a page at each end, and a driver call costs
//! the same for any page. So blocks over 1 MiB share large pages, unless `stranding.rs` keeps some
//! apart, or finds them all giants. Another zone's idle memory serves a request before the total grows, but puts it among
//! larger blocks only as a last resort.

use super::stranding::Zoning;
use crate::heap::{BlockIx, Need, PoolIx, View, ZoneIx, ZoneKey};
use crate::platform::Storage;
use crate::tuning::{
    GIANT_IN_PAGES, HUGE_FREE_PAGES, HUGE_IN_PAGES, HUGE_JOB_IN_PAGES, SMALL_MAX, TINY_MAX,
};

pub(super) fn zone<S: Storage>(
    view: View<'_, S>,
    zoning: Zoning,
    pool: PoolIx,
    size: u64,
) -> ZoneKey {
    let (settings, [small, large]) = (view.settings(), view.page_sizes());
    let is_young = is_young(view, pool, size);
    let may_keep_apart = !is_young && may_change_pages(view, pool);
    let (class, page_size) = match size {
        ..=TINY_MAX if may_keep_apart && zoning.tiny && settings.adapts() => (ZoneKey::TINY, small),
        ..=SMALL_MAX => (ZoneKey::SMALL, small),
        _ if is_young => (ZoneKey::MEDIUM, small),
        _ if !may_keep_apart => (ZoneKey::LARGE, large),
        _ if size > zoning.medium_max => {
            let giant = zoning.giant_page.max(giant_page_by_size(view, pool, size));
            (ZoneKey::LARGE, giant.unwrap_or(large))
        }
        _ if settings.adapts() => (ZoneKey::MEDIUM, small),
        // On the same pages, that helps only a block that could strand more than it uses.
        _ if size <= large / 2 => (ZoneKey::MEDIUM, large),
        _ => (ZoneKey::LARGE, large),
    };
    ZoneKey { class, page_size }
}

pub(super) fn giant_pages<S: Storage>(view: View<'_, S>) -> [u64; 2] {
    [GIANT_IN_PAGES, 2 * GIANT_IN_PAGES].map(|pages| pages * view.settings().large_page())
}

/// All sizes over a large page, largest first. The first is only for [`giant_page_by_size`].
fn all_giant_pages<S: Storage>(view: View<'_, S>) -> [u64; 3] {
    let [giant, double] = giant_pages(view);
    [2 * double, double, giant]
}

/// A pool that is paused pays for each of its pages every time. So outside the default pool a huge
/// block has giant pages whatever the job's other blocks are like, as long as its pool only grows.
fn giant_page_by_size<S: Storage>(view: View<'_, S>, pool: PoolIx, size: u64) -> Option<u64> {
    if pool == PoolIx::DEFAULT || !view.settings().adapts() {
        return None;
    }
    let most = (size / HUGE_IN_PAGES).min(view.stats().peak_with(size) / HUGE_JOB_IN_PAGES);
    let free = view[pool].backed().saturating_sub(view.live_in(pool));
    (all_giant_pages(view).into_iter().find(|&page| page <= most))
        .filter(|&page| free < HUGE_FREE_PAGES * page)
}

pub(super) fn is_on_giant_pages<S: Storage>(view: View<'_, S>, need: &Need) -> bool {
    let zone = &view[need.zone];
    zone.class() == ZoneKey::LARGE
        && zone.page_size() > view.settings().large_page()
        && view[need.pool].lends_pages()
}

/// The zone on large pages, if `room` holds the request there but not on giant ones.
pub(super) fn on_finer_pages<S: Storage>(
    view: View<'_, S>,
    need: &Need,
    room: u64,
) -> Option<ZoneKey> {
    let page_size = view.settings().large_page();
    (is_on_giant_pages(view, need) && need.size.next_multiple_of(page_size) <= room)
        .then_some(ZoneKey { class: ZoneKey::LARGE, page_size })
}

/// A pinned pool could never move its pages to where they are needed later, and some drivers would
/// not take them back.
fn may_change_pages<S: Storage>(view: View<'_, S>, pool: PoolIx) -> bool {
    !view[pool].pinned() && releases_freely(view)
}

fn releases_freely<S: Storage>(view: View<'_, S>) -> bool {
    view.settings().unmaps_freely() && !view.settings().keeps_released_pages()
}

/// Whether a pool is so small that the spare end of one large page would be most of its waste.
pub(super) fn is_young<S: Storage>(view: View<'_, S>, pool: PoolIx, size: u64) -> bool {
    let has = |class| {
        view.pools().zones_of(pool).any(|it| view[it].class() == class && view[it].regions() > 0)
    };
    let held = view[pool].backed().max(view.live_in(pool) + size);
    held <= view.settings().config().small_pages_until
        && releases_freely(view)
        && !has(ZoneKey::LARGE)
        && (!view[pool].pinned() || has(ZoneKey::MEDIUM))
}

fn other_zones<S: Storage>(view: View<'_, S>, need: &Need) -> impl Iterator<Item = ZoneIx> {
    view.pools().zones_of(need.pool).filter(move |&it| it != need.zone && !view[it].is_growable())
}

/// The zone of smaller blocks in which the stream has the closest fit, which costs no driver call.
pub(super) fn with_free_block<S: Storage>(view: View<'_, S>, need: &Need) -> Option<ZoneKey> {
    let fit = |zone| view.arena().find(view.list_of(zone, need.stream)?, need.size);
    other_zones(view, need)
        .filter(|&zone| view[zone].class() < view[need.zone].class())
        .filter_map(|zone| fit(zone).map(|(block, _)| (view[block].size(), zone)))
        .min_by_key(|&(size, _)| size)
        .map(|(_, zone)| view[zone].key())
}

/// The zone on small pages, if idle ones cover a large request. Moving them costs no more than
/// replacing them, and smaller blocks will want them back.
pub(super) fn on_idle_small_pages<S: Storage>(view: View<'_, S>, need: &Need) -> Option<ZoneKey> {
    let key = on_other_pages(view, need).find(|key| key.class == ZoneKey::MEDIUM)?;
    let may_move = |block| view.settings().double_maps() || view.is_finished(block);
    has_idle_pages(view, need, key.page_size, need.size, may_move).then_some(key)
}

/// The zone on another size of page, if that would save most of `created`. Queued work still uses
/// its idle pages, so they can only move, or be held twice.
pub(super) fn on_busy_pages<S: Storage>(
    view: View<'_, S>,
    need: &Need,
    created: u64,
    may_strand: bool,
) -> Option<ZoneKey> {
    let wanted = match view[need.zone].class() {
        _ if !view.settings().double_maps() => return None,
        ZoneKey::LARGE => need.size / 2 + need.size.saturating_sub(created),
        ZoneKey::MEDIUM if may_strand => need.size,
        // Beside busy streams the total is always high, and these would be strewn over large pages.
        ZoneKey::SMALL if may_strand && !others_are_behind(view, need) => need.size,
        _ => return None,
    };
    on_other_pages(view, need)
        .find(|key| has_idle_pages(view, need, key.page_size, wanted, |it| !view.is_finished(it)))
}

fn on_other_pages<S: Storage>(view: View<'_, S>, need: &Need) -> impl Iterator<Item = ZoneKey> {
    let ([small, large], own) = (view.page_sizes(), view[need.zone].page_size());
    (all_giant_pages(view).into_iter().chain([large]))
        .map(|page_size| (ZoneKey::LARGE, page_size))
        .chain([(ZoneKey::MEDIUM, small)])
        .filter(move |&(_, page_size)| page_size != own)
        .map(|(class, page_size)| ZoneKey { class, page_size })
}

fn others_are_behind<S: Storage>(view: View<'_, S>, need: &Need) -> bool {
    let mut behind = view.pools().zones_of(need.pool).flat_map(|zone| view.lists_behind(zone));
    behind.any(|list| view[list].owner() != need.stream)
}

fn has_idle_pages<S: Storage>(
    view: View<'_, S>,
    need: &Need,
    page_size: u64,
    bytes: u64,
    counts: impl Fn(BlockIx) -> bool,
) -> bool {
    let mut idle = 0;
    other_zones(view, need)
        .filter(|&zone| view[zone].page_size() == page_size)
        .flat_map(|zone| view.lists_for(zone, need.stream))
        .flat_map(|list| view.arena().smallest_first(list, page_size))
        .filter(|&block| counts(block))
        .any(|block| {
            idle += view.whole_page_bytes(block);
            idle >= bytes
        })
}
