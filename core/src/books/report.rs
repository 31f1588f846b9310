//! Reading the books: statistics, block listings and the out-of-memory report.

use super::zones::GROWABLE;
use super::{BlockIx, BlockSlot, Heap, Kind, Phase, PoolIx, RegionIx, State, StreamIx, ZoneIx};
use crate::config::Backing;
use crate::error::Cause;
use crate::inspect::{Available, BlockInfo, BlockState, EventKind, PoolStats, Stats};
use crate::platform::Storage;
use crate::{Address, Error, OutOfMemory, Result, StreamId, Tag};

/// How many different tags the out-of-memory report adds up.
const TAGS_COUNTED: usize = 32;

/// Free bytes that did not serve a request.
#[derive(Default)]
struct IdleBytes {
    finished: u64,
    in_graph_pools: u64,
    /// Stranded in pages, and in plain segments, where the smallest pages would be whole.
    on_smaller_pages: u64,
    on_pages: u64,
}

/// Keeps the `N` largest entries, largest first.
fn rank<K, const N: usize>(top: &mut heapless::Vec<(K, u64), N>, key: K, bytes: u64) {
    let at = top.partition_point(|&(_, other)| other >= bytes);
    if bytes > 0 && at < N {
        top.truncate(N - 1);
        let _ = top.insert(at, (key, bytes));
    }
}

impl<S: Storage> Heap<S> {
    /// The part of a free block that can neither move nor be released.
    fn stranded(&self, block: &BlockSlot) -> u64 {
        let region = &self.regions[block.region];
        if region.page_size == 0 {
            return if block.has_neighbours() { block.size } else { 0 };
        }
        let idle =
            region.page_floor(block.end()).saturating_sub(region.page_ceiling(block.address));
        block.size - idle
    }

    /// The free blocks that have memory behind them, each with its zone.
    fn cached(&self) -> impl Iterator<Item = (ZoneIx, BlockSlot)> {
        let zoned = self.free_runs().map(|block| (self.shelves[block.shelf].zone, block));
        zoned.filter(|&(zone, _)| !self.pools[self.zones[zone].pool].emptied)
    }

    /// O(free blocks).
    pub(crate) fn stats(&mut self) -> Stats {
        let (mut cached, mut stranded) = (0, 0);
        let (mut split_blocks, mut split_bytes) = ([0; 2], [0; 2]);
        let held = self.pools.iter().filter(|(_, it)| !it.emptied && it.kind != Kind::Ordered);
        let backed: u64 = held.map(|(_, pool)| pool.backed).sum();
        for (zone, block) in self.cached() {
            let part = self.stranded(&block);
            cached += block.size;
            stranded += part;
            if !self.kind_of(zone).maps() && part > 0 {
                split_blocks[usize::from(!self.is_small(zone))] += 1;
                split_bytes[usize::from(!self.is_small(zone))] += part;
            }
        }
        for (_, region) in self.regions.iter().filter(|_| self.policy.config.guard) {
            let before_guarded_block = &self.blocks[region.first];
            if before_guarded_block.state == State::Claimed
                && before_guarded_block.after != BlockIx::NIL
            {
                cached += before_guarded_block.size;
                stranded += before_guarded_block.size;
            }
        }
        self.tally.split_blocks.set(split_blocks);
        self.tally.split_bytes.set(split_bytes);
        let in_driver_pool = self.tally.ordered_reserved;
        Stats {
            cached_bytes: cached + in_driver_pool.saturating_sub(self.in_ordered_blocks()),
            stranded_bytes: stranded,
            quarantined_bytes: (self.tally.reserved() - in_driver_pool).saturating_sub(backed),
            limit: self.policy.limit,
            max_split_size: self.policy.config.max_split_size,
            ..self.tally.stats()
        }
    }

    pub(crate) fn pool_stats(&self, pool: PoolIx) -> PoolStats {
        let slot = &self.pools[pool];
        let shelves = || self.zones_of(pool).flat_map(|zone| self.shelves_of(zone));
        PoolStats {
            allocations: shelves().map(|shelf| u64::from(self.shelves[shelf].live)).sum(),
            allocated_bytes: shelves().map(|shelf| self.shelves[shelf].live_bytes).sum(),
            reserved_bytes: slot.backed,
            peak_reserved_bytes: slot.peak_backed,
            limit: slot.limit.min(self.policy.limit),
            references: slot.references,
            paused: matches!(slot.phase, Phase::Paused | Phase::Changing),
        }
    }

