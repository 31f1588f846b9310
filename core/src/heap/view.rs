//! Questions about the heap that take more than one of its parts to answer.

use super::arena::Arena;
use super::index::HoldIx;
use super::pools::Pools;
use super::settings::Settings;
use super::stats::Statistics;
use super::timeline::Timeline;
use super::{BlockIx, BlockSlot, FreeList, Heap, HoldSlot, ListIx, PoolIx, PoolSlot, RegionIx};
use super::{RegionSlot, State, StreamIx, StreamSlot, ZoneIx, ZoneSlot};
use crate::config::CrossStream;
use crate::platform::Storage;
use crate::table::readable;
use crate::tuning::STALE_BOUND;
use core::ops::Range;

/// The heap, for reading. Indexing it gives a block, list, stream, pool, zone or region.
pub struct View<'a, S: Storage> {
    heap: &'a Heap<S>,
}

impl<S: Storage> Clone for View<'_, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Storage> Copy for View<'_, S> {}

impl<S: Storage> Heap<S> {
    #[inline(always)]
    pub(crate) fn view(&self) -> View<'_, S> {
        View { heap: self }
    }
}

readable!(View<'_, S> {
    BlockIx => heap: BlockSlot,
    ListIx => heap: FreeList,
    StreamIx => heap: StreamSlot,
    HoldIx => heap: HoldSlot,
    PoolIx => heap: PoolSlot,
    ZoneIx => heap: ZoneSlot,
    RegionIx => heap: RegionSlot,
});

/// The parts, and the totals.
impl<'a, S: Storage> View<'a, S> {
    pub(crate) fn arena(self) -> &'a Arena<S> {
        &self.heap.arena
    }

    pub(crate) fn timeline(self) -> &'a Timeline<S> {
        &self.heap.timeline
    }

    pub(crate) fn pools(self) -> &'a Pools<S> {
        &self.heap.pools
    }

    pub(crate) fn stats(self) -> &'a Statistics<S> {
        &self.heap.stats
    }

    pub(crate) fn settings(self) -> &'a Settings {
        &self.heap.settings
    }

    pub(crate) fn spill(self) -> &'a super::spill::Spill {
        &self.heap.spill
    }

    pub(crate) fn giants_are_apart(self) -> bool {
        self.heap.giants_are_apart
    }

    /// The page sizes of the settings: the small one, and the large one.
    pub fn page_sizes(self) -> [u64; 2] {
        [self.settings().small_page(), self.settings().large_page()]
    }

    /// Whether a zone of pages could have this key.
    pub(crate) fn is_sound(self, key: super::ZoneKey) -> bool {
        key.class != super::ZoneKey::GROWABLE
            && key.page_size.is_power_of_two()
            && key.page_size >= self.settings().smallest_page()
    }

    pub(crate) fn above_floor(self) -> u64 {
        self.stats().reserved().saturating_sub(self.settings().floor())
    }

    /// A paused pool's blocks are live, but take no memory; nor do spilled ones take all of theirs.
    pub(crate) fn live_on_device(self) -> u64 {
        let spilled = if self.stats().spilled() > 0 { super::spill::live_on_host(self) } else { 0 };
        self.stats().live_bytes() - self.pools().totals().live_and_paused - spilled
    }

    /// How many more bytes may be live under a limit that was lowered, even if they are cached.
    pub(crate) fn room_under_lowered_limit(self) -> u64 {
        match self.heap.over_limit {
            true => self.settings().limit().saturating_sub(self.live_on_device()),
            false => u64::MAX,
        }
    }

    /// What the driver's stream-ordered pool holds that is in none of our blocks.
    pub(crate) fn idle_in_driver_pool(self) -> u64 {
        match self.stats().in_driver_pool() {
            0 => 0,
            held => held.saturating_sub(self.pools().totals().in_ordered_blocks),
        }
    }

    /// Old addresses pile up behind a stream that stands still, or where unmapping is put off.
    pub(crate) fn has_much_stale(self) -> bool {
        self.arena().stale_bytes() / STALE_BOUND > self.stats().peak_in_use()
    }

    /// An unmap that waits for the device would break a capture, or wait for a collective.
    pub(crate) fn may_unmap(self) -> bool {
        self.settings().unmaps_freely()
            || (!self.pools().is_capturing() && self.timeline().may_wait_for_every_stream())
    }
}

