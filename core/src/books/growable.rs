//! Growable buffers: a region each, whose first block is live while any of it is mapped.
//!
//! The length that was promised is kept apart from the bytes that are mapped. Growth maps first and
//! promises afterwards, so that a failed group can give its pages back while other threads grow.

use super::holds::HoldIx;
use super::zones::GROWABLE;
use super::{BlockIx, Heap, HoldSlot, Kind, Need, PoolIx, RegionIx, State, StreamIx, Window};
use crate::ids::fresh_stamp;
use crate::inspect::EventKind;
use crate::platform::Storage;
use crate::{Error, Feature, GIB, GrowableId, GrowableOptions, Result, StreamId, Tag};
use bytemuck::Zeroable;

impl<S: Storage> Heap<S> {
    pub(crate) fn is_growable(&self, block: BlockIx) -> bool {
        self.zones[self.zone_of(block)].class == GROWABLE
    }

    pub(crate) fn growable(&self, id: GrowableId) -> Result<RegionIx> {
        match self.regions.get(id.slot) {
            Some(slot) if slot.stamp == id.stamp => Ok(RegionIx(id.slot)),
            _ => Err(Error::UnknownGrowable),
        }
    }

    /// What a new buffer would need to be mapped whole.
    pub(crate) fn plan_growable(&mut self, options: &GrowableOptions) -> Result<Need> {
        self.usable()?;
        let pool = options.pool.map_or(Ok(PoolIx::DEFAULT), |pool| self.pool(pool))?;
        if self.pools[pool].kind != Kind::Paged {
            return Err(Error::Unsupported(Feature::VirtualMemory));
        }
        let page_size = options.page_size.unwrap_or(self.policy.page_sizes[0]);
        let smallest = self.policy.device.granularity.unwrap_or(0).max(self.policy.quantum);
        if !page_size.is_power_of_two() || !(smallest..=GIB).contains(&page_size) {
            return Err(Error::BadAlignment(page_size));
        }
        let size = options.max_bytes.clamp(1, 1 << 62).next_multiple_of(page_size);
        self.growable_need(pool, page_size, options.stream, size)
    }

    fn growable_need(
        &mut self,
        pool: PoolIx,
        page: u64,
        stream: StreamId,
        size: u64,
    ) -> Result<Need> {
        self.need_active(pool)?;
        let stream = self.stream(stream)?;
        let home = self.open_shelf(pool, (GROWABLE, page), stream)?;
        let zone = self.shelves[home].zone;
        Ok(Need {
            size,
            alignment: page,
            stream,
            pool,
            kind: Kind::Paged,
            zone,
            home,
            own_only: false,
        })
    }

    pub(crate) fn name_growable(
        &mut self,
        region: RegionIx,
        options: &GrowableOptions,
    ) -> GrowableId {
        let slot = &mut self.regions[region];
        (slot.stamp, slot.max_extent) = (fresh_stamp(), options.max_bytes);
        (slot.stream, slot.tag) = (options.stream.to_bits(), options.tag.0);
        GrowableId { slot: region.0, stamp: slot.stamp }
    }

    pub(crate) fn mapped_part(&self, region: RegionIx) -> Option<BlockIx> {
        Some(self.regions[region].first).filter(|&first| self.blocks[first].state == State::Live)
    }

    pub(crate) fn mapped_bytes(&self, region: RegionIx) -> u64 {
        self.mapped_part(region).map_or(0, |block| self.blocks[block].size)
    }

    /// What must be added for `len` bytes to be mapped; its size is 0 if they are.
    pub(crate) fn extension(&mut self, id: GrowableId, len: u64) -> Result<Need> {
        self.usable()?;
        let region = self.growable(id)?;
        let slot = self.regions[region];
        if len > slot.max_extent {
            return Err(Error::OutOfBounds { offset: 0, size: len, available: slot.max_extent });
        }
        let size = len.next_multiple_of(slot.page_size).saturating_sub(self.mapped_bytes(region));
        let stream = StreamId::from_bits(slot.stream);
        self.growable_need(self.zones[slot.zone].pool, slot.page_size, stream, size)
    }

