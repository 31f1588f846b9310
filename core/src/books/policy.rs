//! The settings, resolved against a device, and the sizes that follow from them.

use super::{Heap, Kind, Need, PoolIx};
use crate::config::{CrossStream, Limit};
use crate::hal::Quirks;
use crate::platform::Storage;
use crate::{Config, MIB};

/// Requests are kept apart by size: small, medium and large. A block that outlives its neighbours
/// pins its pages, and it pins least among blocks of its own size.
pub(crate) const CLASSES: usize = 3;
pub(crate) const SMALL: usize = 0;
pub(crate) const MEDIUM: usize = 1;
pub(crate) const LARGE: usize = 2;

/// The class of medium and large requests, on small pages, while their pool is still small. Its
/// zone is left to drain once the pool has grown.
pub(crate) const FIRST: usize = 3;

/// The largest request of the small class.
pub(crate) const SMALL_MAX: u64 = MIB;

/// A small pool stays on small pages up to twice as long while this share of it is idle.
const IDLE_SHARE: u64 = 16;

/// Past this multiple of the peak in use, idle pages of another size go before the total grows.
const GROWTH_BOUND: f64 = 1.10;

/// Past this multiple of the peak in use, idle plain segments go before another is taken.
const SEGMENT_BOUND: f64 = 1.25;

/// That bound rises by one byte for this many released.
const BOUND_RISE: u64 = 16;

/// Plain segments are whole multiples of this.
const SEGMENT_STEP: u64 = 2 * MIB;

/// Requests below this share a plain segment of the configured size.
const SHARED_SEGMENT_MAX: u64 = 10 * MIB;

#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceFacts {
    pub(crate) total_bytes: u64,
    pub(crate) quirks: Quirks,
    /// `None` without virtual memory.
    pub(crate) granularity: Option<u64>,
}

#[derive(Clone, Debug)]
pub(crate) struct Policy {
    pub(crate) quantum: u64,
    /// The largest block or region that the bins cover.
    pub(crate) largest: u64,
    /// The largest request of the medium class: half a large page.
    medium_max: u64,
    /// Plain segments that were released short of the limit, in bytes.
    pub(crate) released_early: u64,
    pub(crate) limit: u64,
    /// What trimming keeps.
    pub(crate) floor: u64,
    pub(crate) cross_stream: CrossStream,
    pub(crate) page_sizes: [u64; CLASSES],
    pub(crate) device: DeviceFacts,
    pub(crate) config: Config,
}

impl Policy {
    pub(crate) fn new(config: &Config, device: DeviceFacts, largest: u64) -> Self {
        let smallest_page = device.granularity.unwrap_or(1).max(config.quantum);
        let page_sizes = [config.small_page_size, config.large_page_size, config.large_page_size];
        let mut policy = Self {
            quantum: config.quantum,
            largest,
            medium_max: (config.large_page_size / 2).max(SMALL_MAX),
            released_early: 0,
            limit: 0,
            floor: 0,
            cross_stream: config.cross_stream,
            page_sizes: page_sizes.map(|size| size.max(smallest_page)),
            device,
            config: config.clone(),
        };
        policy.set_limit(config.limit);
        policy
    }

    pub(crate) fn set_limit(&mut self, limit: Limit) {
        self.config.limit = limit;
        self.limit = match limit {
            Limit::Fraction(share) => scale(self.device.total_bytes, share),
            Limit::Bytes(bytes) => bytes,
        };
    }

    #[inline(always)]
    pub(crate) fn class_of(&self, size: u64) -> usize {
        usize::from(size > SMALL_MAX) + usize::from(size > self.medium_max)
    }

    pub(crate) fn rounds_to_octaves(&self) -> bool {
        self.config.roundup_divisions.iter().any(|&divisions| divisions > 1)
    }

    /// The size of the block that serves `bytes`, which is at most `largest`.
    pub(crate) fn round(&self, bytes: u64) -> u64 {
        let bytes = bytes.max(1);
        let octave = bytes.ilog2();
        let divisions = self.config.roundup_divisions[octave.saturating_sub(20).min(15) as usize];
        let step = if divisions > 1 { (1 << octave) / u64::from(divisions) } else { 0 };
        bytes.next_multiple_of(step.max(self.quantum))
    }

    pub(crate) fn double_maps(&self) -> bool {
        self.config.double_map && !self.device.quirks.contains(Quirks::NO_DOUBLE_MAP)
    }

    /// The plain segment to take for a block of `size`, and the smallest that would do.
    pub(crate) fn segment_sizes(&self, size: u64) -> (u64, u64) {
        let least = size.next_multiple_of(SEGMENT_STEP);
        let shares = SMALL_MAX < size && size < SHARED_SEGMENT_MAX;
        (if shares { self.config.large_segment_size.max(least) } else { least }, least)
    }

    /// Whether a free block of `available` bytes may serve `size`, and if so whether it is split.
    pub(crate) fn fit(&self, kind: Kind, size: u64, available: u64) -> Option<bool> {
        let waste = available - size;
        let Config { max_split_size, max_non_split_rounding, .. } = self.config;
        match kind {
            Kind::Dedicated => (waste < self.page_sizes[0].max(size / 8)).then_some(false),
            Kind::Plain | Kind::Custom if available >= max_split_size => {
                (size >= max_split_size && waste < max_non_split_rounding).then_some(false)
            }
            _ => Some(true),
        }
    }

