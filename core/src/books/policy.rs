//! The settings, resolved against a device, and the sizes that follow from them.

use super::{Heap, Kind, PoolIx};
use crate::config::{Backing, CrossStream, Limit};
use crate::hal::Quirks;
use crate::platform::Storage;
use crate::{Config, MIB};

/// Requests are kept apart by size: small, medium and large. A block that outlives its neighbours
/// pins its pages, and it pins least among blocks of its own size.
pub(crate) const CLASSES: usize = 3;
pub(crate) const SMALL: usize = 0;
pub(crate) const MEDIUM: usize = 1;
pub(crate) const LARGE: usize = 2;

/// The class of medium and large requests on small pages: while their pool is still small, or has
/// idle ones that it cannot release. Otherwise its zone is left to drain.
pub(crate) const FIRST: usize = 3;

/// The largest request of the small class.
pub(crate) const SMALL_MAX: u64 = MIB;

/// Past this multiple of the peak in use, idle pages of another size go before the total grows.
const GROWTH_BOUND: f64 = 1.10;

/// Past this multiple of the peak in use, idle plain segments go before another is taken.
const SEGMENT_BOUND: f64 = 1.25;

/// That bound rises by one byte for this many released.
const BOUND_RISE: u64 = 16;

/// A process has 128 TiB of addresses, for up to eight devices and thousands of pools. A private
/// pool's region takes a share of what is left of this much, or else a few times the pool's size.
const PRIVATE_ADDRESSES: u64 = 8 << 40;
const ADDRESS_SHARE: u64 = 32;
const SMALLEST_REGION: u64 = 256 * MIB;

/// Plain segments are whole multiples of this.
const SEGMENT_STEP: u64 = 2 * MIB;

/// Requests below this share a plain segment of the configured size.
const SHARED_SEGMENT_MAX: u64 = 10 * MIB;