    pub(crate) fn available(&self, id: StreamId) -> Result<Available> {
        let (stream, pool) = (self.stream(id)?, self.routed_pool(id));
        let mut available = Available::default();
        if self.lost || self.need_active(pool).is_err() {
            return Ok(available);
        }
        for (zone, block) in self.cached() {
            let shelf = &self.shelves[block.shelf];
            let serves = self.zones[zone].pool == pool && self.zones[zone].class != GROWABLE;
            if serves && (shelf.owner == stream || shelf.common == block.shelf) {
                available.bytes += block.size;
                available.largest_block = available.largest_block.max(block.size);
            }
        }
        if self.over_limit {
            let room = self.policy.limit.saturating_sub(self.live_on_device());
            available.bytes = available.bytes.min(room);
            available.largest_block =
                available.largest_block.min(room - room % self.policy.quantum);
        }
        Ok(available)
    }

    pub(crate) fn listing(&self) -> impl Iterator<Item = BlockInfo> {
        let starts = self.all_blocks().filter(|&block| !self.continues_a_run(block));
        starts.map(|block| self.describe(block))
    }

    pub(crate) fn describe(&self, block: BlockIx) -> BlockInfo {
        let first = self.leftwards(block).find(|&block| !self.continues_a_run(block));
        let slot = &self.as_merged(first.unwrap_or(block));
        let (zone, region) = (self.zone_of(block), &self.regions[slot.region]);
        let state = match slot.state {
            State::Live => BlockState::Live,
            State::Pending | State::Returning => BlockState::Pending,
            State::Free | State::Recent | State::Claimed => BlockState::Free,
            _ => BlockState::Unmapped,
        };
        let live = state == BlockState::Live;
        BlockInfo {
            address: Address(slot.address),
            size: slot.size,
            requested: if live { slot.mark } else { 0 },
            state,
            stream: self.stream_id(self.shelves[slot.shelf].owner),
            pool: self.pool_id(self.zones[zone].pool),
            tag: if live { Tag(slot.tag) } else { Tag::NONE },
            region: Address(if slot.region == RegionIx::NIL { slot.address } else { region.start }),
            region_serial: region.serial,
            page_size: region.page_size,
            small: self.is_small(zone),
        }
    }

    /// Region by region, each in address order; then the driver's stream-ordered blocks.
    pub(crate) fn all_blocks(&self) -> impl Iterator<Item = BlockIx> {
        let ordered = self
            .blocks
            .iter()
            .filter(|(_, slot)| slot.state != State::Vacant && slot.region == RegionIx::NIL);
        (self.regions.iter().flat_map(|(_, region)| self.rightwards(region.first)))
            .chain(ordered.map(|(block, _)| block))
    }

    /// The block around an address; in guard mode, the block whose pages or guard it lies in, even
    /// if that block has been freed.
    pub(crate) fn explain(&self, address: u64) -> Option<BlockInfo> {
        let guarded = self.region_around(address).map(|region| &self.regions[region]);
        let Some(region) = guarded.filter(|region| self.kind_of(region.zone) == Kind::Guarded)
        else {
            return self.block_around(address).map(|block| self.describe(block));
        };
        let mut info = self.describe(self.rightwards(region.first).last()?);
        (info.address, info.requested) = (Address(region.extent), region.max_extent);
        (info.size, info.tag) = (region.max_extent, Tag(region.tag));
        Some(info)
    }

