//! Blocks that lie partly or wholly on host pages.
//!
//! A host page is covered by spilled blocks, and by free ends on its zone's *host list*, which only
//! another spill takes from. A spilled block is returning after its free. Once no work uses it, its
//! device pages are free for any request, and its whole host pages leave their addresses. Only the
//! page table knows which is which, so callers pass `on_host`.

use super::{
    BlockIx, BlockSlot, Count, Heap, Kind, ListIx, Need, PoolIx, PoolSlot, State, StreamIx, View,
    ZoneIx,
};
use super::{holds, need, regions};
use crate::config::CrossStream;
use crate::error::SpillNote;
use crate::inspect::{Checked, ensure};
use crate::platform::Storage;
use crate::tuning::HOST_PAGES_KEPT;
use crate::{Address, Block, Error, Request, Result};
use core::ops::Range;
use core::time::Duration;

/// Slots to cut a range out of the host list.
const CUT_SLOTS: u64 = 2;

#[derive(Debug, Default)]
pub(crate) struct Spill {
    /// Open scopes that forbid it.
    forbidding: u32,
    has_spilled: bool,
    /// When idle host pages are next given back, if the platform has a clock.
    release_at: Option<Duration>,
    /// Pages are being brought back. Meanwhile no host page changes hands, and claims may be open.
    unspilling: bool,
    /// The bytes that a failed unspill has left claimed.
    stuck: u64,
}

impl Spill {
    pub(crate) fn forbid(&mut self) {
        self.forbidding = self.forbidding.saturating_add(1);
    }

    pub(crate) fn allow(&mut self) -> Result<()> {
        self.forbidding = self.forbidding.checked_sub(1).ok_or(Error::UnknownScope)?;
        Ok(())
    }

    pub(crate) fn is_unspilling(&self) -> bool {
        self.unspilling
    }

    pub(crate) fn stuck(&self) -> u64 {
        self.stuck
    }

    pub(crate) fn set_stuck(&mut self, bytes: u64) {
        self.stuck = bytes;
    }

    /// Notes a spill at `now`, and returns whether it was the first.
    pub(crate) fn note(&mut self, now: Option<Duration>) -> bool {
        self.release_at = now.map(|now| now.saturating_add(HOST_PAGES_KEPT));
        !core::mem::replace(&mut self.has_spilled, true)
    }

    /// Whether idle host pages should go now. If so, the next turn is as long off again.
    pub(crate) fn take_turn_to_release(&mut self, now: Duration) -> bool {
        let is_due = self.release_at.is_none_or(|at| at <= now);
        if is_due {
            self.release_at = Some(now.saturating_add(HOST_PAGES_KEPT));
        }
        is_due
    }
}

/// A pinned pool promises that the same memory stays behind its addresses.
fn pool_may_spill<S: Storage>(view: View<'_, S>, pool: PoolIx) -> bool {
    let pool = &view[pool];
    pool.kind() == Kind::Paged && !pool.pinned() && !pool.shareable()
}

/// Why a request may not spill, if it may not.
pub(crate) fn obstacle<S: Storage>(
    view: View<'_, S>,
    request: &Request,
    pool: PoolIx,
) -> Option<SpillNote> {
    let (is_on, pool_may) = (view.settings().config().spill > 0, pool_may_spill(view, pool));
    let is_forbidden = !request.may_spill || view.spill().forbidding > 0;
    if !is_on {
        let would_help = pool_may && !is_forbidden && view.settings().can_spill();
        Some(if would_help { SpillNote::Off } else { SpillNote::None })
    } else if !pool_may {
        Some(SpillNote::Pool)
    } else {
        is_forbidden.then_some(SpillNote::Forbidden)
    }
}

