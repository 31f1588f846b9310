//! Pools: regions with one lifetime and one backing.

use super::table::{entry, index};
use super::{Heap, StreamIx, ZoneIx};
use crate::ids::fresh_stamp;
use crate::platform::Storage;
use crate::{Error, PoolId, PoolOptions, Result};
use bytemuck::{CheckedBitPattern, NoUninit, Zeroable};

index!(PoolIx);

impl PoolIx {
    pub(crate) const DEFAULT: Self = Self(1);
}

/// A backing, resolved against the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Zeroable, NoUninit, CheckedBitPattern)]
#[repr(u8)]
pub(crate) enum Kind {
    Paged = 0,
    Plain = 1,
    Ordered = 2,
    Dedicated = 3,
    Custom = 4,
    Arena = 5,
    Guarded = 6,
}

impl Kind {
    pub(crate) fn maps(self) -> bool {
        matches!(self, Self::Paged | Self::Dedicated | Self::Guarded)
    }

    /// Whether freed blocks go back to the driver, rather than to a shelf.
    pub(crate) fn returns_each_block(self) -> bool {
        matches!(self, Self::Ordered | Self::Guarded)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Zeroable, NoUninit, CheckedBitPattern)]
#[repr(u8)]
pub(crate) enum Phase {
    Vacant = 0,
    Active = 1,
    /// One thread is pausing or resuming it, and may be holding no lock.
    Changing = 2,
    Paused = 3,
    /// No reference is left. It gives back its memory as its blocks are freed.
    Released = 4,
}

#[derive(Clone, Copy, Debug, Zeroable, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub(crate) struct PoolSlot {
    pub(crate) limit: u64,
    /// Bytes in its blocks that have memory behind them, or will when it is resumed.
    pub(crate) backed: u64,
    pub(crate) peak_backed: u64,
    /// Names a custom backing to the platform.
    pub(crate) key: u64,
    /// The other devices that may access its pages.
    pub(crate) peers: u64,
    /// The epoch in which it was released.
    pub(crate) released_at: u64,
    /// Pinned host memory for its contents, kept between pauses since pinning is slow.
    pub(crate) host_buffer: u64,
    pub(crate) host_bytes: u64,
    pub(crate) stamp: u32,
    pub(crate) references: u32,
    pub(crate) first_zone: ZoneIx,
    next_vacant: PoolIx,
    /// Captures into it that are under way.
    pub(crate) captures: u8,
    pub(crate) kind: Kind,
    pub(crate) phase: Phase,
    pub(crate) pinned: bool,
    pub(crate) shareable: bool,
    /// A graph may use any of its addresses, on streams that the allocator never sees.
    pub(crate) graph: bool,
    /// A pause has taken its pages, and no resume has brought them back.
    pub(crate) emptied: bool,
    /// The host buffer holds its contents.
    pub(crate) saved: bool,
    /// It has outgrown the size up to which all its requests go on small pages.
    pub(crate) grown: bool,
    /// Each of its segments holds one block.
    pub(crate) unsplit: bool,
    padding: [u8; 6],
}

entry!(PoolSlot, PoolIx, Pools, next_vacant);

impl PoolSlot {
    /// Whether its idle pages may move, within it or to other pools.
    pub(crate) fn lends_pages(&self) -> bool {
        let open = matches!(self.phase, Phase::Active | Phase::Released);
        self.kind == Kind::Paged && open && !self.pinned && !self.emptied
    }
}

impl<S: Storage> Heap<S> {
    pub(crate) fn add_pool(
        &mut self,
        kind: Kind,
        key: u64,
        options: &PoolOptions,
    ) -> Result<PoolIx> {
        self.usable()?;
        self.pools.insert(PoolSlot {
            kind,
            key,
            limit: options.limit.unwrap_or(u64::MAX),
            stamp: fresh_stamp(),
            references: 1,
            phase: Phase::Active,
            pinned: options.pinned,
            shareable: options.shareable,
            unsplit: options.unsplit && matches!(kind, Kind::Plain | Kind::Custom),
            ..Zeroable::zeroed()
        })
    }

