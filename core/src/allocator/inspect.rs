//! Statistics, listings, history and the invariant checker.

use super::Allocator;
use crate::books::{Checked, Heap, Kind, ZoneIx, ensure};
use crate::config::Backing;
use crate::inspect::{Available, BlockInfo, Corruption, Event, PoolStats, Stats};
use crate::platform::{Lock, Platform};
use crate::work::{Mappings, Role};
use crate::{Address, Config, PoolId, Result, StreamId};

impl<P: Platform> Allocator<P> {
    /// The settings in force. [`Backing::Auto`] has been resolved.
    pub fn config(&self) -> Config {
        self.heap(|heap| {
            let mut config = heap.policy.config.clone();
            if config.backing == Backing::Auto {
                let paged = heap.policy.device.granularity.is_some();
                config.backing = if paged { Backing::Paged } else { Backing::Plain };
            }
            config
        })
    }

    /// The statistics. O(free blocks).
    pub fn stats(&self) -> Stats {
        self.heap(|heap| heap.stats())
    }

    /// Makes each peak the current value.
    pub fn reset_peak_stats(&self) {
        self.heap(|heap| heap.tally.reset_peaks());
    }

    /// Makes each total and count zero.
    pub fn reset_accumulated_stats(&self) {
        self.heap(|heap| heap.tally.reset_totals());
    }

    /// One pool's statistics.
    pub fn pool_stats(&self, pool: PoolId) -> Result<PoolStats> {
        self.heap(|heap| Ok(heap.pool_stats(heap.pool(pool)?)))
    }

    /// What `stream` can get now, from the pool that it is routed to. O(free blocks).
    pub fn available(&self, stream: StreamId) -> Result<Available> {
        self.heap(|heap| heap.available(stream))
    }

    /// The block, in any state, that covers `address`. In guard mode: the block that it lies
    /// beside, even if that was freed, which names the culprit of a fault. O(blocks).
    pub fn lookup(&self, address: Address) -> Option<BlockInfo> {
        self.heap(|heap| heap.explain(address.0))
    }

    /// Appends every block to `blocks`: region by region, each in address order. The fast lock is
    /// held meanwhile, so the collection must not call the allocator.
    pub fn blocks(&self, blocks: &mut impl Extend<BlockInfo>) {
        self.heap(|heap| blocks.extend(heap.all_blocks().map(|block| heap.describe(block))));
    }

    /// Starts or stops recording into the ring of [`Capacity::history`](crate::Capacity::history)
    /// events. Starting clears it.
    pub fn record_history(&self, on: bool) {
        self.heap(|heap| heap.history.record(on));
    }

    /// Appends the recorded events, oldest first, to `events`, and the blocks as they are after the
    /// last of them to `blocks`. The fast lock is held meanwhile.
    pub fn history(&self, events: &mut impl Extend<Event>, blocks: &mut impl Extend<BlockInfo>) {
        self.heap(|heap| {
            events.extend(heap.history.events());
            blocks.extend(heap.all_blocks().map(|block| heap.describe(block)));
        });
    }

    /// Moves the recorded events, oldest first, to `events`. The fast lock is held meanwhile.
    pub fn drain_history(&self, events: &mut impl Extend<Event>) {
        self.heap(|heap| {
            events.extend(heap.history.events());
            heap.history.clear();
        });
    }

    /// Checks every invariant of the books and the page table. It is slow, and meant for tests.
    pub fn check(&self) -> Result<(), Corruption> {
        self.work(|work| {
            work.check_imports()?;
            work.books
                .with(|heap| heap.check().and_then(|()| check_pages(heap, &work.shop.mappings)))
        })
    }
}

fn check_pages<S: crate::platform::Storage>(heap: &Heap<S>, mappings: &Mappings<S>) -> Checked {
    let (mut found, mut in_segments) = (0, 0);
    for (_, region) in heap.regions.iter().filter(|(_, region)| region.zone != ZoneIx::NIL) {
        let pool = &heap.pools[heap.zones[region.zone].pool];
        if !pool.kind.maps() {
            in_segments += region.bytes;
            continue;
        }
        for block in heap.rightwards(region.first).map(|block| &heap.blocks[block]) {
            if block.state == crate::books::State::Hole {
                continue;
            }
            let pages = region.page_ceiling(block.address)..region.page_ceiling(block.end());
            for page in crate::work::pages_of(pages, region.page_size) {
                let role = mappings.at(page, region.page_size).map(|at| mappings.table[at].role);
                let mapped = role.is_some_and(|role| role != Role::Spare);
                ensure(mapped || pool.emptied || !block.state.is_backed(), "blocks have pages")?;
                found += usize::from(mapped);
            }
        }
        ensure(
            pool.kind != Kind::Paged || region.start % region.page_size == 0,
            "pages are aligned",
        )?;
    }
    let own =
        mappings.table.iter().filter(|(_, slot)| slot.bytes > 0 && slot.mapped && !slot.imported);
    ensure(
        own.filter(|(_, slot)| slot.role != Role::Spare).count() == found,
        "holes have only spares",
    )?;
    let offered = mappings.table.iter().any(|(_, slot)| slot.role == Role::Offered);
    ensure(!offered, "no offer outlives its miss")?;
    let held = mappings.created_bytes() + in_segments + heap.tally.ordered_reserved;
    ensure(held == heap.tally.reserved(), "statistics match the memory held")
}
