//! All the bookkeeping, with no device call. The fast lock guards it.
//!
//! Four parts own the state, and know nothing of each other: the [arena](arena), the
//! [timeline](timeline), the [pools](pools) and the [statistics](stats). A change that touches one
//! part alone is that part's method. One that touches several is made here, or in a module below,
//! and the methods that it needs are visible nowhere else. Whoever only reads takes a [`View`].

mod arena;
mod index;
mod octave;
mod pools;
mod settings;

mod stats;
mod timeline;

// Each of these uses only those before it.
mod view;

pub(crate) mod survey;
mod tally;

pub(crate) mod holds;

pub(crate) mod lists;

pub(crate) mod blocks;
pub(crate) mod handover;
pub(crate) mod hits;
pub(crate) mod need;
pub(crate) mod regions;
pub(crate) mod returns;
pub(crate) mod spill;
mod window;

pub(crate) mod claim;
pub(crate) mod idle;
pub(crate) mod lifetimes;
pub(crate) mod progress;

pub(crate) mod growable;
pub(crate) mod headroom;
pub(crate) mod leases;
pub(crate) mod listing;
pub(crate) mod pause;
pub(crate) mod report;
pub(crate) mod trimmable;

pub(crate) mod check;
pub(crate) mod checkpoint;
pub(crate) mod out_of_memory;

pub(crate) use arena::{BlockSlot, FreeList, SavedSlot, State, bins_up_to, saved_slots};
pub use handover::Handover;
pub use index::{BlockIx, ListIx, PoolIx, RegionIx, StreamIx, ZoneIx};
pub use need::Need;
pub use pools::ZoneKey;
pub(crate) use pools::{HitZones, hit_zone_slots};
pub(crate) use pools::{Kind, Occupant, Phase, PoolSlot, RegionSlot, ZoneSlot};
pub(crate) use settings::{DeviceFacts, scale};

pub(crate) use stats::{Count, EventSlot};
pub(crate) use timeline::{DEVICE, Fence, HoldSlot, LAST_EPOCH, StreamSlot};
pub use view::View;
pub use window::Window;

use crate::config::CrossStream;
use crate::ids::fresh_stamp;
use crate::inspect::{Event, EventKind};
use crate::platform::Storage;
use crate::table::{getters, readable};
use crate::{Address, Capacity, Config, Error, Result, Tag};
use arena::Arena;
use core::num::NonZeroU64;
use core::ops::Range;
use index::HoldIx;
use pools::Pools;
use settings::Settings;
use spill::Spill;
use stats::Statistics;
use timeline::Timeline;

pub(crate) struct Heap<S: Storage> {
    arena: Arena<S>,
    timeline: Timeline<S>,
    pools: Pools<S>,
    stats: Statistics<S>,
    settings: Settings,
    spill: Spill,
    /// Tells this allocator's handles from another's.
    stamp: NonZeroU64,
    is_surveyed: bool,
    /// That, or the history is on, or frees are dated for collection.
    watches_frees: bool,
    /// The largest request that a hit serves with no more ado: none, during a survey.
    largest_hit: u64,
    /// A hit takes only its stream's own blocks, so that the policy is asked about shared ones.
    hits_skip_shared: bool,
    /// Giant plain segments have been kept apart since the last trim.
    giants_are_apart: bool,
    /// The limit was lowered under what is held, which has not come down to it yet.
    over_limit: bool,
    lost: bool,
    /// Driver calls under way that wait for the whole device, and so would break a capture.
    device_waits: u32,
    /// Plain segments that a thread has claimed to give back, and can serve nobody meanwhile.
    segments_leaving: u32,
}

readable!(Heap<S> {
    BlockIx => arena: BlockSlot,
    ListIx => arena: FreeList,
    StreamIx => timeline: StreamSlot,
    HoldIx => timeline: HoldSlot,
    PoolIx => pools: PoolSlot,
    ZoneIx => pools: ZoneSlot,
    RegionIx => pools: RegionSlot,
});

impl<S: Storage> Heap<S> {
    pub(crate) fn new(
        config: &Config,
        device: DeviceFacts,
        capacity: &Capacity,
        storage: &mut S,
    ) -> Result<Self> {
        let awaits_all_streams = config.cross_stream == CrossStream::AllFinished;
        Ok(Self {
            arena: Arena::new(storage, capacity)?,
            timeline: Timeline::new(storage, capacity, awaits_all_streams)?,
            pools: Pools::new(storage, capacity)?,
            stats: Statistics::new(storage, capacity.history)?,
            settings: Settings::new(config, device, capacity.largest())?,
            spill: Spill::default(),
            stamp: NonZeroU64::MIN.saturating_add(fresh_stamp().into()),
            watches_frees: config.garbage_collection_threshold.is_some(),
            is_surveyed: false,
            giants_are_apart: false,
            largest_hit: capacity.largest(),
            hits_skip_shared: false,
            over_limit: false,
            lost: false,
            device_waits: 0,
            segments_leaving: 0,
        })
    }

    getters!(is_surveyed: bool, device_waits: u32, segments_leaving: u32);

