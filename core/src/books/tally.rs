//! Running counts. A hit touches only `live`; the rest is worked out when statistics are read.

use super::live::{Amounts, Live};
use super::policy::SMALL_MAX;
use crate::inspect::{BySize, Gauge, Stats};

const BLOCKS: usize = 0;
const BYTES: usize = 1;
const REQUESTED: usize = 2;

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
    live: Live,
    live_when_reset: [Amounts; 2],
    pending_blocks: u64,
    /// Blocks and bytes, for small and large blocks.
    pending: [[u64; 2]; 2],
    pending_when_reset: [[u64; 2]; 2],
    /// The peaks of live plus pending, seen while something was pending: small, large and all.
    active_peak: [[u64; 2]; 3],
    /// The policy must not forget the peak when a user resets it.
    earlier_peak: u64,
    pub(crate) segments: BySize,
    pub(crate) reserved: BySize,
    pub(crate) split_blocks: BySize,
    pub(crate) split_bytes: BySize,
    pub(crate) oversize_allocations: Gauge,
    oversize_segments: Gauge,
    pub(crate) counts: Counts,
    pub(crate) misses_ever: u64,
    pub(crate) syncs_begun: u64,
    /// What the driver's stream-ordered pool holds, as last seen.
    pub(crate) ordered_reserved: u64,
}

#[inline(always)]
fn size_class(size: u64) -> usize {
    usize::from(size > SMALL_MAX)
}

impl Tally {
    #[inline(always)]
    pub(crate) fn allocate(&mut self, size: u64, requested: u64) {
        self.live.allocate(size_class(size), [1, size, requested]);
        if self.pending_blocks != 0 {
            self.note_active_peak();
        }
    }

    #[inline(always)]
    pub(crate) fn free(&mut self, size: u64, requested: u64) {
        self.live.free(size_class(size), [1, size, requested]);
    }

    #[inline(never)]
    fn note_active_peak(&mut self) {
        let (small, large) = (self.live.current(0), self.live.current(1));
        let [small_peak, large_peak, peak] = &mut self.active_peak;
        for at in [BLOCKS, BYTES] {
            let (small, large) = (small[at] + self.pending[0][at], large[at] + self.pending[1][at]);
            small_peak[at] = small_peak[at].max(small);
            large_peak[at] = large_peak[at].max(large);
            peak[at] = peak[at].max(small + large);
        }
    }

    pub(crate) fn start_pending(&mut self, size: u64) {
        self.pending_blocks += 1;
        self.pending[size_class(size)][BLOCKS] += 1;
        self.pending[size_class(size)][BYTES] += size;
    }

    /// The block that just went pending was never allocated, so it is carried in like an old one.
    pub(crate) fn adopt_pending(&mut self, size: u64) {
        let carried = &mut self.pending_when_reset[size_class(size)];
        carried[BLOCKS] += 1;
        carried[BYTES] += size;
        self.note_active_peak();
    }

    pub(crate) fn end_pending(&mut self, size: u64) {
        self.pending_blocks -= 1;
        self.pending[size_class(size)][BLOCKS] -= 1;
        self.pending[size_class(size)][BYTES] -= size;
    }

    pub(crate) fn pending_blocks(&self) -> u64 {
        self.pending_blocks
    }

    pub(crate) fn pending_bytes(&self) -> u64 {
        self.pending[0][BYTES] + self.pending[1][BYTES]
    }

    pub(crate) fn in_use(&self) -> u64 {
        self.live.current(0)[BYTES] + self.live.current(1)[BYTES]
    }

    pub(crate) fn highest_use(&self) -> u64 {
        self.live.peak()[BYTES].max(self.earlier_peak)
    }

    /// Tells the policy that this much will be in use.
    pub(crate) fn expect_use(&mut self, bytes: u64) {
        self.earlier_peak = self.earlier_peak.max(bytes);
    }

    pub(crate) fn reserved(&self) -> u64 {
        self.reserved.all.current
    }

    /// Counts a page or a plain segment that was taken from the driver.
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
        self.earlier_peak = self.highest_use();
        self.live.reset_peaks();
        self.active_peak = Default::default();
        self.note_active_peak();
        self.slow_gauges().for_each(|gauge| gauge.peak = gauge.current);
    }

    pub(crate) fn reset_totals(&mut self) {
        self.live.reset_freed();
        self.live_when_reset = [0, 1].map(|class| self.live.current(class));
        self.pending_when_reset = self.pending;
        self.counts = Counts::default();
        self.slow_gauges().for_each(|gauge| (gauge.allocated, gauge.freed) = (0, 0));
    }

    fn by_size(&self, at: usize, with_pending: bool) -> BySize {
        let extra = |table: &[[u64; 2]], row: usize| if with_pending { table[row][at] } else { 0 };
        let [small, large] = [0, 1].map(|class| {
            let (live, before) = (self.live.current(class)[at], self.live_when_reset[class][at]);
            let allocated = self.live.freed(class)[at].wrapping_add(live).wrapping_sub(before);
            let current = live + extra(&self.pending, class);
            let carried = before + extra(&self.pending_when_reset, class);
            Gauge {
                current,
                peak: self.live.peak_of(class)[at].max(extra(&self.active_peak, class)),
                allocated,
                freed: allocated.wrapping_add(carried).wrapping_sub(current),
            }
        });
        let all = Gauge {
            current: small.current + large.current,
            peak: self.live.peak()[at].max(extra(&self.active_peak, 2)),
            allocated: small.allocated.wrapping_add(large.allocated),
            freed: small.freed.wrapping_add(large.freed),
        };
        BySize { all, small, large }
    }

    /// All the statistics that need no walk over the blocks.
    pub(crate) fn stats(&self) -> Stats {
        Stats {
            allocation: self.by_size(BLOCKS, false),
            allocated_bytes: self.by_size(BYTES, false),
            requested_bytes: self.by_size(REQUESTED, false),
            active: self.by_size(BLOCKS, true),
            active_bytes: self.by_size(BYTES, true),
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
            pending_bytes: self.pending_bytes(),
            ..Stats::default()
        }
    }
}