#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceFacts {
    pub(crate) total_bytes: u64,
    pub(crate) integrated: bool,
    pub(crate) reserves_at: bool,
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
    /// The settings that the allocator was opened with.
    pub(crate) opened: Config,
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
            opened: config.clone(),
        };
        policy.set_limit(config.limit);
        policy
    }

    /// What [`Backing::Auto`] means on this device.
    pub(crate) fn auto_backing(&self) -> Backing {
        let sound = !self.device.quirks.contains(Quirks::MAPPINGS_LOSE_WRITES);
        if self.device.granularity.is_some() && sound { Backing::Paged } else { Backing::Plain }
    }

    pub(crate) fn set_limit(&mut self, limit: Limit) {
        self.config.limit = limit;
        let total = self.device.total_bytes;
        let bytes = |amount| match amount {
            Limit::Fraction(share) => scale(total, share),
            Limit::Bytes(bytes) => bytes,
        };
        self.limit = bytes(limit);
        if self.device.integrated {
            self.limit = self.limit.min(total.saturating_sub(bytes(self.config.host_headroom)));
        }
    }

    #[inline(always)]
    pub(crate) fn class_of(&self, size: u64) -> usize {
        usize::from(size > SMALL_MAX) + usize::from(size > self.medium_max)
    }

    pub(crate) fn rounds_to_octaves(&self) -> bool {
        self.config.roundup_power2_divisions.iter().any(|&divisions| divisions > 1)
    }

    /// The size of the block that serves `bytes`, which is at most `largest`.
    pub(crate) fn round(&self, bytes: u64) -> u64 {
        let bytes = bytes.max(1);
        let octave = bytes.ilog2();
        let divisions =
            self.config.roundup_power2_divisions[octave.saturating_sub(20).min(15) as usize];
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
    pub(crate) fn fit(&self, kind: Kind, unsplit: bool, size: u64, available: u64) -> Option<bool> {
        let waste = available - size;
        let Config { max_split_size, max_non_split_rounding, .. } = self.config;
        let about_the_same = |step: u64| (waste < step.max(size / 8)).then_some(false);
        match kind {
            Kind::Dedicated => about_the_same(self.page_sizes[SMALL]),
            Kind::Plain | Kind::Custom if unsplit => about_the_same(SEGMENT_STEP),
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
    pub(crate) fn peak_with(&self, size: u64) -> u64 {
        self.tally.live.highest_use().max(self.tally.live.in_use() + size)
    }

    /// Counts a request for pages in the highest demand, and returns the former one. A graph's idle
    /// memory is as good as in use: taken for waste, it would have pages released at every step.
    pub(crate) fn raise_demand(&mut self, size: u64) -> u64 {
        let kept: u64 = (self.pools.iter())
            .filter(|(_, slot)| slot.backed > 0 && !slot.emptied && !slot.lends_pages())
            .map(|(pool, slot)| slot.backed.saturating_sub(self.pool_stats(pool).allocated_bytes))
            .sum();
        let highest = self.tally.highest_demand.max(self.tally.live.in_use() + kept + size);
        core::mem::replace(&mut self.tally.highest_demand, highest)
    }

    fn demand_with(&self, size: u64) -> u64 {
        self.peak_with(size).max(self.tally.highest_demand)
    }

    /// The total up to which pages are created even though idle ones could move. This lets a
    /// repeating job settle at no driver calls.
    pub(crate) fn slack_ceiling(&self, size: u64) -> u64 {
        scale(self.demand_with(size), 1.0 + self.policy.config.slack)
    }

    /// The same, unless the driver's unmap stalls the device: then pages move only near the limit.
    pub(crate) fn moving_threshold(&self, size: u64) -> u64 {
        if self.unmaps_freely() { self.slack_ceiling(size) } else { u64::MAX }
    }

    /// The total past which idle pages of another size go first.
    pub(crate) fn growth_bound(&self, size: u64) -> u64 {
        scale(self.demand_with(size), GROWTH_BOUND)
            .max(self.moving_threshold(size))
            .max(self.policy.floor)
    }

    /// How much idle plain memory should go before a segment is taken. The driver's free is slow and
    /// may wait for the device, so the bound rises with each release until the job settles.
    pub(crate) fn excess_segments(&self, size: u64) -> u64 {
        let bound = scale(self.peak_with(size), SEGMENT_BOUND)
            .saturating_add(self.policy.released_early / BOUND_RISE);
        let slack = scale(self.peak_with(size), 1.0 + self.policy.config.slack);
        (self.tally.reserved() + size).saturating_sub(bound.max(slack))
    }

    /// What must still go back for a lowered limit to hold.
    pub(crate) fn excess_over_limit(&mut self) -> u64 {
        let excess = self.tally.reserved().saturating_sub(self.policy.limit);
        self.over_limit &= excess > 0;
        if self.over_limit { excess } else { 0 }
    }

    /// By how much `size` more live bytes would pass a lowered limit, even if they are cached.
    pub(crate) fn live_over_limit(&self, size: u64) -> u64 {
        if !self.over_limit || size == 0 {
            return 0;
        }
        (self.live_on_device() + size).saturating_sub(self.policy.limit)
    }

    /// A paused pool's blocks are live, but take no memory.
    pub(crate) fn live_on_device(&self) -> u64 {
        let paused = self.pools.iter().filter(|(_, slot)| slot.emptied);
        let asleep: u64 = paused.map(|(pool, _)| self.pool_stats(pool).allocated_bytes).sum();
        self.tally.live.in_use() - asleep
    }

    pub(crate) fn above_floor(&self) -> u64 {
        self.tally.reserved().saturating_sub(self.policy.floor)
    }

    /// Addresses are cheap, and those in use can reach six times the peak. An importer mirrors a
    /// shareable region whole, so those are kept small.
    pub(crate) fn region_size(&self, pool: PoolIx, page_size: u64, least: u64) -> u64 {
        // The default pool holds a whole job, whose free blocks must be able to merge.
        let private = pool != PoolIx::DEFAULT;
        let pool = &self.pools[pool];
        let small_regions = pool.shareable && private;
        let limit = self.policy.limit.min(self.policy.device.total_bytes).min(pool.limit);
        let wanted = match (small_regions, pool.pinned) {
            (true, _) => 32 * page_size,
            (_, true) => limit,
            _ => limit.saturating_mul(8),
        };
        // Where ranks must agree on offsets, other pools must not decide a region's size.
        let share = match self.policy.cross_stream {
            CrossStream::Never if pool.pinned => 0,
            _ => PRIVATE_ADDRESSES.saturating_sub(self.private_addresses) / ADDRESS_SHARE,
        };
        let room_to_grow = (pool.backed + least).saturating_mul(4).max(SMALLEST_REGION);
        let wanted = if private { wanted.min(share.max(room_to_grow)) } else { wanted };
        (wanted.min(self.policy.largest) / page_size * page_size).max(least)
    }
}
