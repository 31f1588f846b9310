//! Sums over all pools, and the sets of pools and zones that some work waits for. Every change to a
//! pool that bears on them goes through [`Pools::change`].

use super::{Kind, PoolSlot, Pools};
use crate::heap::index::{PoolIx, ZoneIx};
use crate::inspect::{Checked, ensure};
use crate::platform::Storage;
use crate::slot_set::SlotSet;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Totals {
    /// Bytes in blocks that have our own pages or segments behind them now.
    pub(crate) backed_on_device: u64,
    /// Bytes of the driver's stream-ordered pool that are not yet given back to it.
    pub(crate) in_ordered_blocks: u64,
    /// Bytes that are not live, in pools that lend no pages.
    pub(crate) idle_and_kept: u64,
    /// Live bytes in paused pools, which take none of the device's memory.
    pub(crate) live_and_paused: u64,
    /// What the paused pools will hold again.
    pub(crate) paused: u64,
    pub(super) released_pools: u64,
}

impl Totals {
    fn of(pool: &PoolSlot) -> Self {
        let when = |applies: bool, bytes: u64| if applies { bytes } else { 0 };
        let (is_ordered, idle) =
            (pool.kind() == Kind::Ordered, pool.backed.saturating_sub(pool.live_bytes));
        Self {
            backed_on_device: when(!pool.emptied && !is_ordered, pool.backed - pool.spilled),
            in_ordered_blocks: when(is_ordered, pool.backed),
            idle_and_kept: when(!pool.emptied && !pool.lends_pages(), idle),
            live_and_paused: when(pool.emptied, pool.live_bytes),
            paused: when(pool.emptied, pool.backed - pool.spilled),
            released_pools: pool.is_released().into(),
        }
    }

    fn replace(&mut self, old: Self, new: Self) {
        self.backed_on_device = self.backed_on_device - old.backed_on_device + new.backed_on_device;
        self.in_ordered_blocks =
            self.in_ordered_blocks - old.in_ordered_blocks + new.in_ordered_blocks;
        self.idle_and_kept = self.idle_and_kept - old.idle_and_kept + new.idle_and_kept;
        self.live_and_paused = self.live_and_paused - old.live_and_paused + new.live_and_paused;
        self.paused = self.paused - old.paused + new.paused;
        self.released_pools = self.released_pools - old.released_pools + new.released_pools;
    }
}

impl<S: Storage> Pools<S> {
    pub(crate) fn totals(&self) -> &Totals {
        &self.totals
    }

    /// Whether some pool is released, and still has its slot.
    pub(crate) fn draining(&self) -> bool {
        self.totals.released_pools > 0
    }

    /// The released pools that have nothing left, or a host buffer to give back.
    pub(crate) fn closing(&self) -> &SlotSet<S, PoolIx> {
        &self.closing
    }

    /// The zones that have a list with pages, in pools that are not pinned.
    pub(crate) fn lending_zones(&self) -> &SlotSet<S, ZoneIx> {
        &self.lending_zones
    }

    #[inline]
    pub(super) fn change(&mut self, pool: PoolIx, change: impl FnOnce(&mut PoolSlot)) {
        let slot = &mut self.pools[pool];
        let old = Totals::of(slot);
        change(slot);
        let new = Totals::of(slot);
        self.totals.replace(old, new);
        if old.released_pools + new.released_pools > 0 {
            self.update_sets(pool);
        }
    }

    pub(super) fn update_sets(&mut self, pool: PoolIx) {
        let [is_closing, awaits_replays] = self.waits_for(pool);
        self.closing.set(pool, is_closing);
        self.replaying.set(pool, awaits_replays);
    }

    fn waits_for(&self, pool: PoolIx) -> [bool; 2] {
        let slot = &self[pool];
        [slot.host_bytes > 0 || self.is_drained(pool), slot.graph]
            .map(|it| it && slot.is_released())
    }

    /// Adds wrapping differences.
    pub(in crate::heap) fn add_live(&mut self, zone: ZoneIx, blocks: u32, bytes: u64) {
        let slot = &mut self.zones[zone];
        slot.live_blocks = slot.live_blocks.wrapping_add(blocks);
        slot.live_bytes = slot.live_bytes.wrapping_add(bytes);
        let pool = slot.pool;
        self.change(pool, |slot| slot.live_bytes = slot.live_bytes.wrapping_add(bytes));
    }

    /// One of the zone's lists has come to have pages, or has none any more.
    pub(in crate::heap) fn count_list_with_pages(&mut self, zone: ZoneIx, has_pages: bool) {
        let count = &mut self.zones[zone].lists_with_pages;
        *count = if has_pages { *count + 1 } else { *count - 1 };
        let lends = *count > 0 && !self.pool_of(zone).pinned;
        self.lending_zones.set(zone, lends);
    }

    pub(super) fn check_totals(&self) -> Checked {
        let mut totals = Totals::default();
        for pool in self.indices() {
            totals.replace(Totals::default(), Totals::of(&self[pool]));
            let known = [&self.closing, &self.replaying].map(|set| set.contains(pool));
            ensure(known == self.waits_for(pool), "released pools are known")?;
            let live: u64 = self.zones_of(pool).map(|zone| self[zone].live_bytes).sum();
            ensure(live == self[pool].live_bytes, "a pool counts its live bytes")?;
        }
        ensure(totals == self.totals, "the totals are those of the pools")?;
        self.zones().try_for_each(|zone| {
            let (has_pages, listed) =
                (self[zone].lists_with_pages > 0, self.lending_zones.contains(zone));
            // A pool that a capture has just pinned leaves the set at the next tally.
            let is_right =
                if self.pool_of(zone).pinned { has_pages || !listed } else { has_pages == listed };
            ensure(is_right, "zones that can lend pages are known")
        })
    }
}
