//! Requests that the hit cannot serve as they are, and the careful search of the free lists.

use super::settings::Fit;
use super::{BlockIx, Heap, Kind, ListIx, PoolIx, StreamIx, View, Window, ZoneIx, ZoneKey, lists};
use crate::Result;
use crate::platform::Storage;
use crate::tuning::FITS_TRIED;
use core::ops::Range;

/// A request that has been checked, and given a zone.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    pub(crate) size: u64,
    pub(crate) alignment: u64,
    pub(crate) stream: StreamIx,
    pub(crate) pool: PoolIx,
    pub(crate) kind: Kind,
    pub(crate) zone: ZoneIx,
    /// The stream's list in the zone.
    pub(crate) home: ListIx,
    /// It leaves the shared blocks to other streams.
    pub(crate) own_only: bool,
    /// Its zone's host list if it is spilling, and else `NIL`.
    pub(crate) host_list: ListIx,
}

impl Need {
    /// Opens the stream's list in the pool's zone for `key`.
    pub(crate) fn open<S: Storage>(
        heap: &mut Heap<S>,
        size: u64,
        stream: StreamIx,
        pool: PoolIx,
        key: ZoneKey,
    ) -> Result<Self> {
        let home = lists::open(heap, pool, key, stream)?;
        let (alignment, kind, zone) =
            (heap.settings.quantum(), heap[pool].kind(), heap[home].zone());
        Ok(Self {
            size,
            alignment,
            stream,
            pool,
            kind,
            zone,
            home,
            own_only: false,
            host_list: ListIx::NIL,
        })
    }

    /// The same request in another of its pool's zones.
    pub(crate) fn moved_to<S: Storage>(&self, heap: &mut Heap<S>, key: ZoneKey) -> Result<Self> {
        let home = lists::open(heap, self.pool, key, self.stream)?;
        Ok(Self { zone: heap[home].zone(), home, ..*self })
    }

    /// The lists that may serve it, the stream's own first.
    pub(crate) fn sources<S: Storage>(&self, view: View<'_, S>) -> [ListIx; 3] {
        let shared = if self.own_only { ListIx::NIL } else { view[self.home].shared() };
        [self.home, shared, self.host_list]
    }
}

/// Claims a free block for any request: aligned, in any pool, under any rule for splitting.
pub(crate) fn claim_cached<S: Storage>(heap: &mut Heap<S>, need: &Need) -> Result<Option<BlockIx>> {
    claim_preferring(heap, need, None)
}

/// The same, but from the policy's choice of block if that can serve it.
pub(crate) fn claim_preferring<S: Storage>(
    heap: &mut Heap<S>,
    need: &Need,
    choice: Option<BlockIx>,
) -> Result<Option<BlockIx>> {
    let view = heap.view();
    let found = (choice.filter(|&block| Window::is_free_for(view, block, need)))
        .and_then(|block| Some((block, part_for(view, block, need)?)))
        .or_else(|| need.sources(view).into_iter().find_map(|list| suitable(view, list, need)));
    let Some((block, part)) = found else { return Ok(None) };
    let cuts =
        u64::from(part.start > view[block].address()) + u64::from(part.end < view[block].end());
    heap.arena.require_slots(cuts)?;
    Ok(Some(heap.arena.carve(block, part)))
}

fn suitable<S: Storage>(
    view: View<'_, S>,
    list: ListIx,
    need: &Need,
) -> Option<(BlockIx, Range<u64>)> {
    candidates(view, list, need.size, need.alignment)
        .find_map(|block| Some((block, part_for(view, block, need)?)))
}

/// The free blocks that are tried, in order. The last is large enough wherever it lies.
#[inline]
pub(super) fn candidates<S: Storage>(
    view: View<'_, S>,
    list: ListIx,
    size: u64,
    alignment: u64,
) -> impl Iterator<Item = BlockIx> {
    let padded = size + alignment.saturating_sub(view.settings().quantum());
    let sure = move || view.arena().find(list, padded).map(|(block, _)| block);
    (view.arena().smallest_first(list, size).take(FITS_TRIED))
        .chain(core::iter::once_with(sure).flatten())
}

/// The range that it would take, by the rules for splitting.
fn part_for<S: Storage>(view: View<'_, S>, block: BlockIx, need: &Need) -> Option<Range<u64>> {
    let (slot, part) = (&view[block], view[block].aligned_part(need.size, need.alignment)?);
    let unsplit = view[need.pool].unsplit();
    // What alignment skips would be a second block in a region that is promised to one.
    let splits_page = need.kind == Kind::Dedicated && part.start != slot.address();
    if splits_page || (unsplit && slot.has_neighbours()) {
        return None;
    }
    match view.settings().fit(need.kind, unsplit, need.size, slot.end() - part.start)? {
        Fit::Split => Some(part),
        Fit::Whole => Some(part.start..slot.end()),
    }
}

/// Claims the start of a segment that was just taken for `need`. If it is badly aligned, it is
/// shared instead: no stream has used it, so it is idle, and can make room. Takes up to two slots
/// that the caller has checked for.
pub(crate) fn claim_fresh<S: Storage>(
    heap: &mut Heap<S>,
    block: BlockIx,
    need: &Need,
) -> Option<BlockIx> {
    let Some(mut part) = heap[block].aligned_part(need.size, need.alignment) else {
        heap.arena.move_free(block, heap[need.zone].shared(), 0);
        return None;
    };
    if need.size >= heap.settings.config().max_split_size || heap[need.pool].unsplit() {
        part.end = heap[block].end();
    }
    Some(heap.arena.carve(block, part))
}

/// A last resort: claims a free block that was set aside for requests of another size.
pub(crate) fn claim_from_other_zones<S: Storage>(
    heap: &mut Heap<S>,
    need: &Need,
) -> Result<Option<(BlockIx, Need)>> {
    let mut next = heap[need.pool].first_zone();
    while let Some(zone) = next.some() {
        next = heap[zone].next();
        if zone == need.zone || heap[zone].is_growable() {
            continue;
        }
        let Ok(other) = need.moved_to(heap, heap[zone].key()) else { continue };
        let other = Need { own_only: false, ..other };
        if let Some(block) = claim_cached(heap, &other)? {
            return Ok(Some((block, other)));
        }
    }
    Ok(None)
}

/// Whether that last resort would serve `need`, if the stream could have one more list.
pub(crate) fn lacks_only_a_list<S: Storage>(view: View<'_, S>, need: &Need) -> bool {
    let out_of_reach = |zone: ZoneIx| {
        !view[zone].is_growable()
            && view.list_of(zone, need.stream).is_none()
            && suitable(view, view[zone].shared(), need).is_some()
    };
    view.arena().require_lists(1).is_err() && view.pools().zones_of(need.pool).any(out_of_reach)
}