    /// `None` while what follows the mapped part is still in use.
    pub(crate) fn extension_window(&self, region: RegionIx, need: &Need) -> Option<Window> {
        let first = self.regions[region].first;
        let next = self.mapped_part(region).map_or(first, |block| self.blocks[block].after);
        self.window_at(next, self.blocks[next].address, need)
    }

    pub(crate) fn extend(&mut self, region: RegionIx, claimed: BlockIx, need: &Need) {
        match self.mapped_part(region) {
            Some(block) => self.resize(block, |heap| heap.absorb(block, claimed)),
            None => {
                self.hand_out(claimed, need.home, need.size, Tag(self.regions[region].tag));
                self.blocks[claimed].special = true;
            }
        }
    }

    fn resize<R>(&mut self, block: BlockIx, change: impl FnOnce(&mut Self) -> R) -> R {
        let old = self.blocks[block];
        self.erase(block);
        let result = change(self);
        self.hand_out(block, old.shelf, self.blocks[block].size, Tag(old.tag));
        self.blocks[block].special = true;
        result
    }

    /// Notes that work on `stream` uses a buffer, whatever its length now or later.
    pub(crate) fn record_user(&mut self, region: RegionIx, stream: StreamIx) -> Result<()> {
        let users = self.regions[region].users;
        let of = |stream| self.siblings(users).find(|&hold| self.holds[hold].stream == stream);
        if of(stream).is_none() && self.own_stream_of(region) != stream {
            match of(StreamIx::NIL) {
                Some(spent) => self.holds[spent].stream = stream,
                None => {
                    // A block with holds has one for its own stream too.
                    let first = users == HoldIx::NIL;
                    self.holds.need(1 + u32::from(first))?;
                    if first {
                        self.push_user(region, self.own_stream_of(region));
                    }
                    self.push_user(region, stream);
                }
            }
        }
        if let Some(block) = self.mapped_part(region) {
            self.log_block(EventKind::Use, block, stream);
        }
        Ok(())
    }

    /// Even if that stream has retired, its work may still be using the mapped part.
    fn own_stream_of(&self, region: RegionIx) -> StreamIx {
        match self.mapped_part(region) {
            Some(block) => self.shelves[self.blocks[block].shelf].owner,
            None => {
                self.stream(StreamId::from_bits(self.regions[region].stream)).unwrap_or_default()
            }
        }
    }

    fn push_user(&mut self, region: RegionIx, stream: StreamIx) {
        let hold = self.holds.take();
        self.holds[hold] = HoldSlot::zeroed();
        self.holds[hold].stream = stream;
        self.holds[hold].sibling = core::mem::replace(&mut self.regions[region].users, hold);
    }

    /// Frees the mapped pages past `bytes`, as a block that the buffer's streams have used.
    pub(crate) fn cut_back(&mut self, region: RegionIx, bytes: u64) -> Result<()> {
        let keep = bytes.next_multiple_of(self.regions[region].page_size);
        let Some(block) = self.mapped_part(region).filter(|_| keep < self.mapped_bytes(region))
        else {
            return Ok(());
        };
        // No work uses what a failed growth mapped, since no length ever covered it.
        let used = keep < self.regions[region].extent;
        let mut users = if used { self.regions[region].users } else { HoldIx::NIL };
        self.holds.need(self.siblings(users).count() as u32)?;
        let mut tail = block;
        if keep > 0 {
            self.need_blocks(1)?;
            tail = self.resize(block, |heap| heap.split(block, keep));
            let slot = self.blocks[tail];
            self.hand_out(tail, slot.shelf, slot.size, Tag::NONE);
        }
        while let Some(user) = users.some() {
            users = self.holds[user].sibling;
            self.link_hold(tail, self.holds[user].stream);
        }
        let _ = self.free(tail);
        Ok(())
    }

    /// Frees all of a buffer, and ends its id. Its users' slots become the holds.
    pub(crate) fn end_growable(&mut self, region: RegionIx) {
        let block = self.mapped_part(region);
        let mut users = core::mem::take(&mut self.regions[region].users);
        while let Some(user) = users.some() {
            let slot = self.holds[user];
            users = slot.sibling;
            self.holds.remove(user);
            if let Some(block) = block {
                self.link_hold(block, slot.stream);
            }
        }
        let _ = block.map(|block| self.free(block));
        self.regions[region].stamp = 0;
    }
}
