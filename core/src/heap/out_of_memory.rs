//! The report of a request that did not fit: where the memory is, and what was in the way.

use super::report::{Cached, StatsReport};
use super::survey::{Report, Walk};
use super::{BlockSlot, Count, Heap, Kind, PoolIx, State, StreamIx, View};
use crate::config::Backing;
use crate::error::{Cause, SpillNote};
use crate::inspect::EventKind;
use crate::platform::Storage;
use crate::tuning::{STEP, STEPS_AT_ONCE};
use crate::{Error, OutOfMemory, Tag};

/// How many different tags are added up.
const TAGS_COUNTED: usize = 32;

/// A request that is refused.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refusal {
    pub(crate) requested: u64,
    pub(crate) stream: StreamIx,
    pub(crate) pool: PoolIx,
    /// The driver refused memory that the limit allowed.
    pub(crate) device_full: bool,
}

/// Free bytes that did not serve the request.
#[derive(Default)]
struct IdleBytes {
    finished: u64,
    unfinished: u64,
    in_graph_pools: u64,
    /// Stranded in pages, and in plain segments, where the smallest pages would be whole.
    on_smaller_pages: u64,
    on_pages: u64,
}

/// Counts the refusal, and explains it. Beside many blocks that takes a survey, and the report is
/// left for the allocator to finish.
#[cold]
pub(crate) fn refuse<S: Storage>(heap: &mut Heap<S>, refusal: Refusal) -> Error {
    let Refusal { requested, stream, pool, device_full } = refusal;
    heap.stats.count(Count::Refusals, 1);
    heap.log(EventKind::OutOfMemory, 0..requested, stream, Tag::NONE);
    let mut explanation = Explanation::begin(heap, requested, pool, device_full);
    if Walk::size(heap.view()) <= u64::from(STEP * STEPS_AT_ONCE) {
        while !explanation.step(heap, u32::MAX) {}
    }
    Error::OutOfMemory(explanation.report)
}

/// A report in the making.
pub(crate) struct Explanation {
    pub(crate) report: OutOfMemory,
    pool: PoolIx,
    /// Other pools' memory is no use to an arena, or to a pool that is at its own limit.
    is_confined: bool,
    /// What is live on the device, and in the pool.
    live: [u64; 2],
    stats: StatsReport,
    usable: IdleBytes,
    tags: heapless::LinearMap<Tag, u64, TAGS_COUNTED>,
    walk: Walk,
}

impl Explanation {
    /// Starts again on a report that was left unfinished.
    pub(crate) fn resume<S: Storage>(heap: &mut Heap<S>, report: &OutOfMemory) -> Self {
        let mut explanation =
            Self::begin(heap, report.requested, PoolIx(report.unfinished_in), report.device_full);
        explanation.report.spill = report.spill;
        explanation
    }

    fn begin<S: Storage>(
        heap: &mut Heap<S>,
        requested: u64,
        pool: PoolIx,
        device_full: bool,
    ) -> Self {
        heap.tally();
        let (view, limit) = (heap.view(), heap.settings.limit());
        let mut report = OutOfMemory {
            requested,
            limit: view[pool].limit().min(limit),
            reserved: view.stats().reserved(),
            spilled: view.stats().spilled(),
            live: view.stats().live_bytes(),
            pending: view.stats().pending_bytes(),
            stranded: 0,
            device_full,
            pools: heapless::Vec::new(),
            tags: heapless::Vec::new(),
            paged: view[pool].kind().maps(),
            in_other_pools: 0,
            cause: Cause::Scattered,
            unfinished_in: pool.0,
            spill: SpillNote::None,
        };
        for (index, slot) in view.pools().iter().filter(|(_, slot)| !slot.emptied()) {
            rank(&mut report.pools, view.pools().id_of(index), slot.backed());
            report.in_other_pools += slot.backed();
        }
        report.in_other_pools -= report.pools.iter().map(|&(_, bytes)| bytes).sum::<u64>();
        let is_confined = view[pool].kind() == Kind::Arena
            || (!device_full && view[pool].room() < limit.saturating_sub(report.reserved));
        Self {
            report,
            pool,
            is_confined,
            live: [view.live_on_device(), view.live_in(pool)],
            stats: StatsReport::begin(heap),
            usable: IdleBytes::default(),
            tags: heapless::LinearMap::new(),
            walk: Walk::default(),
        }
    }

