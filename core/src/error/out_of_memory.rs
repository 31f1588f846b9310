use crate::{Bytes, PoolId, Tag};
use core::fmt;

/// Where the memory was when a request did not fit.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The size that was asked for.
    pub requested: u64,
    /// The limit that was in the way: the allocator's, or the pool's if that is tighter.
    pub limit: u64,
    /// All that the allocator holds of the device.
    pub reserved: u64,
    /// The [host pages](crate::Config::spill) that blocks lie on, besides.
    pub spilled: u64,
    /// Bytes in live blocks.
    pub live: u64,
    /// Bytes that were freed, but that another stream or a peer may still be using.
    pub pending: u64,
    /// Free bytes in pages or segments that a live block partly uses.
    pub stranded: u64,
    /// Whether the driver refused memory that the limit allowed.
    pub device_full: bool,
    pub(crate) pools: heapless::Vec<(PoolId, u64), 4>,
    pub(crate) tags: heapless::Vec<(Tag, u64), 3>,
    /// Whether the pool that was asked has pages, and not segments.
    pub(crate) paged: bool,
    pub(crate) in_other_pools: u64,
    pub(crate) cause: Cause,
    /// The slot of the pool that was asked, until the free blocks have been counted; then 0.
    pub(crate) unfinished_in: u32,
    pub(crate) spill: SpillNote,
}

/// Why a request did not spill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SpillNote {
    /// No setting would have made it.
    None,
    Off,
    Forbidden,
    Pool,
    TooLittle,
    HostRefused,
}

impl SpillNote {
    fn sentence(self) -> &'static str {
        match self {
            Self::None => "",
            Self::Off => ". With spill:SIZE, the shortfall would go to host memory",
            Self::Forbidden => ". The request, or a scope around it, forbids a spill",
            Self::Pool => {
                ". Only paged pools spill, and none that is a graph's, pinned or shareable"
            }
            Self::TooLittle => ". The shortfall does not fit in what is left of spill:SIZE",
            Self::HostRefused => ". The host has no memory to spill to",
        }
    }
}

/// What was in a request's way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    TooLarge,
    Live,
    PoolLimit,
    Capture,
    Pending,
    GraphPools,
    Arena,
    DeviceFull,
    Guard,
    LargePages,
    Segments,
    Stranded,
    Rounding,
    Scattered,
}

impl Cause {
    /// Names a setting only where it would have helped.
    fn advice(self) -> &'static str {
        match self {
            Self::TooLarge => "The request alone is over the limit",
            Self::Live => "Live blocks leave no room: free some",
            Self::PoolLimit => "Live blocks leave no room under the pool's own limit: free some",
            Self::Capture => {
                "Enough is idle, but a graph capture forbids waiting for it or releasing it: trim \
                 before the capture"
            }
            Self::Pending => "Enough is pending: let the streams and peers that use it finish",
            Self::GraphPools => "Enough is idle in pinned or graph pools: release or pause one",
            Self::Arena => "The arena has no free range of that size: free some blocks",
            Self::DeviceFull => "The device is full short of the limit: other users hold the rest",
            Self::Guard => "Guard mode gives each block whole pages: guard:False would not",
            Self::LargePages => "Enough is stranded: smaller pages would strand less",
            Self::Segments => {
                "Enough is stranded: pages that move (expandable_segments:True) would strand less"
            }
            Self::Stranded => "Enough is stranded between live blocks: free some of them",
            Self::Rounding => {
                "Memory is taken in whole pages or segments, and the limit has no room for them"
            }
            Self::Scattered => "The rest cannot be gathered into one block: free some blocks",
        }
    }
}

impl OutOfMemory {
    /// The pools that hold the most, and how much, largest first.
    pub fn pools(&self) -> &[(PoolId, u64)] {
        &self.pools
    }

    /// The tags with the most live bytes, largest first.
    pub fn tags(&self) -> &[(Tag, u64)] {
        &self.tags
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [requested, limit, reserved, live, pending, stranded] =
            [self.requested, self.limit, self.reserved, self.live, self.pending, self.stranded]
                .map(Bytes);
        write!(f, "out of memory: {requested} requested with a limit of {limit}. ")?;
        write!(f, "Of {reserved} reserved")?;
        if self.spilled > 0 {
            write!(f, " and {} spilled", Bytes(self.spilled))?;
        }
        write!(f, ", {live} is live, {pending} pending and ")?;
        let unit = if self.paged { "pages" } else { "segments" };
        write!(f, "{stranded} stranded in part-used {unit}")?;
        for &(pool, bytes) in &self.pools {
            write!(f, "; {pool} holds {}", Bytes(bytes))?;
        }
        if self.in_other_pools > 0 {
            write!(f, "; other pools hold {}", Bytes(self.in_other_pools))?;
        }
        for &(tag, bytes) in &self.tags {
            write!(f, "; {} is tagged {tag}", Bytes(bytes))?;
        }
        write!(f, "{}. {}", self.spill.sentence(), self.cause.advice())
    }
}