/// Makes an out-of-memory report say why the request did not spill.
pub(crate) fn explain<S: Storage>(
    view: View<'_, S>,
    request: &Request,
    pool: PoolIx,
    host_refused: bool,
    mut error: Error,
) -> Error {
    if let Error::OutOfMemory(report) = &mut error {
        let tried = if host_refused { SpillNote::HostRefused } else { SpillNote::TooLittle };
        report.spill = match view[pool].room() < report.requested {
            // Spilled bytes count towards a pool's own limit.
            true => SpillNote::None,
            false => obstacle(view, request, pool).unwrap_or(tried),
        };
    }
    error
}

/// Whether large requests are kept from being hits, so that one of them sees the time pass.
pub(crate) fn watches_clock<S: Storage>(view: View<'_, S>) -> bool {
    view.stats().host_reserved() > 0 && view.spill().release_at.is_some()
}

/// The live bytes on host pages, in pools that are not paused. It errs low while blocks are pending,
/// since any of those may be spilled. O(pools + free ends).
#[cold]
pub(super) fn live_on_host<S: Storage>(view: View<'_, S>) -> u64 {
    let in_pool = |(pool, slot): (PoolIx, &PoolSlot)| {
        let lists = view.pools().zones_of(pool).map(|zone| view[zone].host_list());
        let ends = lists.flat_map(|list| view.arena().smallest_first(list, 0));
        let unused = view.stats().pending_bytes() + ends.map(|end| view[end].size()).sum::<u64>();
        slot.spilled().saturating_sub(unused).min(view.live_in(pool))
    };
    view.pools().iter().filter(|(_, slot)| slot.spilled() > 0 && !slot.emptied()).map(in_pool).sum()
}

/// The need, allowed to use its zone's host list.
pub(crate) fn open<S: Storage>(heap: &mut Heap<S>, need: &Need) -> Result<Need> {
    let zone = heap[need.zone];
    if zone.host_list() == ListIx::NIL {
        heap.arena.require_lists(1)?;
        let list = heap.arena.add_list(need.zone, zone.shared(), StreamIx::NIL, 0);
        heap.pools.set_host_list(need.zone, list);
    }
    let host_list = if heap.spill.unspilling { ListIx::NIL } else { heap[need.zone].host_list() };
    Ok(Need { host_list, own_only: false, ..*need })
}

/// Serves a request from the free ends of host pages, in any of its pool's zones.
pub(crate) fn serve_from_host_list<S: Storage>(
    heap: &mut Heap<S>,
    request: &Request,
    need: &Need,
) -> Result<Option<Block>> {
    let mut next = if heap.spill.unspilling { ZoneIx::NIL } else { heap[need.pool].first_zone() };
    while let Some(zone) = next.some().map(|zone| heap[zone]) {
        next = zone.next();
        if zone.host_list() != ListIx::NIL
            && let Ok(there) = need.moved_to(heap, zone.key())
            && let Some(block) =
                need::claim_cached(heap, &Need { home: zone.host_list(), own_only: true, ..there })?
        {
            return Ok(Some(serve(heap, request, block, &there, 0)));
        }
    }
    Ok(None)
}

/// Hands out a claimed block that lies on host pages, of which `new_bytes` served no block before.
pub(crate) fn serve<S: Storage>(
    heap: &mut Heap<S>,
    request: &Request,
    block: BlockIx,
    need: &Need,
    new_bytes: u64,
) -> Block {
    heap.pools.add_spilled(need.pool, new_bytes);
    heap.stats.add_spilled(new_bytes);
    heap.stats.count(Count::Spills, 1);
    heap.timeline.forget_hit_lists();
    let handle = heap.serve(request, block, need.home);
    heap.arena.set_spilled(block, true);
    handle
}

fn remove_spilled<S: Storage>(heap: &mut Heap<S>, pool: PoolIx, bytes: u64) {
    heap.pools.remove_spilled(pool, bytes);
    heap.stats.remove_spilled(bytes);
}

