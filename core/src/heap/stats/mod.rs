//! Counts, peaks and history. A hit touches only the counts of live blocks; what needs a walk over
//! the blocks is worked out when statistics are read.

mod history;
mod live;
#[cfg(test)]
mod tests;

pub(crate) use history::EventSlot;

use crate::Result;
use crate::inspect::{BySize, Event, Gauge, Stats};
use crate::platform::Storage;
use crate::table::getters;
use history::History;
use live::{BLOCKS, BYTES, Live, REQUESTED};

impl Gauge {
    fn add(&mut self, amount: u64) {
        self.current += amount;
        self.allocated = self.allocated.wrapping_add(amount);
        self.peak = self.peak.max(self.current);
    }

    fn remove(&mut self, amount: u64) {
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

    fn add(&mut self, small: bool, amount: u64) {
        self.parts(small).into_iter().for_each(|gauge| gauge.add(amount));
    }

    fn remove(&mut self, small: bool, amount: u64) {
        self.parts(small).into_iter().for_each(|gauge| gauge.remove(amount));
    }

    fn set(&mut self, [small, large]: [u64; 2]) {
        self.small.set(small);
        self.large.set(large);
        self.all.set(small + large);
    }

    fn gauges(&mut self) -> [&mut Gauge; 3] {
        [&mut self.all, &mut self.small, &mut self.large]
    }
}

/// Something that is counted until the totals are reset.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Count {
    Retries,
    Refusals,
    Synchronizations,
    PageMoves,
    DeviceWaits,
    HostWaits,
    Spills,
    Misses,
}

pub(crate) struct Statistics<S: Storage> {
    live: Live,
    history: History<S>,
    /// Pages and segments, and their bytes.
    segments: BySize,
    reserved: BySize,
    split_blocks: BySize,
    split_bytes: BySize,
    oversize_allocations: Gauge,
    oversize_segments: Gauge,
    /// Host pages under blocks, and all host pages.
    spilled: Gauge,
    host_reserved: Gauge,
    counts: [u64; Count::Misses as usize + 1],
    /// Misses since the allocator was opened: a clock that no reset turns back.
    misses_ever: u64,
    /// What the driver's stream-ordered pool holds, as last seen. It is part of `reserved`.
    in_driver_pool: u64,
    padding_bytes: u64,
}

impl<S: Storage> Statistics<S> {
    pub(super) fn new(storage: &mut S, history: u32) -> Result<Self> {
        Ok(Self {
            live: Live::default(),
            history: History::new(storage, history)?,
            segments: BySize::default(),
            reserved: BySize::default(),
            split_blocks: BySize::default(),
            split_bytes: BySize::default(),
            oversize_allocations: Gauge::default(),
            oversize_segments: Gauge::default(),
            spilled: Gauge::default(),
            host_reserved: Gauge::default(),
            counts: Default::default(),
            misses_ever: 0,
            in_driver_pool: 0,
            padding_bytes: 0,
        })
    }

    getters!(misses_ever: u64, in_driver_pool: u64, padding_bytes: u64);

    pub(crate) fn reserved(&self) -> u64 {
        self.reserved.all.current
    }

    pub(crate) fn spilled(&self) -> u64 {
        self.spilled.current
    }

    pub(crate) fn peak_spilled(&self) -> u64 {
        self.spilled.peak
    }

    pub(crate) fn host_reserved(&self) -> u64 {
        self.host_reserved.current
    }

    pub(crate) fn live_bytes(&self) -> u64 {
        self.live.in_use()
    }

    pub(crate) fn pending_blocks(&self) -> u64 {
        self.live.pending_blocks()
    }

    pub(crate) fn active_blocks(&self) -> u64 {
        self.live.blocks_in_use() + self.pending_blocks()
    }

    pub(crate) fn pending_bytes(&self) -> u64 {
        self.live.pending_bytes()
    }

    /// The most bytes that have been live since the last trim. Users' resets leave it alone.
    pub(crate) fn peak_in_use(&self) -> u64 {
        self.live.highest_use()
    }

    /// That peak, if `size` more were allocated now.
    pub(crate) fn peak_with(&self, size: u64) -> u64 {
        self.peak_in_use().max(self.live_bytes() + size)
    }

    /// Replaces that peak. It never falls below what is live.
    pub(crate) fn set_peak_in_use(&mut self, bytes: u64) {
        self.live.expect_use(bytes);
    }

    #[inline(always)]
    pub(super) fn add_live(&mut self, size: u64, requested: u64) {
        self.live.allocate(size, requested);
    }

    #[inline(always)]
    pub(super) fn remove_live(&mut self, size: u64, requested: u64) {
        self.live.free(size, requested);
    }

    pub(crate) fn count_reuses(
        &mut self,
        size: u64,
        requested: u64,
        is_oversize: bool,
        times: u64,
    ) {
        self.live.reuse(size, requested, times);
        if is_oversize {
            self.oversize_allocations.allocated += times;
            self.oversize_allocations.freed += times;
        }
    }

    pub(super) fn add_pending(&mut self, size: u64) {
        self.live.start_pending(size);
    }

    /// The block that just became pending was never allocated.
    pub(super) fn note_never_allocated(&mut self, size: u64) {
        self.live.adopt_pending(size);
    }

    pub(super) fn remove_pending(&mut self, size: u64) {
        self.live.end_pending(size);
    }

