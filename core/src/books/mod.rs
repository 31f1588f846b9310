//! Bookkeeping, with no device call: all that the fast lock guards.
//!
//! ```text
//! pool ─┬─ zone (one page size) ─┬─ region: [live][free][hole    ][stale][live] …
//!       │                        ├─ shelf of holes
//!       └─ zone …                ├─ common shelf: free blocks that any stream may take
//!                                └─ a shelf a stream: what it freed, with the epoch
//! ```

mod blocks;
mod check;
mod checkpoint;
mod claim;
mod contention;
mod device_wide;
mod donors;
mod free;
mod growable;
mod handover;
mod history;
mod hit;
mod holds;
mod idle;
mod live;
mod lookup;
mod need;
mod page_size;
mod pause;
mod pins;
mod policy;
mod pools;
mod recent;
mod reconfigure;
mod regions;
mod report;
mod routes;
mod share;
mod shelves;
mod streams;
pub(crate) mod table;
mod tally;
mod window;
mod zones;

pub(crate) use blocks::{BlockIx, BlockSlot, State};
pub(crate) use check::{Checked, ensure};
pub(crate) use claim::{Claim, Terms};
pub(crate) use free::Aftercare;
pub(crate) use handover::Handover;
pub(crate) use history::EventSlot;
pub(crate) use holds::HoldSlot;
pub(crate) use idle::Scope;
pub(crate) use need::Need;
pub(crate) use policy::{CLASSES, DeviceFacts};
pub(crate) use pools::{Kind, Phase, PoolIx, PoolSlot};
pub(crate) use regions::{RegionIx, RegionSlot};
pub(crate) use shelves::{MAX_BYTES, ShelfSlot, bin_of};
pub(crate) use streams::{Fence, LAST_EPOCH, StreamIx, StreamSlot};
pub(crate) use window::{Goal, Window};
pub(crate) use zones::{ZoneIx, ZoneSlot};

use crate::hal::Quirks;
use crate::ids::fresh_stamp;
use crate::platform::Storage;
use crate::{Capacity, Config, Error, Result};
use core::num::NonZeroU64;
use table::{Table, take_table};

/// The allocator's books.
pub(crate) struct Heap<S: Storage> {
    pub(crate) blocks: Table<S, BlockSlot>,
    /// Block slots that only trimming, and the miss under way, may take.
    pub(crate) earmarked: u32,
    pub(crate) shelves: Table<S, ShelfSlot>,
    /// The first block of each bin of each shelf.
    heads: S::Table<BlockIx>,
    bins: u32,
    pub(crate) streams: Table<S, StreamSlot>,
    /// The latest epoch that has been opened.
    pub(crate) clock: u64,
    /// The stream whose turn it is, and for how many more turns a change is noticed.
    turn: StreamIx,
    turns_to_watch: u32,
    pub(crate) tally: tally::Tally,
    pub(crate) policy: policy::Policy,
    index: lookup::AddressIndex<S>,
    pub(crate) history: history::History<S>,
    /// The history is on, or frees are dated for collection.
    watches_frees: bool,
    stamp: NonZeroU64,
    recent: recent::Recent,
    pub(crate) holds: Table<S, HoldSlot>,
    pub(crate) pools: Table<S, PoolSlot>,
    pub(crate) zones: Table<S, ZoneSlot>,
    pub(crate) regions: Table<S, RegionSlot>,
    routes: routes::Routes,
    pins: pins::Pins,
    /// Not zero while busy streams compete for memory.
    contention: u32,
    /// Old addresses that are still to be unmapped.
    stale: BlockIx,
    stale_bytes: u64,
    /// Addresses that pools other than the default one have reserved.
    private_addresses: u64,
    unreserved_regions: u32,
    /// Freed blocks that go back to the driver one by one.
    returning: BlockIx,
    /// None of them has an earlier epoch.
    oldest_returning: u64,
    /// Whether some pool is released, and still has regions.
    pub(crate) draining: bool,
    /// Driver calls that wait for the whole device, and so would break a capture.
    pub(crate) syncs_under_way: u32,
    pub(crate) frees_under_way: u32,
    /// Plain segments that a thread has claimed to give back, and can serve nobody meanwhile.
    pub(crate) segments_leaving: u32,
    /// The limit was lowered under what is held, which has not come down to it yet.
    pub(crate) over_limit: bool,
    pub(crate) lost: bool,
}