/// Takes a returning block apart. Returns false if it must wait.
pub(crate) fn take_back<S: Storage>(
    heap: &mut Heap<S>,
    block: BlockIx,
    on_host: impl Fn(u64, u64) -> bool,
) -> bool {
    let (view, region) = (heap.view(), heap[heap[block].region()]);
    // A pause has given each of the pool's pages a place in its buffer, for a resume.
    let pool = &view[view.pool_of(block)];
    let is_pinned_down = heap.spill.unspilling || (pool.is_paused() && !pool.is_released());
    if is_pinned_down || !view.is_finished(block) || lacks_slot_to_cut(view, block, &on_host) {
        return false;
    }
    let (zone, page_size) = (heap[region.zone()], region.page_size());
    let stays = heap.settings.cross_stream() == CrossStream::Never;
    let device_list = if stays { heap[block].list() } else { zone.shared() };
    holds::stop_waiting(heap, block);
    let mut rest = block;
    while let Some(run) = rest.some() {
        let (range, mut page) = (heap[run].range(), region.page_floor(heap[run].address()));
        let is_host = on_host(page, page_size);
        while page < range.end && on_host(page, page_size) == is_host {
            page += page_size;
        }
        rest =
            if page < range.end { heap.arena.split(run, page - range.start) } else { BlockIx::NIL };
        match is_host {
            true => free_on_host(heap, run, region.zone()),
            false => heap.arena.make_free(run, device_list, 0),
        }
    }
    true
}

/// Cutting a block's host pages from its device pages takes a slot. The first host page has one in
/// reserve, and so it takes none of the open ones unless another block keeps that page.
fn lacks_slot_to_cut<S: Storage>(
    view: View<'_, S>,
    block: BlockIx,
    on_host: impl Fn(u64, u64) -> bool,
) -> bool {
    let (slot, region) = (&view[block], &view[view[block].region()]);
    let (last, page_size) = (region.page_floor(slot.end()), region.page_size());
    view.arena().open_slots() == 0
        && (slot.address() + 1..slot.end()).contains(&last)
        && !on_host(last - page_size, page_size)
        && on_host(last, page_size)
        && view[slot.after()].state() != State::Free
}

/// Puts a claimed run on the host list, but for the whole pages that it leaves unused.
fn free_on_host<S: Storage>(heap: &mut Heap<S>, run: BlockIx, zone: ZoneIx) {
    let (list, [left, _]) = (heap[zone].host_list(), heap[run].neighbours());
    let joins_left = heap[left].state() == State::Free && heap[left].list() == list;
    heap.arena.make_free(run, list, 0);
    let merged = if joins_left { left } else { run };
    let unused = heap.view().whole_pages(merged);
    if !unused.is_empty() {
        remove_spilled(heap, heap[zone].pool(), unused.end - unused.start);
        let pages = heap.arena.carve(merged, unused);
        regions::detach_pages(heap, pages);
    }
}

/// Fails if the pool has a spilled block, even a freed one. O(blocks), if it has ever had one.
pub(crate) fn require_none_in<S: Storage>(view: View<'_, S>, pool: PoolIx) -> Result<()> {
    if view.pools().zones_of(pool).all(|zone| view[zone].host_list() == ListIx::NIL) {
        return Ok(());
    }
    match view.blocks().find(|&block| is_spilled(view, &view[block]) && view.pool_of(block) == pool)
    {
        Some(block) => Err(Error::Spilled(Address(view[block].address()))),
        None => Ok(()),
    }
}

/// Whether a block, in any state, lies partly on host pages, or did when it was freed.
pub(super) fn is_spilled<S: Storage>(view: View<'_, S>, block: &BlockSlot) -> bool {
    let zone = &view[view[block.list()].zone()];
    match block.state() {
        State::Live | State::Pending => block.is_spilled(),
        State::Returning => view[zone.pool()].kind() == Kind::Paged,
        State::Free => block.list() == zone.host_list(),
        _ => false,
    }
}

