//! Requests that the hit cannot serve as they are: checking them, and searching with care.

use super::shelves::ShelfIx;
use super::zones::GROWABLE;
use super::{BlockIx, Heap, Kind, PoolIx, State, StreamIx, ZoneIx};
use crate::platform::Storage;
use crate::{Error, GIB, Request, Result, TableName, Wait};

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
            && self.splits_freely(pool)
            && !self.over_limit;
        if pool == routed && uniform {
            self.streams[stream].route[self.policy.class_of(need.size)] = need.home;
        }
        Ok(need)
    }

    /// Whether neither a setting nor the pool keeps any of its segments whole.
    pub(crate) fn splits_freely(&self, pool: PoolIx) -> bool {
        self.policy.config.max_split_size == u64::MAX && !self.pools[pool].unsplit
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
            if let Some(block) = self.suitable_block(shelf, need) {
                return self.claim_within(block, need);
            }
        }
        Ok(None)
    }

    fn suitable_block(&self, shelf: ShelfIx, need: &Need) -> Option<BlockIx> {
        let padded = need.size + need.alignment - self.policy.quantum;
        (self.smallest_first(shelf, need.size).take(TRIES))
            .chain(self.find(shelf, padded).map(|(block, _)| block))
            .find(|&block| self.placement(block, need).is_some())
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
        let whole = need.size >= self.policy.config.max_split_size || self.pools[need.pool].unsplit;
        let (start, end) = self.placement(block, &Need { kind: Kind::Paged, ..*need })?;
        let end = if whole { self.blocks[block].end() } else { end };
        Some(self.carve(block, start, end, State::Claimed))
    }

    fn placement(&self, block: BlockIx, need: &Need) -> Option<(u64, u64)> {
        let slot = &self.blocks[block];
        let start = slot.address.checked_next_multiple_of(need.alignment)?;
        let end = start.checked_add(need.size).filter(|&end| end <= slot.end())?;
        let unsplit = self.pools[need.pool].unsplit;
        // What alignment skips would be a second block in a region that is promised to one.
        let splits_page = need.kind == Kind::Dedicated && start != slot.address;
        if splits_page || (unsplit && slot.has_neighbours()) {
            return None;
        }
        let splits = self.policy.fit(need.kind, unsplit, need.size, slot.end() - start)?;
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

    /// Whether that last resort would serve `need`, if the stream could have one more shelf.
    pub(crate) fn lacks_only_a_shelf(&self, need: &Need) -> bool {
        let out_of_reach = |zone| {
            let slot = &self.zones[zone];
            slot.class != GROWABLE
                && self.shelf_of(zone, need.stream).is_none()
                && self.suitable_block(slot.common, need).is_some()
        };
        self.shelves.available() == 0 && self.zones_of(need.pool).any(out_of_reach)
    }
}