    /// The total above which a miss first releases idle memory.
    pub(crate) fn collection_threshold(&self) -> u64 {
        self.config.garbage_collection_threshold.map_or(u64::MAX, |share| scale(self.limit, share))
    }
}

fn scale(bytes: u64, factor: f64) -> u64 {
    (bytes as f64 * factor) as u64
}

impl<S: Storage> Heap<S> {
    /// The most that has been in use, if `size` more were allocated now.
    fn peak_with(&self, size: u64) -> u64 {
        self.tally.highest_use().max(self.tally.in_use() + size)
    }

    /// The total up to which pages are created even though idle ones could move. This lets a
    /// repeating job settle at no driver calls.
    pub(crate) fn slack_ceiling(&self, size: u64) -> u64 {
        scale(self.peak_with(size), 1.0 + self.policy.config.slack)
    }

    /// The total past which idle pages of another size go first.
    pub(crate) fn growth_bound(&self, size: u64) -> u64 {
        scale(self.peak_with(size), GROWTH_BOUND)
            .max(self.slack_ceiling(size))
            .max(self.policy.floor)
    }

    /// How much idle plain memory should go before a segment is taken. The driver's free is slow and
    /// may wait for the device, so the bound rises with each release until the job settles.
    pub(crate) fn excess_segments(&self, size: u64) -> u64 {
        let bound = scale(self.peak_with(size), SEGMENT_BOUND)
            .saturating_add(self.policy.released_early / BOUND_RISE);
        (self.tally.reserved() + size).saturating_sub(bound.max(self.slack_ceiling(size)))
    }

    /// The zone that serves a size in a pool, as its class and page size.
    pub(crate) fn zone_for(&self, pool: PoolIx, size: u64) -> (u32, u64) {
        let (slot, class) = (self.pools[pool], self.policy.class_of(size));
        let class = match slot.kind {
            Kind::Paged => self.paged_class(pool, size),
            Kind::Arena => LARGE,
            _ if class == MEDIUM => LARGE,
            _ => class,
        };
        let page_size = self.policy.page_sizes[if class == FIRST { SMALL } else { class }];
        (class as u32, if slot.kind == Kind::Paged { page_size } else { 0 })
    }

    fn paged_class(&self, pool: PoolIx, size: u64) -> usize {
        match self.policy.class_of(size) {
            SMALL => SMALL,
            _ if self.is_still_small(pool, size) => FIRST,
            MEDIUM if self.pools[pool].pinned || !self.pins.keeps_medium_apart() => LARGE,
            class => class,
        }
    }

    fn is_still_small(&self, pool: PoolIx, size: u64) -> bool {
        let slot = &self.pools[pool];
        // A pinned pool could never move its first pages to where they are needed later, and some
        // drivers would not take them back.
        let has_begun = || self.zones_of(pool).any(|zone| self.zones[zone].class == FIRST as u32);
        let keeps_pages = self.has_quirk(Quirks::RELEASE_LEAKS | Quirks::RELEASE_NEEDS_UNRESERVE);
        if slot.grown || keeps_pages || (slot.pinned && !has_begun()) {
            return false;
        }
        let in_use = self.pool_stats(pool).allocated_bytes;
        let (wanted, idle) = (slot.backed.max(in_use + size), slot.backed - in_use);
        // Idle pages that queued work may still use could not be released, only held twice.
        let stretch = if idle > wanted / IDLE_SHARE && has_begun() { 2 } else { 1 };
        wanted <= self.policy.config.small_pool_size.saturating_mul(stretch)
    }

    /// Called before pages are mapped for a request. Returns how much of what the pools have
    /// outgrown may be released.
    pub(crate) fn note_growth(&mut self, need: &Need) -> u64 {
        let class = self.zones[need.zone].class as usize;
        if matches!(class, MEDIUM | LARGE)
            && !core::mem::replace(&mut self.pools[need.pool].grown, true)
        {
            self.forget_routes();
        }
        self.above_floor()
    }

    pub(crate) fn above_floor(&self) -> u64 {
        self.tally.reserved().saturating_sub(self.policy.floor)
    }

    /// Addresses are cheap, and those in use can reach six times the peak. An importer mirrors a
    /// shareable region whole, so those are kept small.
    pub(crate) fn region_size(&self, pool: PoolIx, page_size: u64, least: u64) -> u64 {
        // The default pool holds a whole job, whose free blocks must be able to merge.
        let small_regions = self.pools[pool].shareable && pool != PoolIx::DEFAULT;
        let pool = &self.pools[pool];
        let limit = self.policy.limit.min(self.policy.device.total_bytes).min(pool.limit);
        let wanted = match (small_regions, pool.pinned) {
            (true, _) => 32 * page_size,
            (_, true) => limit,
            _ => limit.saturating_mul(8),
        };
        (wanted.min(self.policy.largest) / page_size * page_size).max(least)
    }
}