    pub(crate) fn arena(&self) -> &Arena<S> {
        &self.arena
    }

    pub(crate) fn timeline(&self) -> &Timeline<S> {
        &self.timeline
    }

    pub(crate) fn pools(&self) -> &Pools<S> {
        &self.pools
    }

    pub(crate) fn stats(&self) -> &Statistics<S> {
        &self.stats
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(crate) fn spill(&self) -> &Spill {
        &self.spill
    }

    pub(crate) fn spill_mut(&mut self) -> &mut Spill {
        &mut self.spill
    }

    pub(crate) fn timeline_mut(&mut self) -> &mut Timeline<S> {
        &mut self.timeline
    }

    pub(crate) fn pools_mut(&mut self) -> &mut Pools<S> {
        &mut self.pools
    }

    pub(crate) fn stats_mut(&mut self) -> &mut Statistics<S> {
        &mut self.stats
    }

    /// Whatever looks for free memory, but for a hit, does this first. It merges up to `most` quick
    /// blocks, and returns false if more are left, or if a survey is under way.
    #[inline(always)]
    pub(crate) fn settle(&mut self, most: u32) -> bool {
        !(self.is_surveyed | self.arena.has_quick_blocks() | self.arena.has_changed_lists())
            || self.merge_and_tally(most)
    }

    #[inline(never)]
    fn merge_and_tally(&mut self, most: u32) -> bool {
        let is_merged = !self.is_surveyed && self.arena.merge_quick(most);
        self.tally();
        is_merged
    }

    pub(crate) fn usable(&self) -> Result<()> {
        if self.lost { Err(Error::DeviceLost) } else { Ok(()) }
    }

    pub(crate) fn lose_device(&mut self) {
        self.lost = true;
        self.timeline.forget_hit_lists();
    }

    pub(crate) fn begin_device_wait(&mut self) {
        self.device_waits += 1;
    }

    pub(crate) fn end_device_wait(&mut self) {
        self.device_waits -= 1;
    }

    pub(crate) fn set_hits_skip_shared(&mut self, skip: bool) {
        self.hits_skip_shared = skip;
    }

    fn log(&mut self, kind: EventKind, range: Range<u64>, stream: StreamIx, tag: Tag) {
        if self.stats.is_recording() {
            let (address, size) = (Address(range.start), range.end - range.start);
            let stream = self.timeline.id_of(stream);
            self.stats.record(Event { kind, address, size, stream, tag });
        }
    }

    #[cold]
    fn log_live_block(&mut self, kind: EventKind, block: BlockIx, stream: StreamIx) {
        let slot = self[block];
        self.log(kind, slot.address()..slot.address() + slot.requested(), stream, slot.tag());
    }
}

/// Changing settings.
impl<S: Storage> Heap<S> {
    pub(crate) fn record_history(&mut self, on: bool) {
        self.stats.set_recording(on);
        self.update_watch();
    }

    fn update_watch(&mut self) {
        let collects = self.settings.config().garbage_collection_threshold.is_some();
        self.watches_frees = collects || self.stats.is_recording() || self.is_surveyed;
        self.largest_hit = if self.is_surveyed { 0 } else { self.settings.largest() };
    }

    pub(crate) fn set_floor(&mut self, bytes: u64) {
        self.settings.set_floor(bytes);
    }

    pub(crate) fn set_limit(&mut self, limit: crate::config::Limit) -> Result<()> {
        self.settings.set_limit(limit)?;
        self.over_limit = true;
        self.timeline.forget_hit_lists();
        Ok(())
    }

    /// What must still go back for a lowered limit to hold. Once nothing must, hits resume.
    pub(crate) fn excess_over_limit(&mut self) -> u64 {
        let excess = self.stats.reserved().saturating_sub(self.settings.limit());
        self.over_limit &= excess > 0;
        if self.over_limit { excess } else { 0 }
    }

    pub(crate) fn set_giants_are_apart(&mut self, are_apart: bool) {
        self.giants_are_apart = are_apart;
    }

    pub(crate) fn reconfigure(&mut self, text: &str) -> Result<()> {
        let old_oversize = self.settings.config().max_split_size;
        self.settings.reconfigure(text)?;
        // A hit neither rounds to octaves nor keeps blocks whole.
        self.timeline.forget_hit_lists();
        self.update_watch();
        if self.settings.config().max_split_size != old_oversize {
            self.recount_oversize();
        }
        Ok(())
    }

    /// O(blocks). Each such block's free must take it off the count again.
    fn recount_oversize(&mut self) {
        let (least, mut allocations) = (self.settings.config().max_split_size, 0);
        for block in self.arena.indices() {
            let slot = &self[block];
            let in_buffer = self[self[slot.list()].zone()].is_growable();
            if slot.state() == State::Live && slot.size() >= least && !in_buffer {
                self.arena.set_slow_to_free(block);
                allocations += 1;
            }
        }
        let segments =
            self.pools.regions().filter(|(_, it)| it.is_segment() && it.bytes() >= least);
        self.stats.set_oversize(allocations, segments.count() as u64);
    }
}
