//! What an allocator can say about itself.

mod pytorch;
mod stats;

pub use stats::{Available, BySize, Gauge, PoolStats, Stats};

use crate::{Address, PoolId, StreamId, Tag};

/// What a range of addresses is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlockState {
    /// Allocated.
    Live,
    /// Freed, but a hold keeps it from being reused.
    Pending,
    /// Cached for reuse.
    Free,
    /// Reserved addresses with no memory behind them.
    Unmapped,
}

/// One range of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockInfo {
    /// The first byte.
    pub address: Address,
    /// The bytes that it takes up.
    pub size: u64,
    /// The size that was asked for, if it is live.
    pub requested: u64,
    /// What it is used for.
    pub state: BlockState,
    /// The stream that allocated or owns it, unless there is none or it was retired.
    pub stream: Option<StreamId>,
    /// Its pool.
    pub pool: PoolId,
    /// Its label, if it is live.
    pub tag: Tag,
    /// The start of its region.
    pub region: Address,
    /// The region's page size, or 0 for a plain segment.
    pub page_size: u64,
    /// Whether the region serves small requests.
    pub small: bool,
}

/// What an [`Event`] records.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    bytemuck::Zeroable,
    bytemuck::NoUninit,
    bytemuck::CheckedBitPattern,
)]
#[repr(u8)]
#[non_exhaustive]
pub enum EventKind {
    /// A block was allocated. The size is as requested.
    Allocate = 0,
    /// A block was freed. The size is as requested.
    Free = 1,
    /// A block was used on another stream.
    Use = 2,
    /// Pages came to back a range of addresses.
    Map = 3,
    /// Pages left a range of addresses.
    Unmap = 4,
    /// A plain segment was taken.
    SegmentAllocate = 5,
    /// A plain segment was given back.
    SegmentFree = 6,
    /// The whole device was synchronised.
    Synchronize = 7,
    /// A request did not fit.
    OutOfMemory = 8,
}

/// One entry of the history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What happened.
    pub kind: EventKind,
    /// Where, or 0.
    pub address: Address,
    /// To how many bytes.
    pub size: u64,
    /// On which stream, if any.
    pub stream: Option<StreamId>,
    /// The block's label.
    pub tag: Tag,
}

/// A broken invariant: a fault in the allocator itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corruption(pub(crate) &'static str);

impl core::fmt::Display for Corruption {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "broken invariant: {}", self.0)
    }
}

impl core::error::Error for Corruption {}
