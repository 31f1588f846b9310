//! The invariant checker. It runs under both locks, so no miss is half done.

use super::shelves::ShelfIx;
use super::{BlockIx, Heap, Kind, Phase, PoolIx, RegionIx, State, StreamIx, ZoneIx, bin_of};
use crate::Address;
use crate::inspect::Corruption;
use crate::platform::Storage;
use core::iter::successors;

pub(crate) type Checked = Result<(), Corruption>;

pub(crate) fn ensure(holds: bool, invariant: &'static str) -> Checked {
    if holds { Ok(()) } else { Err(Corruption(invariant)) }
}

impl<S: Storage> Heap<S> {
    pub(crate) fn check(&self) -> Checked {
        let mut regions = self.regions.iter().filter(|(_, slot)| slot.zone != ZoneIx::NIL);
        regions.try_for_each(|(region, _)| self.check_region(region))?;
        let mut shelves = self.shelves.iter().filter(|(_, slot)| slot.zone != ZoneIx::NIL);
        shelves.try_for_each(|(shelf, _)| self.check_shelf(shelf))?;
        let mut pools = self.pools.iter().filter(|(_, slot)| slot.phase != Phase::Vacant);
        pools.try_for_each(|(pool, _)| self.check_pool(pool))?;
        self.streams.indices().try_for_each(|stream| self.check_stream(stream))?;
        self.check_lists()?;
        self.check_totals()
    }

    fn in_state(&self, state: State) -> impl Iterator<Item = BlockIx> {
        self.blocks.iter().filter(move |(_, slot)| slot.state == state).map(|(block, _)| block)
    }

    fn check_region(&self, region: RegionIx) -> Checked {
        let slot = &self.regions[region];
        let (mut before, mut end) = (BlockIx::NIL, slot.start);
        for block in self.rightwards(slot.first) {
            let (this, left) = (&self.blocks[block], &self.blocks[before]);
            ensure(this.address == end && this.size > 0, "blocks tile their region")?;
            ensure(this.before == before && this.region == region, "neighbours agree")?;
            ensure(self.zone_of(block) == slot.zone, "a block's shelf is in its region's zone")?;
            ensure(this.size.is_multiple_of(self.policy.quantum), "sizes are whole quanta")?;
            let shelved = matches!(this.state, State::Free | State::Hole);
            let alike = (left.state, left.shelf) == (this.state, this.shelf);
            ensure(!(shelved && alike), "neighbours of one owner are merged")?;
            let may_stay_claimed = slot.page_size == 0 || self.kind_of(slot.zone) == Kind::Guarded;
            let settled = match this.state {
                State::Vacant | State::Filling => false,
                State::Claimed => may_stay_claimed && before == BlockIx::NIL,
                _ => true,
            };
            ensure(settled, "no claim outlives its miss")?;
            if !this.state.is_backed() {
                ensure(slot.page_size != 0, "only paged regions have holes")?;
                let whole = self.whole_pages(block) == (this.address..this.end());
                ensure(whole, "holes are whole pages")?;
            }
            (before, end) = (block, this.end());
        }
        ensure(slot.base <= slot.start && end <= slot.base + slot.bytes, "blocks stay in bounds")
    }

    fn check_shelf(&self, shelf: ShelfIx) -> Checked {
        let slot = &self.shelves[shelf];
        let state = if self.zones[slot.zone].holes == shelf { State::Hole } else { State::Free };
        for bin in 0..self.bins as usize {
            let head = self.head(shelf, bin);
            ensure(slot.is_occupied(bin) == (head != BlockIx::NIL), "bitmaps match the bins")?;
            let mut previous = BlockIx::NIL;
            for block in self.list(head) {
                let this = &self.blocks[block];
                ensure((this.state, this.shelf) == (state, shelf), "a shelf holds its own")?;
                ensure(bin_of(this.size) == bin && this.previous == previous, "bins are linked")?;
                let epochs = slot.oldest_epoch..=self.streams[slot.owner].last_free;
                let dated = slot.owner == StreamIx::NIL || epochs.contains(&this.mark);
                let shared = shelf == slot.common && !self.pools[self.zones[slot.zone].pool].graph;
                ensure(!shared || self.is_finished(block), "no work uses a common block")?;
                ensure(dated, "a free block's epoch is one of its owner's")?;
                previous = block;
            }
        }
        let of =
            |state| self.in_state(state).filter(move |&block| self.blocks[block].shelf == shelf);
        let live_bytes: u64 = of(State::Live).map(|block| self.blocks[block].size).sum();
        let live = (of(State::Live).count(), live_bytes);
        ensure(live == (slot.live as usize, slot.live_bytes), "a shelf counts its live blocks")?;
        let parked = of(State::Pending).count() + of(State::Returning).count();
        ensure(parked == slot.parked as usize, "a shelf counts its pending blocks")?;
        let owned = slot.owner == StreamIx::NIL || self.streams[slot.owner].epoch != 0;
        ensure(owned, "a shelf's owner exists")
    }

