//! Reading the books: statistics, block listings and the out-of-memory report.

use super::zones::GROWABLE;
use super::{BlockIx, Heap, Kind, Phase, PoolIx, RegionIx, State, StreamIx, ZoneIx};
use crate::inspect::{Available, BlockInfo, BlockState, EventKind, PoolStats, Stats};
use crate::platform::Storage;
use crate::{Address, Error, OutOfMemory, Result, StreamId, Tag};

/// How many different tags the out-of-memory report adds up.
const TAGS_COUNTED: usize = 32;

/// Keeps the `N` largest entries, largest first.
fn rank<K, const N: usize>(top: &mut heapless::Vec<(K, u64), N>, key: K, bytes: u64) {
    let at = top.partition_point(|&(_, other)| other >= bytes);
    if bytes > 0 && at < N {
        top.truncate(N - 1);
        let _ = top.insert(at, (key, bytes));
    }
}

impl<S: Storage> Heap<S> {
    fn free_blocks_of(&self, zone: ZoneIx) -> impl Iterator<Item = BlockIx> {
        self.shelves_of(zone).flat_map(|shelf| self.smallest_first(shelf, 0))
    }

    /// The part of a free block that can neither move nor be released.
    fn stranded(&self, block: BlockIx) -> u64 {
        let slot = &self.blocks[block];
        if self.regions[slot.region].page_size == 0 {
            return if slot.has_neighbours() { slot.size } else { 0 };
        }
        let idle = self.whole_pages(block);
        slot.size - (idle.end - idle.start)
    }

    /// O(free blocks).
    pub(crate) fn stats(&mut self) -> Stats {
        let (mut cached, mut stranded, mut backed) = (0, 0, 0);
        let (mut split_blocks, mut split_bytes) = ([0; 2], [0; 2]);
        for (index, pool) in self.pools.iter().filter(|(_, pool)| !pool.emptied) {
            if pool.kind == Kind::Ordered {
                continue;
            }
            backed += pool.backed;
            for zone in self.zones_of(index) {
                for block in self.free_blocks_of(zone) {
                    let part = self.stranded(block);
                    cached += self.blocks[block].size;
                    stranded += part;
                    if !pool.kind.maps() && part > 0 {
                        split_blocks[usize::from(!self.is_small(zone))] += 1;
                        split_bytes[usize::from(!self.is_small(zone))] += part;
                    }
                }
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
        for zone in self.zones_of(pool).filter(|&zone| self.zones[zone].class != GROWABLE) {
            for shelf in self.shelves_for(zone, stream) {
                let sizes = || self.largest_first(shelf).map(|block| self.blocks[block].size);
                available.bytes += sizes().sum::<u64>();
                available.largest_block = available.largest_block.max(sizes().next().unwrap_or(0));
            }
        }
        Ok(available)
    }

    pub(crate) fn describe(&self, block: BlockIx) -> BlockInfo {
        let slot = &self.blocks[block];
        let (zone, region) = (self.zone_of(block), &self.regions[slot.region]);
        let state = match slot.state {
            State::Live => BlockState::Live,
            State::Pending | State::Returning => BlockState::Pending,
            State::Free | State::Claimed => BlockState::Free,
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
            idle_in_pinned_pools: 0,
        };
        for (index, slot) in self.pools.iter().filter(|(_, slot)| !slot.emptied) {
            rank(&mut report.pools, self.pool_id(index), slot.backed);
            report.in_other_pools += slot.backed;
            for block in self.zones_of(index).flat_map(|zone| self.free_blocks_of(zone)) {
                let movable = self.blocks[block].size - self.stranded(block);
                if slot.graph {
                    report.idle_in_pinned_pools += movable;
                } else if !self.is_finished(block) {
                    report.pending += movable;
                }
            }
        }
        report.in_other_pools -= report.pools.iter().map(|&(_, bytes)| bytes).sum::<u64>();
        self.rank_tags(&mut report);
        Error::OutOfMemory(report)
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