    fn add<S: Storage>(&mut self, view: View<'_, S>, block: &BlockSlot, is_part_used: bool) {
        if block.state() == State::Live && block.tag() != Tag::NONE {
            let _ = self
                .tags
                .insert(block.tag(), self.tags.get(&block.tag()).unwrap_or(&0) + block.size());
        }
        let Some(cached) = Cached::of(view, block, || is_part_used) else { return };
        self.stats.add(view, cached);
        let is_usable = !self.is_confined || view[cached.zone].pool() == self.pool;
        let mut unusable = IdleBytes::default();
        let idle = if is_usable { &mut self.usable } else { &mut unusable };
        let unfinished = idle.unfinished;
        idle.add(view, cached);
        self.report.pending += idle.unfinished - unfinished;
    }
}

impl<S: Storage> Report<S> for Explanation {
    fn size(&self, view: View<'_, S>) -> u64 {
        Walk::size(view)
    }

    fn step(&mut self, heap: &mut Heap<S>, most: u32) -> bool {
        let (view, mut walk) = (heap.view(), self.walk);
        let has_ended = walk.step(
            view,
            most,
            |_| true,
            |block, is_part_used| self.add(view, block, is_part_used),
        );
        self.walk = walk;
        if has_ended {
            self.stats.end(heap);
            self.report.stranded = self.stats.stats.stranded_bytes;
            self.tags.iter().for_each(|(&tag, &bytes)| rank(&mut self.report.tags, tag, bytes));
            self.report.cause = cause(heap.view(), self);
            self.report.unfinished_in = 0;
        }
        has_ended
    }
}

impl IdleBytes {
    fn add<S: Storage>(&mut self, view: View<'_, S>, cached: Cached<'_>) {
        let (block, smallest) = (cached.block, view.settings().smallest_page());
        let (pool, movable) = (view.pools().pool_of(cached.zone), block.size() - cached.stranded);
        // A released graph's memory waits for its replays, which only a synchronisation ends.
        if pool.graph() && !pool.is_released() {
            self.in_graph_pools += movable;
        } else if !pool.graph()
            && view.timeline().is_unused(view[block.list()].owner(), block.epoch())
        {
            self.finished += movable;
        } else {
            self.unfinished += movable;
        }
        let smallest_pages =
            (block.end() / smallest).saturating_sub(block.address().div_ceil(smallest));
        let gained = (smallest_pages * smallest).saturating_sub(movable);
        match pool.kind() {
            Kind::Paged => self.on_smaller_pages += gained,
            Kind::Plain => self.on_pages += gained,
            _ => {}
        }
    }
}

/// The first thing that would have made room.
fn cause<S: Storage>(view: View<'_, S>, explanation: &Explanation) -> Cause {
    let Explanation { report, pool, usable: idle, live: [on_device, in_pool], .. } = explanation;
    let (slot, settings, requested) = (&view[*pool], view.settings(), report.requested);
    let passes = |live: u64, limit| live.saturating_add(requested) > limit;
    let unused = settings.limit().saturating_sub(report.reserved).min(slot.room());
    let lacking = requested.saturating_sub(if report.device_full { 0 } else { unused }).max(1);
    let could_page =
        settings.auto_backing() == Backing::Paged && view[PoolIx::DEFAULT].kind() == Kind::Plain;
    let is_rounding = report.live == 0 || report.live == report.reserved || unused >= requested;
    let causes = [
        (Cause::TooLarge, requested > report.limit.min(settings.device_bytes())),
        (Cause::Live, passes(*on_device, settings.limit())),
        (Cause::PoolLimit, !slot.emptied() && passes(*in_pool, slot.limit())),
        (Cause::Capture, view.pools().is_capturing() && idle.finished + report.pending >= lacking),
        (Cause::Pending, report.pending >= lacking),
        (Cause::Arena, slot.kind() == Kind::Arena),
        (Cause::GraphPools, idle.in_graph_pools >= lacking),
        (Cause::DeviceFull, report.device_full && report.stranded < lacking),
        (Cause::Guard, slot.kind() == Kind::Guarded),
        (Cause::LargePages, idle.on_smaller_pages >= lacking),
        (Cause::Segments, could_page && idle.on_pages >= lacking),
        (Cause::Stranded, report.stranded >= lacking),
        (Cause::Rounding, is_rounding),
    ];
    causes.into_iter().find(|&(_, applies)| applies).map_or(Cause::Scattered, |(cause, _)| cause)
}

/// Keeps the `N` largest entries, largest first.
fn rank<K, const N: usize>(top: &mut heapless::Vec<(K, u64), N>, key: K, bytes: u64) {
    let at = top.partition_point(|&(_, other)| other >= bytes);
    if bytes > 0 && at < N {
        top.truncate(N - 1);
        let _ = top.insert(at, (key, bytes));
    }
}
