//! Blocks that their backing gives out and takes back one by one, with no free list between.

use super::{BlockIx, Heap, ListIx, Need, RegionIx, State, StreamIx, View, holds};
use crate::Result;
use crate::platform::Storage;
use crate::tuning::{RETURNS_TRIED, UNSPLIT_WASTE_DIVISOR};
use core::ops::Range;

/// Adds a claimed block of no region, which starts at `start` in what the driver gave.
pub(crate) fn add_loose<S: Storage>(
    heap: &mut Heap<S>,
    home: ListIx,
    taken: Range<u64>,
    start: u64,
) -> Result<BlockIx> {
    heap.arena.require_slots(1)?;
    heap.pools.need_none_lost_in(&taken)?;
    let block = heap.arena.add(start..taken.end, RegionIx::NIL, home);
    heap.arena.set_padding(block, start - taken.start);
    heap.pools.add_backed(heap.view().pool_of(block), heap[block].size());
    Ok(block)
}

/// What the driver gave for a block of no region, if it is one.
pub(crate) fn loose_range<S: Storage>(view: View<'_, S>, block: BlockIx) -> Option<Range<u64>> {
    let slot = &view[block];
    let is_loose = slot.state() != State::Vacant && slot.region() == RegionIx::NIL;
    is_loose.then(|| slot.address() - slot.padding()..slot.end())
}

/// The driver has taken a claimed block of no region back, on `stream`.
pub(crate) fn remove_claimed<S: Storage>(heap: &mut Heap<S>, block: BlockIx, stream: StreamIx) {
    // Only a fence after the free shows that the driver can trim it.
    heap.timeline.note_free(stream);
    heap.pools.remove_backed(heap.view().pool_of(block), heap[block].size());
    heap.arena.remove(block);
}

pub(crate) fn remove_returning<S: Storage>(heap: &mut Heap<S>, block: BlockIx, stream: StreamIx) {
    holds::stop_waiting(heap, block);
    remove_claimed(heap, block, stream);
}

/// Where a free waits for the whole device, the block's own stream may have it again meanwhile.
/// Claims one of the latest that is of about the size.
pub(crate) fn claim_again<S: Storage>(heap: &mut Heap<S>, need: &Need) -> Option<BlockIx> {
    if !heap.timeline.awaits_all_streams() || need.stream == StreamIx::NIL {
        return None;
    }
    let room = heap.view().room_under_lowered_limit();
    let sizes = need.size..=room.min(need.size + need.size / UNSPLIT_WASTE_DIVISOR);
    let block = heap.arena.unchain_returning(RETURNS_TRIED, |slot| {
        slot.list() == need.home
            && sizes.contains(&slot.size())
            && slot.address().is_multiple_of(need.alignment)
    })?;
    holds::stop_waiting(heap, block);
    Some(block)
}

/// Makes a claimed page's addresses before `start` padding, and returns the rest.
pub(crate) fn pad<S: Storage>(heap: &mut Heap<S>, page: BlockIx, start: u64) -> Result<BlockIx> {
    let padding = start - heap[page].address();
    if padding == 0 {
        return Ok(page);
    }
    heap.arena.require_slots(1)?;
    let block = heap.arena.split(page, padding);
    heap.arena.make_padding(page, heap[heap[page].list()].shared());
    heap.stats.add_padding(padding);
    Ok(block)
}

/// Joins a returning block that no work uses to its padding, and returns the claimed page.
pub(crate) fn unpad<S: Storage>(heap: &mut Heap<S>, block: BlockIx) -> BlockIx {
    holds::stop_waiting(heap, block);
    let page = heap[heap[block].region()].first();
    if page != block {
        heap.stats.remove_padding(heap[page].size());
        heap.arena.absorb(page, block);
    }
    heap.arena.make_claimed(page, heap[heap[page].list()].shared(), 0);
    page
}

/// Sends back a claimed block that was never handed out.
pub(crate) fn return_unused<S: Storage>(heap: &mut Heap<S>, block: BlockIx) {
    let epoch = heap.timeline.note_free(heap.view().owner_of(block));
    holds::make_returning(heap, block, epoch);
    heap.stats.note_never_allocated(heap[block].size());
}

/// Whether some returning block could go back now.
pub(crate) fn any_due<S: Storage>(view: View<'_, S>) -> bool {
    view.arena().first_returning() != BlockIx::NIL
        && view.timeline().is_unused(StreamIx::NIL, view.arena().oldest_returning())
}

/// Takes the chain of returning blocks, unless none is due. Each then goes back, or is
/// [postponed](postpone).
pub(crate) fn take_all<S: Storage>(heap: &mut Heap<S>) -> BlockIx {
    if any_due(heap.view()) { heap.arena.take_returning() } else { BlockIx::NIL }
}

pub(crate) fn postpone<S: Storage>(heap: &mut Heap<S>, block: BlockIx) {
    heap.arena.chain_returning(block);
}