impl<S: Storage> Heap<S> {
    pub(crate) fn new(
        config: &Config,
        device: policy::DeviceFacts,
        capacity: &Capacity,
        storage: &mut S,
    ) -> Result<Self> {
        let mut streams = Table::<S, StreamSlot>::new(storage, capacity.streams)?;
        streams[StreamIx::NIL].epoch = 1;
        Ok(Self {
            blocks: Table::new(storage, capacity.blocks)?,
            earmarked: 0,
            shelves: Table::new(storage, capacity.free_lists)?,
            heads: take_table(storage, capacity.list_heads())?,
            bins: capacity.bins() as u32,
            streams,
            clock: 1,
            turn: StreamIx::NIL,
            turns_to_watch: 0,
            tally: tally::Tally::default(),
            policy: policy::Policy::new(config, device, capacity.largest()),
            index: lookup::AddressIndex::new(storage, capacity.blocks)?,
            history: history::History::new(storage, capacity.history)?,
            watches_frees: config.garbage_collection_threshold.is_some(),
            stamp: NonZeroU64::MIN.saturating_add(fresh_stamp().into()),
            holds: Table::new(storage, capacity.holds)?,
            pools: Table::new(storage, capacity.pools)?,
            zones: Table::new(storage, capacity.zones())?,
            regions: Table::new(storage, capacity.regions)?,
            routes: routes::Routes::default(),
            pins: pins::Pins::default(),
            contention: 0,
            recent: recent::Recent::default(),
            stale: BlockIx::NIL,
            stale_bytes: 0,
            private_addresses: 0,
            unreserved_regions: 0,
            returning: BlockIx::NIL,
            oldest_returning: u64::MAX,
            draining: false,
            syncs_under_way: 0,
            frees_under_way: 0,
            segments_leaving: 0,
            over_limit: false,
            lost: false,
        })
    }

    pub(crate) fn usable(&self) -> Result<()> {
        if self.lost { Err(Error::DeviceLost) } else { Ok(()) }
    }

    pub(crate) fn lose_device(&mut self) {
        self.lost = true;
        self.forget_routes();
    }

    /// Whether releasing a page fails to give its memory back at once.
    pub(crate) fn keeps_released_pages(&self) -> bool {
        self.has_quirk(Quirks::RELEASE_LEAKS | Quirks::RELEASE_NEEDS_UNRESERVE)
    }

    /// Whether pages can go back while their addresses stay, or can be taken again at once.
    pub(crate) fn can_pause(&self) -> bool {
        let needs_unreserve = self.has_quirk(Quirks::RELEASE_NEEDS_UNRESERVE);
        !self.has_quirk(Quirks::RELEASE_LEAKS)
            && (!needs_unreserve || self.policy.device.reserves_at)
    }

    /// Whether an unmap leaves the device's streams running.
    pub(crate) fn unmaps_freely(&self) -> bool {
        !self.has_quirk(Quirks::UNMAP_SYNCHRONIZES)
    }

    /// An unmap that waits for the device would break a capture, or wait for a collective.
    pub(crate) fn may_unmap(&self) -> bool {
        self.unmaps_freely() || (!self.is_capturing() && self.may_wait_for_every_stream())
    }

    pub(crate) fn has_quirk(&self, quirk: Quirks) -> bool {
        self.policy.device.quirks.intersects(quirk)
    }
}
