//! Statistics, listings, history and the invariant checker.

use super::Allocator;
use crate::backing::guarded;
use crate::config::Backing;
use crate::heap::Heap;
use crate::heap::listing::{self, Blocks, Events, Listing};
use crate::heap::report::{self, AvailableReport, StatsReport};
use crate::inspect::{Available, BlockInfo, Corruption, Event, PoolStats, Stats};
use crate::platform::Platform;
use crate::{Address, Config, PoolId, Result, StreamId, pages};
use core::convert::Infallible;

impl<P: Platform> Allocator<P> {
    /// The settings in force. [`Backing::Auto`] has been resolved.
    #[inline(never)]
    pub fn config(&self) -> Config {
        self.unmerged(|heap| {
            let mut config = heap.settings().config().clone();
            if config.backing == Backing::Auto {
                config.backing = heap.settings().auto_backing();
            }
            config
        })
    }

    /// The statistics. O(free blocks); past 512 of those it is made as [`blocks`](Self::blocks) is.
    ///
    #[doc = example!()]
    /// allocator.free(allocator.allocate(1000, stream)?)?;
    /// assert_eq!(allocator.stats().requested_bytes.all.peak, 1000);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline(never)]
    pub fn stats(&self) -> Stats {
        self.report(|heap| StatsReport::begin(heap)).stats
    }

    /// Makes each peak the current value.
    #[inline(never)]
    pub fn reset_peak_stats(&self) {
        self.unmerged(|heap| heap.stats_mut().reset_peaks());
    }

    /// Makes each total and count zero.
    #[inline(never)]
    pub fn reset_accumulated_stats(&self) {
        self.unmerged(|heap| heap.stats_mut().reset_totals());
    }

    /// Adds to the totals that a cache in front of the allocator took a live block back and handed
    /// it out again, so many times. This is not a stable interface.
    #[doc(hidden)]
    #[inline(never)]
    pub fn count_reuses(&self, block: Address, times: u64) {
        _ = self.at_address(block, |heap, block| {
            let (size, requested) = (heap[block].size(), heap[block].requested());
            let is_oversize = size >= heap.settings().config().max_split_size;
            heap.stats_mut().count_reuses(size, requested, is_oversize, times);
        });
    }

    /// One pool's statistics.
    #[inline(never)]
    pub fn pool_stats(&self, pool: PoolId) -> Result<PoolStats> {
        self.unmerged(|heap| heap.pools().find(pool).map(|pool| report::pool_stats(heap, pool)))
    }

    /// Appends every pool that is not released, the default one first, with its statistics. The
    /// fast lock is held meanwhile, so the collection must not call the allocator.
    pub fn pools(&self, pools: &mut impl Extend<(PoolId, PoolStats)>) {
        self.unmerged(|heap| {
            for pool in heap.pools().indices() {
                let id = heap.pools().id_of(pool);
                if heap.pools().find(id).is_ok() {
                    pools.extend([(id, report::pool_stats(heap, pool))]);
                }
            }
        });
    }

    /// What `stream` can get now, from the pool that it is routed to. It costs what
    /// [`stats`](Self::stats) does.
    #[inline(never)]
    pub fn available(&self, stream: StreamId) -> Result<Available> {
        self.survey(|heap| AvailableReport::begin(heap, stream), |_| {}).map(|it| it.result())
    }

    /// The block, in any state, that covers `address`. In guard mode: the block that it lies
    /// beside, even if that was freed, which names the culprit of a fault. O(blocks).
    #[inline(never)]
    pub fn lookup(&self, address: Address) -> Option<BlockInfo> {
        let described = self.around(address, |heap, found| {
            let (view, block) = (heap.view(), found.map(|block| &heap[block]));
            // Any number of quick blocks may show as one.
            let merges = |block| {
                view.arena().would_merge_left(block)
                    || view[block].would_merge_with(&view[view[block].after()])
            };
            match guarded::explain(view, address.0) {
                None if found.is_some_and(merges) => None,
                guarded => Some(guarded.or(block.map(|block| listing::describe(view, block)))),
            }
        });
        described.unwrap_or_else(|| {
            let mut found = None;
            self.list(Blocks::Around(address.0), Events::Ignore, |it| {
                found = it.blocks.pop().or(found)
            });
            found
        })
    }

    /// Appends every block to `blocks`: region by region, each in address order. They are as they
    /// were at one moment. Misses wait meanwhile, but in a long listing other threads' hits and frees
    /// go on. A lock is held, so the collection must not call the allocator.
    pub fn blocks(&self, blocks: &mut impl Extend<BlockInfo>) {
        self.list(Blocks::All, Events::Ignore, |listing| blocks.extend(listing.blocks.drain(..)));
    }

    fn list(&self, blocks: Blocks, events: Events, deliver: impl FnMut(&mut Listing)) {
        let begin =
            |heap: &mut Heap<P::Storage>| Ok::<_, Infallible>(Listing::begin(heap, blocks, events));
        let Ok(_) = self.survey(begin, deliver);
    }

    /// Starts or stops recording into the ring of [`Capacity::history`](crate::Capacity::history)
    /// events. Starting clears it.
    ///
    #[doc = example!()]
    /// allocator.record_history(true);
    /// let block = allocator.allocate(MIB, stream)?;
    /// let mut events = Vec::new();
    /// allocator.drain_history(&mut events);
    /// assert_eq!(events.last().map(|event| event.address), Some(block.address()));
    /// # Ok::<(), Error>(())
    /// ```
    #[inline(never)]
    pub fn record_history(&self, on: bool) {
        self.unmerged(|heap| heap.record_history(on));
    }

    /// Appends the recorded events, oldest first, to `events`, and the blocks as they are after the
    /// last of them to `blocks`. It is made as [`blocks`](Self::blocks) is.
    pub fn history(&self, events: &mut impl Extend<Event>, blocks: &mut impl Extend<BlockInfo>) {
        self.list(Blocks::All, Events::Copy, |listing| {
            events.extend(listing.events.drain(..));
            blocks.extend(listing.blocks.drain(..));
        });
    }

    /// Moves the recorded events, oldest first, to `events`. It is made as
    /// [`blocks`](Self::blocks) is.
    pub fn drain_history(&self, events: &mut impl Extend<Event>) {
        self.list(Blocks::None, Events::Drain, |listing| events.extend(listing.events.drain(..)));
    }

    /// Checks every invariant of the heap and the page table. It is slow, and meant for tests. It
    /// merges the small blocks that were just freed, so later addresses may differ.
    #[inline(never)]
    pub fn check(&self) -> Result<(), Corruption> {
        self.slow(|slow| pages::check::check(slow))
    }
}
