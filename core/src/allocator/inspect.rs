//! Statistics, listings, history and the invariant checker.

use super::Allocator;
use crate::config::Backing;
use crate::inspect::{Available, BlockInfo, Corruption, Event, PoolStats, Stats};
use crate::platform::Platform;
use crate::{Address, Config, PoolId, Result, StreamId};

impl<P: Platform> Allocator<P> {
    /// The settings in force. [`Backing::Auto`] has been resolved.
    pub fn config(&self) -> Config {
        self.peek(|heap| {
            let mut config = heap.policy.config.clone();
            if config.backing == Backing::Auto {
                config.backing = heap.policy.auto_backing();
            }
            config
        })
    }

    /// The statistics. O(free blocks).
    ///
    #[doc = example!()]
    /// allocator.free(allocator.allocate(1000, stream)?)?;
    /// assert_eq!(allocator.stats().requested_bytes.all.peak, 1000);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn stats(&self) -> Stats {
        self.peek(|heap| heap.stats())
    }

    /// Makes each peak the current value.
    pub fn reset_peak_stats(&self) {
        self.peek(|heap| heap.tally.reset_peaks());
    }

    /// Makes each total and count zero.
    pub fn reset_accumulated_stats(&self) {
        self.peek(|heap| heap.tally.reset_totals());
    }

    /// One pool's statistics.
    pub fn pool_stats(&self, pool: PoolId) -> Result<PoolStats> {
        self.peek(|heap| Ok(heap.pool_stats(heap.pool(pool)?)))
    }

    /// What `stream` can get now, from the pool that it is routed to. O(free blocks).
    pub fn available(&self, stream: StreamId) -> Result<Available> {
        self.peek(|heap| heap.available(stream))
    }

    /// The block, in any state, that covers `address`. In guard mode: the block that it lies
    /// beside, even if that was freed, which names the culprit of a fault. O(blocks).
    pub fn lookup(&self, address: Address) -> Option<BlockInfo> {
        self.peek(|heap| heap.explain(address.0))
    }

    /// Appends every block to `blocks`: region by region, each in address order. The fast lock is
    /// held meanwhile, so the collection must not call the allocator.
    pub fn blocks(&self, blocks: &mut impl Extend<BlockInfo>) {
        self.peek(|heap| blocks.extend(heap.listing()));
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
    pub fn record_history(&self, on: bool) {
        self.peek(|heap| {
            heap.history.record(on);
            heap.update_watch();
        });
    }

    /// Appends the recorded events, oldest first, to `events`, and the blocks as they are after the
    /// last of them to `blocks`. The fast lock is held meanwhile.
    pub fn history(&self, events: &mut impl Extend<Event>, blocks: &mut impl Extend<BlockInfo>) {
        self.peek(|heap| {
            events.extend(heap.history.events());
            blocks.extend(heap.listing());
        });
    }

    /// Moves the recorded events, oldest first, to `events`. The fast lock is held meanwhile.
    pub fn drain_history(&self, events: &mut impl Extend<Event>) {
        self.peek(|heap| {
            events.extend(heap.history.events());
            heap.history.clear();
        });
    }

    /// Checks every invariant of the books and the page table. It is slow, and meant for tests.
    pub fn check(&self) -> Result<(), Corruption> {
        self.work(|work| work.check())
    }
}
