//! The hit: serving a request from a free block, in O(1).

use super::policy::SMALL_MAX;
use super::shelves::ShelfIx;
use super::zones::GROWABLE;
use super::{BlockIx, Heap, Kind, PoolIx, State, StreamIx, ZoneIx};
use crate::inspect::EventKind;
use crate::platform::Storage;
use crate::{Address, Block, Error, GIB, Request, Result, Span, TableName, Tag, Wait};

/// How many free blocks of a shelf are tried for a request that the first may not suit.
const TRIES: usize = 8;

/// A request that has been checked, and resolved against the books.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need {
    pub(crate) size: u64,
    pub(crate) alignment: u64,
    pub(crate) stream: StreamIx,
    pub(crate) pool: PoolIx,
    pub(crate) kind: Kind,
    pub(crate) zone: ZoneIx,
    /// The stream's shelf in the zone.
    pub(crate) home: ShelfIx,
    /// It leaves the common blocks to other streams.
    pub(crate) own_only: bool,
}

impl<S: Storage> Heap<S> {
    /// The whole of an ordinary hit. `None` says only that [`resolve`](Self::resolve) must look.
    ///
    /// Inlined under a lock, it would read each table's address again after every store.
    #[inline(never)]
    pub(crate) fn hit(&mut self, request: &Request) -> Option<Block> {
        let stream = self.streams.get(request.stream.slot)?;
        let ordinary = stream.stamp == request.stream.stamp
            && request.bytes.wrapping_sub(1) < self.policy.largest
            && self.blocks.available() > self.earmarked;
        if !ordinary {
            return None;
        }
        let size = ((request.bytes - 1) | (self.policy.quantum - 1)) + 1;
        let home = stream.route[self.policy.class_of(size)];
        let recent = if size <= SMALL_MAX { self.pop_recent(home, size) } else { None };
        let block = match recent {
            Some(block) => block,
            None => self.cut(home, size)?,
        };
        let handle = self.hand_out(block, home, request.bytes, request.tag);
        self.blocks[block].set_sealed(request.sealed);
        Some(handle)
    }

    /// Takes exactly `size` from a stream's shelf, or else from the common one.
    #[inline(always)]
    fn cut(&mut self, home: ShelfIx, size: u64) -> Option<BlockIx> {
        let block = match self.take_fit(home, size) {
            Some(block) => block,
            None if self.contention > 0 => return None,
            None => self.take_fit(self.shelves[home].common, size)?,
        };
        if self.blocks[block].size > size {
            let rest = self.split(block, size);
            self.shelve(rest);
        }
        Some(block)
    }

    /// Makes a block that is on no list live. When it is freed it goes to `home`.
    #[inline(always)]
    pub(crate) fn hand_out(
        &mut self,
        block: BlockIx,
        home: ShelfIx,
        bytes: u64,
        tag: Tag,
    ) -> Block {
        let slot = &mut self.blocks[block];
        (slot.state, slot.special, slot.previous) = (State::Live, false, BlockIx::NIL);
        (slot.shelf, slot.mark, slot.tag) = (home, bytes, tag.0);
        slot.set_sealed(false);
        let size = slot.size;
        let handle = self.handle(block);
        self.count_live(home, 1, size);
        self.tally.allocate(size, bytes);
        self.index_block(block);
        if self.history.is_on() {
            self.log_block(EventKind::Allocate, block, self.shelves[home].owner);
        }
        handle
    }

    #[inline(always)]
    pub(crate) fn handle(&self, block: BlockIx) -> Block {
        let slot = &self.blocks[block];
        let span = Span { address: Address(slot.address), size: slot.mark };
        Block { span, slot: block.0, generation: slot.generation, allocator: self.stamp }
    }

    /// Hands out a block that was claimed, whatever its backing.
    pub(crate) fn deliver(&mut self, block: BlockIx, home: ShelfIx, bytes: u64, tag: Tag) -> Block {
        let handle = self.hand_out(block, home, bytes, tag);
        let oversize = self.blocks[block].size >= self.policy.config.max_split_size;
        if oversize {
            self.tally.oversize_allocations.add(1);
        }
        self.blocks[block].special =
            oversize || self.kind_of(self.shelves[home].zone).returns_each_block();
        handle
    }

