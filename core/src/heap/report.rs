//! Statistics that take a look at every free block. They count quick blocks as if merged, and leave
//! them as they are, so that reading changes no later address.

use super::survey::{Report, Walk};
use super::{BlockSlot, Heap, Phase, PoolIx, State, StreamIx, View, ZoneIx};
use crate::inspect::{Available, PoolStats, Stats};
use crate::platform::Storage;
use crate::{Result, StreamId};

/// A free block that has memory behind it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cached<'a> {
    pub(super) block: &'a BlockSlot,
    pub(super) zone: ZoneIx,
    /// The part that can neither move nor be released.
    pub(super) stranded: u64,
}

impl<'a> Cached<'a> {
    /// `is_part_used` says whether its segment is, if it is in one.
    pub(super) fn of<S: Storage>(
        view: View<'_, S>,
        block: &'a BlockSlot,
        is_part_used: impl FnOnce() -> bool,
    ) -> Option<Self> {
        let (zone, region) = (view[block.list()].zone(), &view[block.region()]);
        if !block.is_cached() || view.pools().pool_of(zone).emptied() {
            return None;
        }
        let stranded = match region.is_segment() {
            true => {
                if is_part_used() {
                    block.size()
                } else {
                    0
                }
            }
            false => {
                let idle = region.whole_pages(block.range());
                block.size() - (idle.end - idle.start)
            }
        };
        Some(Self { block, zone, stranded })
    }
}

/// The size of a report that [visits](visit_cached) the free blocks.
fn cached_size<S: Storage>(view: View<'_, S>) -> u64 {
    u64::from(view.arena().slots_in_use()).saturating_sub(view.stats().active_blocks())
}