    pub(crate) fn pool_id(&self, pool: PoolIx) -> PoolId {
        PoolId { slot: pool.0, stamp: self.pools[pool].stamp }
    }

    /// A pool that is not released.
    pub(crate) fn pool(&self, id: PoolId) -> Result<PoolIx> {
        match self.pools.get(id.slot) {
            Some(slot) if slot.stamp == id.stamp && slot.references > 0 => Ok(PoolIx(id.slot)),
            _ => Err(Error::UnknownPool),
        }
    }

    pub(crate) fn private_pool(&self, id: PoolId) -> Result<PoolIx> {
        let pool = self.pool(id)?;
        if pool == PoolIx::DEFAULT { Err(Error::DefaultPool) } else { Ok(pool) }
    }

    pub(crate) fn need_active(&self, pool: PoolIx) -> Result<()> {
        match self.pools[pool].phase {
            Phase::Active => Ok(()),
            Phase::Changing | Phase::Paused => Err(Error::PoolPaused),
            Phase::Vacant | Phase::Released => Err(Error::UnknownPool),
        }
    }

    pub(crate) fn add_reference(&mut self, pool: PoolIx) {
        self.pools[pool].references = self.pools[pool].references.saturating_add(1);
    }

    pub(crate) fn drop_reference(&mut self, pool: PoolIx) {
        let slot = &mut self.pools[pool];
        slot.references -= 1;
        if slot.references == 0 {
            slot.phase = Phase::Released;
            slot.released_at = self.streams[StreamIx::NIL].note_free();
            self.draining = true;
            self.forget_routes();
            self.settle_deferred();
        }
    }

    /// The device has finished `epoch`, and with it every replay queued before it.
    pub(crate) fn end_replays(&mut self, epoch: u64) {
        for pool in self.pools.indices().filter(|_| self.draining) {
            let slot = &mut self.pools[pool];
            slot.graph &= slot.phase != Phase::Released || slot.released_at > epoch;
        }
    }

    pub(crate) fn awaits_replays(&self) -> bool {
        self.draining
            && self.pools.iter().any(|(_, pool)| pool.graph && pool.phase == Phase::Released)
    }

    /// Whether a released pool has idle memory that only a synchronisation gives back.
    pub(crate) fn has_memory_in_released_pools(&self) -> bool {
        let mut regions = self.regions.iter();
        regions.any(|(region, slot)| {
            let pool = &self.pools[self.zones[slot.zone].pool];
            pool.phase == Phase::Released && self.has_unit_with_no_live_block(region)
        })
    }

    /// Frees the slots of released pools that have nothing left.
    pub(crate) fn close_drained_pools(&mut self) {
        self.draining = false;
        for pool in self.pools.indices() {
            if self.pools[pool].phase != Phase::Released {
                continue;
            }
            let in_use = self.pools[pool].backed + self.pools[pool].host_bytes > 0
                || self.zones_of(pool).any(|zone| self.zones[zone].regions > 0);
            if in_use {
                self.draining = true;
            } else {
                self.close_zones(pool);
                self.pools.remove(pool);
            }
        }
    }

    pub(crate) fn add_backed(&mut self, pool: PoolIx, bytes: u64) {
        let slot = &mut self.pools[pool];
        slot.backed += bytes;
        slot.peak_backed = slot.peak_backed.max(slot.backed);
    }

    /// Bytes of the driver's stream-ordered pool that are not yet given back to it.
    pub(crate) fn in_ordered_blocks(&self) -> u64 {
        let ordered = self.pools.iter().filter(|(_, pool)| pool.kind == Kind::Ordered);
        ordered.map(|(_, pool)| pool.backed).sum()
    }

    /// How much more the pool's own limit lets it hold.
    pub(crate) fn pool_room(&self, pool: PoolIx) -> u64 {
        self.pools[pool].limit.saturating_sub(self.pools[pool].backed)
    }
}