    pub(crate) fn resolve(&mut self, request: &Request) -> Result<Need> {
        self.usable()?;
        let stream = self.stream(request.stream)?;
        if !request.alignment.is_power_of_two() || request.alignment > GIB {
            return Err(Error::BadAlignment(request.alignment));
        }
        let routed = self.routed_pool(request.stream);
        let pool = request.pool.map_or(Ok(routed), |pool| self.pool(pool))?;
        let mut need = self.need(request.bytes, stream, pool)?;
        need.alignment = need.alignment.max(request.alignment);
        need.own_only = request.wait == Wait::Anything && self.has_enough_of_its_own(&need);
        let uniform = matches!(need.kind, Kind::Paged | Kind::Arena | Kind::Plain | Kind::Custom)
            && !self.policy.rounds_to_octaves()
            && self.policy.config.max_split_size == u64::MAX;
        if pool == routed && uniform {
            self.streams[stream].route[self.policy.class_of(need.size)] = need.home;
        }
        Ok(need)
    }

    pub(crate) fn need(&mut self, bytes: u64, stream: StreamIx, pool: PoolIx) -> Result<Need> {
        self.need_active(pool)?;
        let limit = self.policy.limit.min(self.pools[pool].limit);
        if bytes > limit.min(self.policy.device.total_bytes) {
            return Err(self.out_of_memory(bytes, stream, pool, false));
        }
        if bytes > self.policy.largest {
            return Err(Error::TableFull(TableName::SizeClasses));
        }
        let (size, kind) = (self.policy.round(bytes), self.pools[pool].kind);
        let zone = self.zone_for(pool, size);
        let home = self.open_shelf(pool, zone, stream)?;
        let zone = self.shelves[home].zone;
        Ok(Need {
            size,
            alignment: self.policy.quantum,
            stream,
            pool,
            kind,
            zone,
            home,
            own_only: false,
        })
    }

    /// Claims a free block for any request: aligned, in any pool, under any rule for splitting.
    pub(crate) fn claim_cached(&mut self, need: &Need) -> Result<Option<BlockIx>> {
        for shelf in self.sources(need) {
            let padded = need.size + need.alignment - self.policy.quantum;
            let found = (self.smallest_first(shelf, need.size).take(TRIES))
                .chain(self.find(shelf, padded).map(|(block, _)| block))
                .find(|&block| self.placement(block, need).is_some());
            if let Some(block) = found {
                return self.claim_within(block, need);
            }
        }
        Ok(None)
    }

    /// Claims the part of a free block that serves `need`, if there is one.
    fn claim_within(&mut self, block: BlockIx, need: &Need) -> Result<Option<BlockIx>> {
        let Some((start, end)) = self.placement(block, need) else { return Ok(None) };
        let slot = &self.blocks[block];
        self.need_blocks(u64::from(start > slot.address) + u64::from(end < slot.end()))?;
        Ok(Some(self.carve(block, start, end, State::Claimed)))
    }

    /// Claims the start of a segment that was taken for `need`, unless it is badly aligned. Takes
    /// up to two slots that the caller has checked for.
    pub(crate) fn claim_fresh(&mut self, block: BlockIx, need: &Need) -> Option<BlockIx> {
        let whole = need.size >= self.policy.config.max_split_size;
        let (start, end) = self.placement(block, &Need { kind: Kind::Paged, ..*need })?;
        let end = if whole { self.blocks[block].end() } else { end };
        Some(self.carve(block, start, end, State::Claimed))
    }

    fn placement(&self, block: BlockIx, need: &Need) -> Option<(u64, u64)> {
        let slot = &self.blocks[block];
        let start = slot.address.checked_next_multiple_of(need.alignment)?;
        let end = start.checked_add(need.size).filter(|&end| end <= slot.end())?;
        let splits = self.policy.fit(need.kind, need.size, slot.end() - start)?;
        Some((start, if splits { end } else { slot.end() }))
    }

    /// A last resort: claims a free block that was set aside for requests of another size.
    pub(crate) fn claim_from_other_zones(
        &mut self,
        need: &Need,
    ) -> Result<Option<(BlockIx, Need)>> {
        let mut next = self.pools[need.pool].first_zone;
        while let Some(zone) = next.some() {
            let slot = self.zones[zone];
            next = slot.next;
            if zone == need.zone || slot.class == GROWABLE {
                continue;
            }
            let Ok(home) = self.open_shelf(need.pool, (slot.class, slot.page_size), need.stream)
            else {
                continue;
            };
            let other = Need { zone, home, own_only: false, ..*need };
            if let Some(block) = self.claim_cached(&other)? {
                return Ok(Some((block, other)));
            }
        }
        Ok(None)
    }
}