/// In one hold it goes by the free lists, which a survey cannot, since hits reorder them.
fn visit_cached<S: Storage>(
    heap: &Heap<S>,
    walk: &mut Walk,
    most: u32,
    mut see: impl FnMut(Cached<'_>),
) -> bool {
    let (view, arena) = (heap.view(), &heap.arena);
    if heap.is_surveyed {
        return walk.step(
            view,
            most,
            |_| true,
            |block, is_part_used| {
                Cached::of(view, block, || is_part_used).into_iter().for_each(&mut see)
            },
        );
    }
    let lists = |zone: ZoneIx| view.lists_of(zone).chain(view[zone].host_list().some());
    let free =
        (view.pools().zones().flat_map(lists)).flat_map(|list| arena.smallest_first(list, 0));
    for block in free.chain(arena.quick_blocks()).filter(|&block| !arena.would_merge_left(block)) {
        let merged = arena.as_merged(block);
        let [left, right] = merged.neighbours();
        let is_part_used = || {
            (arena.leftwards(left).chain(arena.rightwards(right)))
                .any(|it| matches!(view[it].state(), State::Live | State::Pending))
        };
        Cached::of(view, &merged, is_part_used).into_iter().for_each(&mut see);
    }
    true
}

/// The statistics as they were when it began.
pub(crate) struct StatsReport {
    pub(crate) stats: Stats,
    /// Free blocks in part-used segments, and their bytes, each as small and large.
    split: [[u64; 2]; 2],
    walk: Walk,
}

impl StatsReport {
    pub(crate) fn begin<S: Storage>(heap: &Heap<S>) -> Self {
        let (view, totals) = (heap.view(), heap.pools.totals());
        let padding = view.stats().padding_bytes();
        let own = view.stats().reserved() - view.stats().in_driver_pool();
        let stats = Stats {
            cached_bytes: padding + view.idle_in_driver_pool(),
            stranded_bytes: padding,
            quarantined_bytes: own.saturating_sub(totals.backed_on_device) + view.spill().stuck(),
            paused_bytes: totals.paused,
            limit: heap.settings.limit(),
            max_split_size: heap.settings.config().max_split_size,
            ..heap.stats.summary()
        };
        Self { stats, split: Default::default(), walk: Walk::default() }
    }

    pub(super) fn add<S: Storage>(&mut self, view: View<'_, S>, cached: Cached<'_>) {
        self.stats.cached_bytes += cached.block.size();
        self.stats.stranded_bytes += cached.stranded;
        if view[cached.block.region()].is_segment() && cached.stranded > 0 {
            let ([blocks, bytes], class) =
                (&mut self.split, usize::from(!view[cached.zone].is_small()));
            blocks[class] += 1;
            bytes[class] += cached.stranded;
        }
    }

    pub(super) fn end<S: Storage>(&mut self, heap: &mut Heap<S>) {
        let [blocks, bytes] = self.split;
        [self.stats.inactive_split, self.stats.inactive_split_bytes] =
            heap.stats.set_split(blocks, bytes);
    }
}

impl<S: Storage> Report<S> for StatsReport {
    fn size(&self, view: View<'_, S>) -> u64 {
        cached_size(view)
    }

    fn step(&mut self, heap: &mut Heap<S>, most: u32) -> bool {
        let mut walk = self.walk;
        let has_ended = visit_cached(heap, &mut walk, most, |cached| self.add(heap.view(), cached));
        self.walk = walk;
        if has_ended {
            self.end(heap);
        }
        has_ended
    }
}

pub(crate) fn pool_stats<S: Storage>(heap: &mut Heap<S>, pool: PoolIx) -> PoolStats {
    heap.tally();
    let (view, slot) = (heap.view(), &heap[pool]);
    PoolStats {
        allocations: view
            .pools()
            .zones_of(pool)
            .map(|zone| u64::from(view[zone].live_blocks()))
            .sum(),
        allocated_bytes: view.live_in(pool),
        reserved_bytes: slot.backed(),
        peak_reserved_bytes: slot.peak_backed(),
        limit: slot.limit().min(view.settings().limit()),
        references: slot.references(),
        paused: matches!(slot.phase(), Phase::Paused | Phase::Changing),
    }
}

/// What a stream can get from the pool that it is routed to.
pub(crate) struct AvailableReport {
    stream: StreamIx,
    /// `NIL` if it serves no request now.
    pool: PoolIx,
    room: u64,
    quantum: u64,
    found: Available,
    walk: Walk,
}

impl AvailableReport {
    pub(crate) fn begin<S: Storage>(heap: &mut Heap<S>, id: StreamId) -> Result<Self> {
        heap.tally();
        let (stream, pool) = (heap.timeline.find(id)?, heap.pools.routed(id));
        let serves = heap.usable().and(heap.pools.require_active(pool)).is_ok();
        Ok(Self {
            stream,
            pool: if serves { pool } else { PoolIx::NIL },
            room: heap.view().room_under_lowered_limit(),
            quantum: heap.settings.quantum(),
            found: Available::default(),
            walk: Walk::default(),
        })
    }

    pub(crate) fn result(&self) -> Available {
        let largest_block = self.found.largest_block.min(self.room - self.room % self.quantum);
        Available { bytes: self.found.bytes.min(self.room), largest_block }
    }
}

impl<S: Storage> Report<S> for AvailableReport {
    fn size(&self, view: View<'_, S>) -> u64 {
        cached_size(view)
    }

    fn step(&mut self, heap: &mut Heap<S>, most: u32) -> bool {
        visit_cached(heap, &mut self.walk, most, |Cached { block, zone, .. }| {
            let (zone, list) = (&heap[zone], block.list());
            let is_open = heap[list].owner() == self.stream || zone.shared() == list;
            if is_open && zone.pool() == self.pool && !zone.is_growable() {
                self.found.bytes += block.size();
                self.found.largest_block = block.size().max(self.found.largest_block);
            }
        })
    }
}

/// In one hold.
pub(crate) fn available<S: Storage>(heap: &mut Heap<S>, id: StreamId) -> Result<Available> {
    let mut report = AvailableReport::begin(heap, id)?;
    while !report.step(heap, u32::MAX) {}
    Ok(report.result())
}