/// Blocks.
impl<'a, S: Storage> View<'a, S> {
    /// Every block, in any state, and in no order.
    pub fn blocks(self) -> impl Iterator<Item = BlockIx> + use<'a, S> {
        self.arena().indices().filter(move |&block| self[block].state() != State::Vacant)
    }

    pub(crate) fn zone_of(self, block: BlockIx) -> ZoneIx {
        self[self[block].list()].zone()
    }

    pub(crate) fn pool_of(self, block: BlockIx) -> PoolIx {
        self[self.zone_of(block)].pool()
    }

    pub(crate) fn owner_of(self, block: BlockIx) -> StreamIx {
        self[self[block].list()].owner()
    }

    pub(crate) fn is_growable(self, block: BlockIx) -> bool {
        self[self.zone_of(block)].is_growable()
    }

    pub(crate) fn holds_of(self, block: BlockIx) -> impl Iterator<Item = HoldIx> + use<'a, S> {
        self.timeline().siblings(self[block].first_hold())
    }

    /// Whether no queued work can be using a block that is not live.
    pub(crate) fn is_finished(self, block: BlockIx) -> bool {
        self.timeline().is_unused(self.owner_of(block), self[block].epoch())
    }

    /// Whether a block may go back to the device now. Under `cross_stream:never` only shared ones
    /// may, so that timing decides nothing.
    pub(crate) fn is_idle(self, block: BlockIx) -> bool {
        let stays = self.settings().cross_stream() == CrossStream::Never
            && self.is_private(self[block].list());
        self[block].state() == State::Free && self.is_finished(block) && !stays
    }

    /// The pages that lie wholly inside a block of a paged region.
    pub(crate) fn whole_pages(self, block: BlockIx) -> Range<u64> {
        self[self[block].region()].whole_pages(self[block].range())
    }

    pub(crate) fn whole_page_bytes(self, block: BlockIx) -> u64 {
        let pages = self.whole_pages(block);
        pages.end - pages.start
    }
}

/// Lists, zones, regions and pools.
impl<'a, S: Storage> View<'a, S> {
    /// The zone's lists of free blocks, the shared one first.
    pub(crate) fn lists_of(self, zone: ZoneIx) -> impl Iterator<Item = ListIx> + use<'a, S> {
        self.arena().lists_from(self[zone].shared())
    }

    /// The list of `owner`; for nobody, the shared one.
    pub(crate) fn list_of(self, zone: ZoneIx, owner: StreamIx) -> Option<ListIx> {
        match owner.some() {
            Some(owner) => self.arena().owned_list(zone, owner),
            None => self[zone].shared().some(),
        }
    }

    /// The zone's lists whose owners may still be using what they freed.
    pub(crate) fn lists_behind(self, zone: ZoneIx) -> impl Iterator<Item = ListIx> + use<'a, S> {
        (self.timeline().busy().iter().filter(move |&stream| self[stream].is_behind()))
            .filter_map(move |stream| self.list_of(zone, stream))
    }

    /// The lists that a stream may take from: its own, and then the shared one.
    pub(crate) fn lists_for(
        self,
        zone: ZoneIx,
        stream: StreamIx,
    ) -> impl Iterator<Item = ListIx> + use<S> {
        let own = stream.some().and_then(|stream| self.list_of(zone, stream));
        own.into_iter().chain([self[zone].shared()])
    }

    /// Whether this is a stream's list, even if the stream is gone.
    pub(crate) fn is_private(self, list: ListIx) -> bool {
        let zone = &self[self[list].zone()];
        zone.pool() != PoolIx::NIL
            && ![zone.shared(), zone.holes(), zone.host_list()].contains(&list)
    }

    pub(crate) fn live_in(self, pool: PoolIx) -> u64 {
        self[pool].live_bytes()
    }

    /// Whether the timing of streams must not affect where the pool's blocks go: while a graph is
    /// captured into it, or because ranks must agree on its offsets.
    pub(crate) fn keeps_blocks_in_place(self, pool: PoolIx) -> bool {
        let slot = &self[pool];
        let deterministic = slot.pinned()
            && !slot.kind().returns_each_block()
            && self.settings().cross_stream() == CrossStream::Never;
        slot.is_capturing() || (deterministic && !slot.is_released())
    }

    /// Whether neither a setting nor the pool keeps any of its segments whole.
    pub(crate) fn splits_freely(self, pool: PoolIx) -> bool {
        self.settings().config().max_split_size == u64::MAX && !self[pool].unsplit()
    }

    pub(crate) fn is_leased(self, pool: PoolIx) -> bool {
        self.timeline().leased_blocks().any(|block| self.pool_of(block) == pool)
    }

    /// A region's blocks, in address order.
    pub(crate) fn blocks_in(self, region: RegionIx) -> impl Iterator<Item = BlockIx> + use<'a, S> {
        self.arena().rightwards(self[region].first())
    }

    /// Whether a region is one hole, and no growable buffer.
    pub(crate) fn is_empty(self, region: RegionIx) -> bool {
        let first = &self[self[region].first()];
        first.state() == State::Hole && first.after() == BlockIx::NIL && !self[region].is_buffer()
    }
}
