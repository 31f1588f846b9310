//! The arena's own invariants.

use super::tlsf::bin_of;
use super::{Arena, State};
use crate::heap::index::{BlockIx, ListIx, ZoneIx};
use crate::inspect::{Checked, ensure};
use crate::platform::Storage;

pub(in crate::heap) fn check<S: Storage>(arena: &Arena<S>) -> Checked {
    let lists = || arena.lists().filter(|&list| arena[list].zone() != ZoneIx::NIL);
    lists().try_for_each(|list| check_list(arena, list))?;
    for (block, this) in arena.blocks.iter().filter(|(_, it)| it.state != State::Vacant) {
        let Some(right) = this.after.some().map(|after| &arena[after]) else { continue };
        ensure(right.address == this.end() && right.size > 0, "blocks tile their region")?;
        ensure((right.before, right.region) == (block, this.region), "neighbours agree")?;
        let linked = matches!(this.state, State::Free | State::Hole);
        let alike = (right.state, right.list) == (this.state, this.list);
        ensure(!(linked && alike), "neighbours of one owner are merged")?;
    }
    let count = |state| arena.in_state(state).count();
    let linked: usize = lists().map(|list| arena.smallest_first(list, 0).count()).sum();
    ensure(linked == count(State::Free) + count(State::Hole), "free blocks are on lists")?;
    let stale = || arena.chain(arena.first_stale);
    ensure(stale().count() == count(State::Stale), "stale blocks are chained")?;
    let stale_bytes: u64 = stale().map(|block| arena[block].size).sum();
    ensure(stale_bytes == arena.stale_bytes, "stale bytes are counted")?;
    ensure(arena.quick_blocks().count() == count(State::Quick), "quick blocks are chained")?;
    let returning = arena.chain(arena.first_returning).count();
    ensure(returning == count(State::Returning), "returning blocks are chained")?;
    let indexed = |block: BlockIx| arena.indexed(arena[block].address) == Some(block);
    let complete = !arena.index.is_on() || arena.in_state(State::Live).all(indexed);
    ensure(complete, "live blocks are indexed")?;
    ensure(arena.slots_in_reserve <= arena.blocks.available(), "the reserve is intact")
}

fn check_list<S: Storage>(arena: &Arena<S>, list: ListIx) -> Checked {
    let slot = &arena[list];
    for bin in 0..arena.bins as usize {
        let head = arena.head(list, bin);
        ensure(slot.is_occupied(bin) == (head != BlockIx::NIL), "bitmaps match the bins")?;
        let mut previous = BlockIx::NIL;
        for block in arena.chain(head) {
            let this = &arena[block];
            ensure(this.list == list, "a list holds its own")?;
            ensure(bin_of(this.size) == bin && this.previous == previous, "bins are linked")?;
            previous = block;
        }
    }
    let of = |state| arena.in_state(state).filter(move |&block| arena[block].list == list);
    let live_bytes: u64 = of(State::Live).map(|block| arena[block].size).sum();
    let live = (of(State::Live).count(), live_bytes);
    ensure(live == (slot.live_blocks as usize, slot.live_bytes), "a list counts its live blocks")?;
    let pending = of(State::Pending).count() + of(State::Returning).count();
    ensure(pending == slot.pending_blocks as usize, "a list counts its pending blocks")
}