    fn check_pool(&self, pool: PoolIx) -> Checked {
        let backed = self.blocks.iter().filter(|&(block, slot)| {
            slot.state.is_backed() && self.zones[self.zone_of(block)].pool == pool
        });
        let slot = &self.pools[pool];
        let bytes: u64 = backed.map(|(_, slot)| slot.size).sum();
        ensure(bytes == slot.backed, "a pool counts its memory")?;
        ensure(
            (slot.references == 0) == (slot.phase == Phase::Released),
            "references keep a pool",
        )?;
        self.zones_of(pool).try_for_each(|zone| {
            let regions = self.regions.iter().filter(|(_, region)| region.zone == zone).count();
            ensure(regions == self.zones[zone].regions as usize, "a zone counts its regions")
        })
    }

    fn check_stream(&self, stream: StreamIx) -> Checked {
        let slot = &self.streams[stream];
        ensure(slot.fences().is_sorted_by_key(|fence| fence.epoch), "fences are in epoch order")?;
        let open = slot.stamp == 0 || slot.finished < slot.epoch;
        ensure(open, "an open epoch has not finished")?;
        let mut epoch = 0;
        for hold in successors(slot.first_hold.some(), |&hold| self.holds[hold].next.some()) {
            let hold = &self.holds[hold];
            ensure(hold.stream == stream && hold.epoch >= epoch, "holds queue in epoch order")?;
            ensure(self.blocks[hold.block].state == State::Pending, "queued holds are pending")?;
            epoch = hold.epoch;
        }
        Ok(())
    }

    fn check_lists(&self) -> Checked {
        let count = |state| self.in_state(state).count();
        let shelves = self.shelves.iter().filter(|(_, slot)| slot.zone != ZoneIx::NIL);
        let shelved: usize = shelves.map(|(shelf, _)| self.smallest_first(shelf, 0).count()).sum();
        ensure(shelved == count(State::Free) + count(State::Hole), "free blocks are shelved")?;
        ensure(self.list(self.stale).count() == count(State::Stale), "old addresses are listed")?;
        ensure(self.recent_blocks().count() == count(State::Recent), "unmerged blocks are listed")?;
        let returning = self.list(self.returning).count();
        ensure(returning == count(State::Returning), "returning blocks are listed")?;
        let in_use = self.blocks.in_use() as usize;
        ensure(self.all_blocks().count() == in_use, "no block slot is lost")?;
        let held = self.in_state(State::Live).chain(self.in_state(State::Pending));
        let holds: usize = held.map(|block| self.holds_of(block).count()).sum();
        let users = self.regions.iter().map(|(_, region)| self.siblings(region.users).count());
        let holds = holds + users.sum::<usize>();
        ensure(holds == self.holds.in_use() as usize, "every hold belongs to a block")?;
        let indexed = |block| self.indexed(Address(self.blocks[block].address)) == Some(block);
        let complete = !self.is_indexing() || self.in_state(State::Live).all(indexed);
        ensure(complete, "live blocks are indexed")
    }

    fn check_totals(&self) -> Checked {
        let stats = self.tally.stats();
        let sum = |state, field: fn(&super::BlockSlot) -> u64| -> u64 {
            self.in_state(state).map(|block| field(&self.blocks[block])).sum()
        };
        let live =
            [|_: &_| 1, |slot: &super::BlockSlot| slot.size, |slot: &super::BlockSlot| slot.mark]
                .map(|field| sum(State::Live, field));
        let counted = [stats.allocation, stats.allocated_bytes, stats.requested_bytes];
        ensure(live == counted.map(|gauge| gauge.all.current), "statistics match live blocks")?;
        let pending =
            sum(State::Pending, |slot| slot.size) + sum(State::Returning, |slot| slot.size);
        ensure(pending == stats.pending_bytes, "statistics match pending blocks")?;
        let held =
            self.pools.iter().filter(|(_, pool)| !pool.emptied && pool.kind != Kind::Ordered);
        let backed: u64 = held.map(|(_, pool)| pool.backed).sum();
        ensure(backed <= self.tally.reserved(), "no page backs two blocks")?;
        let mut pages = 0;
        for (region, slot) in self.regions.iter().filter(|(_, slot)| slot.page_size != 0) {
            let mut from = 0;
            while let Some(run) = self.next_backed_run(region, from) {
                pages += (run.end - run.start) / slot.page_size;
                from = run.end;
            }
        }
        ensure(u64::from(self.earmarked) == 2 * pages, "two block slots a page are in reserve")?;
        ensure(self.earmarked <= self.blocks.available(), "the reserve is intact")
    }
}
