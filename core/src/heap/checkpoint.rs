//! Putting a graph pool's live blocks back as a checkpoint lists them.

use super::{BlockIx, Heap, Kind, ListIx, PoolIx, RegionIx, State, StreamIx, View, holds, lists};
use crate::inspect::BlockInfo;
use crate::platform::Storage;
use crate::{Address, Error, Feature, Result};

/// Checks everything before it changes anything. `wanted` is in address order.
pub(crate) fn restore<S: Storage>(
    heap: &mut Heap<S>,
    pool: PoolIx,
    wanted: &[BlockInfo],
) -> Result<()> {
    heap.pools.require_active(pool)?;
    if !heap[pool].graph() {
        return Err(Error::Unsupported(Feature::Graphs));
    }
    if heap.view().is_leased(pool) {
        return Err(Error::PoolBusy);
    }
    let mut end = 0;
    for info in wanted {
        let region = region_for(heap.view(), pool, info).filter(|_| info.address.0 >= end);
        home_for(heap, region.ok_or(Error::BadCheckpoint(info.address))?, info)?;
        end = info.address.0 + info.size;
    }
    heap.arena.require_slots(2 * wanted.len() as u64)?;
    let view = heap.view();
    if let Some(sealed) =
        view.blocks().find(|&it| goes(view, it, pool, wanted) && view[it].is_sealed())
    {
        return Err(Error::Sealed(Address(view[sealed].address())));
    }

    for block in heap.arena.indices() {
        if goes(heap.view(), block, pool, wanted) {
            let _ = heap.free(block);
        }
    }
    // Reviving carves up free blocks, so those just freed must be on their lists. The caller orders
    // the replays that use the pool, so holds cannot keep its addresses.
    heap.arena.merge_quick();
    holds::end_all_in(heap, pool);
    wanted.iter().try_for_each(|info| revive(heap, info))
}

/// Whether a block is live in the pool, and not in the checkpoint.
fn goes<S: Storage>(view: View<'_, S>, block: BlockIx, pool: PoolIx, wanted: &[BlockInfo]) -> bool {
    let slot = &view[block];
    let is_listed = || {
        let at = wanted.binary_search_by_key(&slot.address(), |info| info.address.0);
        at.is_ok_and(|at| {
            (wanted[at].size, wanted[at].requested) == (slot.size(), slot.requested())
        })
    };
    slot.state() == State::Live
        && view.pool_of(block) == pool
        && !view.is_growable(block)
        && !is_listed()
}

/// The region in which a checkpoint's block could be live again.
fn region_for<S: Storage>(view: View<'_, S>, pool: PoolIx, info: &BlockInfo) -> Option<RegionIx> {
    let (start, end) = (info.address.0, info.address.0.checked_add(info.size)?);
    let region = view.pools().region_around(start)?;
    let (zone, run) = (&view[view[region].zone()], view.next_backed_run(region, start)?);
    let fits = zone.pool() == pool
        && !zone.is_growable()
        && (start | end).is_multiple_of(view.settings().quantum())
        && info.requested.max(1) <= info.size
        && run.start == start
        && end <= run.end
        && (view[pool].kind() != Kind::Dedicated || info.size == view[region].page_size());
    fits.then_some(region)
}

fn home_for<S: Storage>(heap: &mut Heap<S>, region: RegionIx, info: &BlockInfo) -> Result<ListIx> {
    let zone = heap[heap[region].zone()];
    let stream = info.stream.and_then(|id| heap.timeline.find(id).ok()).unwrap_or_default();
    if stream == StreamIx::NIL && heap.timeline.awaits_all_streams() {
        return lists::open_ownerless(heap, heap[region].zone());
    }
    lists::open(heap, zone.pool(), zone.key(), stream)
}

fn revive<S: Storage>(heap: &mut Heap<S>, info: &BlockInfo) -> Result<()> {
    let missing = Error::BadCheckpoint(info.address);
    let (start, end) = (info.address.0, info.address.0 + info.size);
    let region = heap.pools.region_around(start).ok_or(missing.clone())?;
    let block = heap.view().blocks_in(region).find(|&block| heap[block].contains(start));
    let block = block.ok_or(missing)?;
    if heap[block].state() == State::Live {
        heap.arena.set_tag(block, info.tag);
        return Ok(());
    }
    let home = home_for(heap, region, info)?;
    let block = heap.arena.carve(block, start..end.min(heap[block].end()));
    while heap[block].end() < end {
        let next = heap[block].after();
        let part = heap.arena.carve(next, heap[next].address()..end.min(heap[next].end()));
        heap.arena.absorb(block, part);
    }
    heap.deliver(block, home, info.requested, info.tag);
    Ok(())
}
