//! Running counts. A hit touches only `live`; the rest is worked out when statistics are read.

use super::live::{BLOCKS, BYTES, Live, REQUESTED};
use crate::inspect::{BySize, Gauge, Stats};

impl Gauge {
    pub(crate) fn add(&mut self, amount: u64) {
        self.current += amount;
        self.allocated = self.allocated.wrapping_add(amount);
        self.peak = self.peak.max(self.current);
    }

    pub(crate) fn remove(&mut self, amount: u64) {
        self.current -= amount;
        self.freed = self.freed.wrapping_add(amount);
    }

    fn set(&mut self, value: u64) {
        self.add(value.saturating_sub(self.current));
        self.remove(self.current - value);
    }
}

impl BySize {
    fn parts(&mut self, small: bool) -> [&mut Gauge; 2] {
        [&mut self.all, if small { &mut self.small } else { &mut self.large }]
    }

    pub(crate) fn add(&mut self, small: bool, amount: u64) {
        self.parts(small).into_iter().for_each(|gauge| gauge.add(amount));
    }

    pub(crate) fn remove(&mut self, small: bool, amount: u64) {
        self.parts(small).into_iter().for_each(|gauge| gauge.remove(amount));
    }

    pub(crate) fn set(&mut self, [small, large]: [u64; 2]) {
        self.small.set(small);
        self.large.set(large);
        self.all.set(small + large);
    }

    fn gauges(&mut self) -> [&mut Gauge; 3] {
        [&mut self.all, &mut self.small, &mut self.large]
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub(crate) retries: u64,
    pub(crate) ooms: u64,
    pub(crate) syncs: u64,
    pub(crate) page_moves: u64,
    pub(crate) device_waits: u64,
    pub(crate) host_waits: u64,
    pub(crate) misses: u64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) live: Live,
    pub(crate) segments: BySize,
    pub(crate) reserved: BySize,
    pub(crate) split_blocks: BySize,
    pub(crate) split_bytes: BySize,
    pub(crate) oversize_allocations: Gauge,
    oversize_segments: Gauge,
    pub(crate) counts: Counts,
    pub(crate) misses_ever: u64,
    pub(crate) regions_ever: u64,
    /// What the driver's stream-ordered pool holds, as last seen.
    pub(crate) ordered_reserved: u64,
    /// The peak, as seen when pages are mapped, of what is in use or idle in pools that lend none.
    pub(crate) highest_demand: u64,
}

impl Tally {
    pub(crate) fn reserved(&self) -> u64 {
        self.reserved.all.current
    }

    pub(crate) fn set_oversize(&mut self, allocations: u64, segments: u64) {
        self.oversize_allocations.set(allocations);
        self.oversize_segments.set(segments);
    }

    pub(crate) fn add_segment(&mut self, small: bool, bytes: u64, oversize: u64) {
        self.segments.add(small, 1);
        self.reserved.add(small, bytes);
        self.oversize_segments.add(u64::from(bytes >= oversize));
    }

    pub(crate) fn remove_segment(&mut self, small: bool, bytes: u64, oversize: u64) {
        self.segments.remove(small, 1);
        self.reserved.remove(small, bytes);
        self.oversize_segments.remove(u64::from(bytes >= oversize));
    }

    pub(crate) fn set_ordered_reserved(&mut self, bytes: u64) {
        self.reserved.remove(false, self.ordered_reserved.saturating_sub(bytes));
        self.reserved.add(false, bytes.saturating_sub(self.ordered_reserved));
        self.ordered_reserved = bytes;
    }

    fn slow_gauges(&mut self) -> impl Iterator<Item = &mut Gauge> {
        [&mut self.segments, &mut self.reserved, &mut self.split_blocks, &mut self.split_bytes]
            .into_iter()
            .flat_map(BySize::gauges)
            .chain([&mut self.oversize_allocations, &mut self.oversize_segments])
    }

    pub(crate) fn reset_peaks(&mut self) {
        self.live.reset_peaks();
        self.slow_gauges().for_each(|gauge| gauge.peak = gauge.current);
    }

    pub(crate) fn reset_totals(&mut self) {
        self.live.reset_totals();
        self.counts = Counts::default();
        self.slow_gauges().for_each(|gauge| (gauge.allocated, gauge.freed) = (0, 0));
    }

    /// All the statistics that need no walk over the blocks.
    pub(crate) fn stats(&self) -> Stats {
        Stats {
            allocation: self.live.by_size(BLOCKS, false),
            allocated_bytes: self.live.by_size(BYTES, false),
            requested_bytes: self.live.by_size(REQUESTED, false),
            active: self.live.by_size(BLOCKS, true),
            active_bytes: self.live.by_size(BYTES, true),
            segment: self.segments,
            reserved_bytes: self.reserved,
            inactive_split: self.split_blocks,
            inactive_split_bytes: self.split_bytes,
            oversize_allocations: self.oversize_allocations,
            oversize_segments: self.oversize_segments,
            num_alloc_retries: self.counts.retries,
            num_ooms: self.counts.ooms,
            num_sync_all_streams: self.counts.syncs,
            num_device_alloc: self.segments.all.allocated,
            num_device_free: self.segments.all.freed,
            page_moves: self.counts.page_moves,
            device_waits: self.counts.device_waits,
            host_waits: self.counts.host_waits,
            misses: self.counts.misses,
            pending_bytes: self.live.pending_bytes(),
            ..Stats::default()
        }
    }
}