    pub(super) fn add_padding(&mut self, bytes: u64) {
        self.padding_bytes += bytes;
    }

    pub(super) fn remove_padding(&mut self, bytes: u64) {
        self.padding_bytes -= bytes;
    }

    pub(crate) fn count(&mut self, what: Count, times: u64) {
        self.counts[what as usize] += times;
        if let Count::Misses = what {
            self.misses_ever += times;
        }
    }

    pub(super) fn add_oversize_allocation(&mut self) {
        self.oversize_allocations.add(1);
    }

    pub(super) fn remove_oversize_allocation(&mut self) {
        self.oversize_allocations.remove(1);
    }

    pub(super) fn set_oversize(&mut self, allocations: u64, segments: u64) {
        self.oversize_allocations.set(allocations);
        self.oversize_segments.set(segments);
    }

    /// Free blocks in part-used segments, and their bytes, each as small and large. Returns the
    /// gauges of both.
    pub(super) fn set_split(&mut self, blocks: [u64; 2], bytes: [u64; 2]) -> [BySize; 2] {
        self.split_blocks.set(blocks);
        self.split_bytes.set(bytes);
        [self.split_blocks, self.split_bytes]
    }

    pub(crate) fn add_page(&mut self, small: bool, bytes: u64) {
        self.segments.add(small, 1);
        self.reserved.add(small, bytes);
    }

    pub(crate) fn remove_page(&mut self, small: bool, bytes: u64) {
        self.segments.remove(small, 1);
        self.reserved.remove(small, bytes);
    }

    pub(crate) fn add_host_page(&mut self, bytes: u64) {
        self.host_reserved.add(bytes);
    }

    pub(crate) fn remove_host_page(&mut self, bytes: u64) {
        self.host_reserved.remove(bytes);
    }

    pub(super) fn add_spilled(&mut self, bytes: u64) {
        self.spilled.add(bytes);
    }

    pub(super) fn remove_spilled(&mut self, bytes: u64) {
        self.spilled.remove(bytes);
    }

    pub(super) fn add_segment(&mut self, small: bool, bytes: u64, max_split_size: u64) {
        self.add_page(small, bytes);
        self.oversize_segments.add(u64::from(bytes >= max_split_size));
    }

    pub(super) fn remove_segment(&mut self, small: bool, bytes: u64, max_split_size: u64) {
        self.remove_page(small, bytes);
        self.oversize_segments.remove(u64::from(bytes >= max_split_size));
    }

    pub(crate) fn set_in_driver_pool(&mut self, bytes: u64) {
        self.reserved.remove(false, self.in_driver_pool.saturating_sub(bytes));
        self.reserved.add(false, bytes.saturating_sub(self.in_driver_pool));
        self.in_driver_pool = bytes;
    }

    #[inline(always)]
    pub(super) fn is_recording(&self) -> bool {
        self.history.is_on()
    }

    pub(super) fn set_recording(&mut self, on: bool) {
        self.history.record(on);
    }

    pub(super) fn record(&mut self, event: Event) {
        self.history.push(event);
    }

    pub(super) fn history(&self) -> &History<S> {
        &self.history
    }

    pub(super) fn history_mut(&mut self) -> &mut History<S> {
        &mut self.history
    }

    fn slow_gauges(&mut self) -> impl Iterator<Item = &mut Gauge> {
        [&mut self.segments, &mut self.reserved, &mut self.split_blocks, &mut self.split_bytes]
            .into_iter()
            .flat_map(BySize::gauges)
            .chain([&mut self.oversize_allocations, &mut self.oversize_segments])
            .chain([&mut self.spilled, &mut self.host_reserved])
    }

    pub(crate) fn reset_peaks(&mut self) {
        self.live.reset_peaks();
        self.slow_gauges().for_each(|gauge| gauge.peak = gauge.current);
    }

    pub(crate) fn reset_totals(&mut self) {
        self.live.reset_totals();
        self.counts = Default::default();
        self.slow_gauges().for_each(|gauge| (gauge.allocated, gauge.freed) = (0, 0));
    }

    /// All the statistics that need no walk over the blocks.
    pub(super) fn summary(&self) -> Stats {
        let count = |what: Count| self.counts[what as usize];
        Stats {
            allocation: self.live.of_live(BLOCKS),
            allocated_bytes: self.live.of_live(BYTES),
            requested_bytes: self.live.of_live(REQUESTED),
            active: self.live.of_live_and_pending(BLOCKS),
            active_bytes: self.live.of_live_and_pending(BYTES),
            segment: self.segments,
            reserved_bytes: self.reserved,
            inactive_split: self.split_blocks,
            inactive_split_bytes: self.split_bytes,
            oversize_allocations: self.oversize_allocations,
            oversize_segments: self.oversize_segments,
            num_alloc_retries: count(Count::Retries),
            num_ooms: count(Count::Refusals),
            num_sync_all_streams: count(Count::Synchronizations),
            num_device_alloc: self.segments.all.allocated,
            num_device_free: self.segments.all.freed,
            page_moves: count(Count::PageMoves),
            device_waits: count(Count::DeviceWaits),
            host_waits: count(Count::HostWaits),
            misses: count(Count::Misses),
            num_spills: count(Count::Spills),
            spilled_bytes: self.spilled,
            spill_reserved_bytes: self.host_reserved,
            pending_bytes: self.live.pending_bytes(),
            ..Stats::default()
        }
    }
}