    #[cold]
    pub(crate) fn out_of_memory(
        &mut self,
        requested: u64,
        stream: StreamIx,
        pool: PoolIx,
        device_full: bool,
    ) -> Error {
        self.tally.counts.ooms += 1;
        self.log(EventKind::OutOfMemory, 0, requested, stream, Tag::NONE);
        let stats = self.stats();
        let mut report = OutOfMemory {
            requested,
            limit: self.pool_stats(pool).limit,
            reserved: stats.reserved_bytes.all.current,
            live: stats.allocated_bytes.all.current,
            pending: stats.pending_bytes,
            stranded: stats.stranded_bytes,
            device_full,
            pools: heapless::Vec::new(),
            tags: heapless::Vec::new(),
            paged: self.pools[pool].kind.maps(),
            in_other_pools: 0,
            cause: Cause::Scattered,
        };
        for (index, slot) in self.pools.iter().filter(|(_, slot)| !slot.emptied) {
            rank(&mut report.pools, self.pool_id(index), slot.backed);
            report.in_other_pools += slot.backed;
        }
        let mut idle = IdleBytes::default();
        let smallest_page = self.policy.device.granularity.unwrap_or(1).max(self.policy.quantum);
        for (zone, block) in self.cached() {
            let stranded = self.stranded(&block);
            let movable = block.size - stranded;
            if self.pools[self.zones[zone].pool].graph {
                idle.in_graph_pools += movable;
            } else if !self.is_unused(self.shelves[block.shelf].owner, block.mark) {
                report.pending += movable;
            } else {
                idle.finished += movable;
            }
            let whole =
                (block.end() / smallest_page).saturating_sub(block.address.div_ceil(smallest_page));
            let freed_by_small_pages = (whole * smallest_page).saturating_sub(movable);
            match self.kind_of(zone) {
                Kind::Paged => idle.on_smaller_pages += freed_by_small_pages,
                Kind::Plain => idle.on_pages += freed_by_small_pages,
                _ => {}
            }
        }
        report.cause = self.cause(&report, pool, &idle);
        report.in_other_pools -= report.pools.iter().map(|&(_, bytes)| bytes).sum::<u64>();
        self.rank_tags(&mut report);
        Error::OutOfMemory(report)
    }

    /// The first thing that would have made room.
    fn cause(&self, report: &OutOfMemory, pool: PoolIx, idle: &IdleBytes) -> Cause {
        let (slot, requested) = (&self.pools[pool], report.requested);
        let own = self.pool_stats(pool).allocated_bytes;
        let over = |live: u64, limit| live.saturating_add(requested) > limit;
        let has_pages = self.policy.auto_backing() == Backing::Paged;
        let unused = self.policy.limit.saturating_sub(report.reserved).min(self.pool_room(pool));
        let lacking = requested.saturating_sub(if report.device_full { 0 } else { unused }).max(1);
        if requested > report.limit.min(self.policy.device.total_bytes) {
            Cause::TooLarge
        } else if over(self.live_on_device(), self.policy.limit) {
            Cause::Live
        } else if !slot.emptied && over(own, slot.limit) {
            Cause::PoolLimit
        } else if self.is_capturing() && idle.finished + report.pending >= lacking {
            Cause::Capture
        } else if report.pending >= lacking {
            Cause::Pending
        } else if idle.in_graph_pools >= lacking {
            Cause::GraphPools
        } else if slot.kind == Kind::Arena {
            Cause::Arena
        } else if report.device_full && report.stranded < lacking {
            Cause::DeviceFull
        } else if slot.kind == Kind::Guarded {
            Cause::Guard
        } else if idle.on_smaller_pages >= lacking {
            Cause::LargePages
        } else if idle.on_pages >= lacking && has_pages {
            Cause::Segments
        } else if report.stranded >= lacking {
            Cause::Stranded
        } else if report.live == 0 || report.live == report.reserved || unused >= requested {
            Cause::Rounding
        } else {
            Cause::Scattered
        }
    }

    fn rank_tags(&self, report: &mut OutOfMemory) {
        let mut totals = heapless::LinearMap::<u64, u64, TAGS_COUNTED>::new();
        for (_, slot) in self.blocks.iter().filter(|(_, slot)| slot.state == State::Live) {
            if slot.tag != Tag::NONE.0 {
                let _ = totals.insert(slot.tag, totals.get(&slot.tag).unwrap_or(&0) + slot.size);
            }
        }
        totals.iter().for_each(|(&tag, &bytes)| rank(&mut report.tags, Tag(tag), bytes));
    }
}