pub(crate) fn begin_unspill<S: Storage>(heap: &mut Heap<S>) -> Result<()> {
    if core::mem::replace(&mut heap.spill.unspilling, true) { Err(Error::PoolBusy) } else { Ok(()) }
}

/// Claims the free ends of a host page that is to be replaced, and returns their chain.
pub(crate) fn claim_ends<S: Storage>(
    heap: &mut Heap<S>,
    zone: ZoneIx,
    page: Range<u64>,
) -> Result<BlockIx> {
    heap.arena.require_slots(CUT_SLOTS)?;
    let mut ends = BlockIx::NIL;
    heap.arena.visit(heap[zone].host_list(), 0, |arena, block| {
        let part = arena[block].address().max(page.start)..arena[block].end().min(page.end);
        if !part.is_empty() {
            let end = arena.carve(block, part);
            arena.push(&mut ends, end);
        }
    });
    Ok(ends)
}

/// The page of a claimed staging block has taken the place of one of its zone's host pages.
pub(crate) fn note_replaced<S: Storage>(heap: &mut Heap<S>, staging: BlockIx) {
    remove_spilled(heap, heap.view().pool_of(staging), heap[staging].size());
    regions::detach_pages(heap, staging);
}

/// The claimed ends of a page are on the device now.
pub(crate) fn share_ends<S: Storage>(heap: &mut Heap<S>, mut ends: BlockIx) {
    while let Some(end) = heap.arena.pop(&mut ends) {
        heap.arena.make_free(end, heap[heap[end].list()].shared(), 0);
    }
}

/// Makes ordinary the blocks that have no host page left. O(blocks).
pub(crate) fn end_unspill<S: Storage>(heap: &mut Heap<S>, on_host: impl Fn(u64, u64) -> bool) {
    heap.spill.unspilling = false;
    for block in heap.arena.indices() {
        let is_held = matches!(heap[block].state(), State::Live | State::Pending);
        if is_held && heap[block].is_spilled() && !touches_host(heap.view(), block, &on_host) {
            heap.arena.set_spilled(block, false);
        }
    }
}

pub(crate) fn touches_host<S: Storage>(
    view: View<'_, S>,
    block: BlockIx,
    on_host: impl Fn(u64, u64) -> bool,
) -> bool {
    let (slot, region) = (&view[block], &view[view[block].region()]);
    (region.page_floor(slot.address())..slot.end())
        .step_by(region.page_size() as usize)
        .any(|page| on_host(page, region.page_size()))
}

pub(crate) fn check<S: Storage>(view: View<'_, S>, on_host: impl Fn(u64, u64) -> bool) -> Checked {
    let mut total = 0;
    for (pool, slot) in view.pools().iter().filter(|(_, slot)| slot.kind() == Kind::Paged) {
        let mut bytes = 0;
        for block in view.blocks().filter(|&it| view.pool_of(it) == pool) {
            let (this, region) = (&view[block], &view[view[block].region()]);
            if !this.state().is_backed() {
                continue;
            }
            let pages = region.page_ceiling(this.address())..this.end();
            let pages = pages.step_by(region.page_size() as usize);
            bytes += pages.filter(|&it| on_host(it, region.page_size())).count() as u64
                * region.page_size();
            let (is_marked, touches) =
                (is_spilled(view, this), touches_host(view, block, &on_host));
            let may_differ = view.spill().unspilling || this.state() == State::Returning;
            ensure(is_marked == touches || may_differ, "only spilled blocks lie on host pages")?;
            let is_end = is_marked && this.state() == State::Free;
            ensure(!is_end || view.whole_page_bytes(block) == 0, "no host page is wholly free")?;
        }
        ensure(bytes == slot.spilled(), "a pool counts its host pages")?;
        ensure(bytes == 0 || pool_may_spill(view, pool), "some pools never spill")?;
        total += bytes;
    }
    ensure(total == view.stats().spilled(), "statistics match the spilled pages")
}
