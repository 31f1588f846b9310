//! Settings, and the `key:value,…` text that spells them.

mod capacities;
mod error;
mod keys;
mod parse;
mod size;
#[cfg(test)]
mod tests;
mod validate;
mod write;

pub use capacities::CapacitySettings;
pub use error::{ConfigError, ConfigErrorKind};
pub use size::ParseBytesError;

use crate::{Address, MIB};

const SMALL_PAGE: u64 = 2 * MIB;
const LARGE_PAGE: u64 = 16 * MIB;

/// Where a pool's memory comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backing {
    /// [`Paged`](Self::Paged) where the device has virtual memory, else [`Plain`](Self::Plain).
    #[default]
    Auto,
    /// Pages that move between addresses: expandable segments.
    Paged,
    /// Cached segments from the driver's ordinary allocation, which split and merge. Idle ones are
    /// freed when the total would pass 1.25 times the peak in use, and the driver's free may wait
    /// for the device; unlimited [slack](Config::slack) turns that off.
    Plain,
    /// The driver's stream-ordered pool. Every request and free is a driver call. The limit bounds
    /// the blocks: the driver's pool grows in steps of its own, and is trimmed back when it can be.
    Ordered,
    /// One driver handle a block, for libraries that register buffers, such as NCCL and RDMA.
    Dedicated,
    /// Cached segments from the embedder's own functions, which this key names to the platform.
    Custom(u64),
    /// One fixed range, for a device with no allocator of its own.
    Arena {
        /// The first address.
        base: Address,
        /// The range's size.
        bytes: u64,
    },
}

/// When a stream may have memory that another stream freed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CrossStream {
    /// Once the other stream has finished with it. Short of the limit no stream waits for another,
    /// since a hidden wait serialises work and can deadlock collectives.
    #[default]
    Finished,
    /// At once: the stream waits on the device for the other, rather than the allocator growing.
    Wait,
    /// Only after a full synchronisation.
    Never,
    /// Once every stream of the device has finished what it had queued at the free. Nor is the
    /// memory unmapped, released or given to another pool before that. This is the contract of
    /// PyTorch and CuPy, whose programs use memory on other streams without saying so.
    AllFinished,
}

/// Whether pages can be passed to other processes and registered with network cards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Exportable {
    /// Only those of shareable and dedicated pools.
    #[default]
    No,
    /// All, as far as the device [offers](crate::hal::VirtualMemory::offered_page_flags) it.
    Auto,
    /// All, even where the driver charges for it.
    Yes,
}

/// The most memory that an allocator may hold.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Limit {
    /// A share of the device's total, from 0 to 1.
    Fraction(f64),
    /// A number of bytes.
    Bytes(u64),
}

/// An allocator's settings.
///
/// ```
/// use pagequilt::config::{Config, CrossStream};
///
/// let config: Config = "slack:2%, cross_stream:wait".parse()?;
/// assert_eq!((config.slack, config.cross_stream), (0.02, CrossStream::Wait));
/// # Ok::<(), pagequilt::config::ConfigError>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The default pool's backing.
    pub backing: Backing,
    /// When a stream may have memory that another stream freed.
    pub cross_stream: CrossStream,
    /// Whether [`CrossStream::AllFinished`] may use [fences behind the whole
    /// device](crate::hal::DeviceFences), which break a capture that nobody declared. Without them,
    /// memory leaves its stream only at a trim or at the limit.
    pub device_fence: bool,
    /// The most memory to hold.
    pub limit: Limit,
    /// The most host memory that requests may spill to, once all else at the limit has failed. 0
    /// turns that off. Only paged pools spill, and of those none that is pinned or shareable.
    /// The CPU cannot touch what is spilled.
    pub spill: u64,
    /// What an integrated GPU leaves for the host, whatever the limit.
    pub host_headroom: Limit,
    /// How far past the peak in use the allocator grows rather than move a page, as a share of
    /// that peak. With `f64::INFINITY`, pages move, and memory passes between streams, only
    /// near the limit.
    pub slack: f64,
    /// Whether blocks that would waste much of a large page go on small ones instead. It has no
    /// effect unless both page sizes are the default ones.
    pub adaptive_pages: bool,
    /// The page size for small requests: a power of two, raised to the device's granularity.
    pub small_page_size: u64,
    /// The page size for large requests: a power of two, and no smaller than the small page.
    pub large_page_size: u64,
    /// Until a pool has held this much, all its requests go on small pages: in a small job, the
    /// spare end of one large page would be most of the waste.
    pub small_pages_until: u64,
    /// Sizes and addresses are multiples of this: a power of two from 16 to 64 KiB.
    pub quantum: u64,
    /// Whether a page may move while queued work still uses its old address.
    pub double_map: bool,
    /// Whether each block gets its own pages and an unmapped one after them, to catch overruns.
    pub guard: bool,
    /// Whether the default pool is [shareable](crate::PoolOptions::shareable). Its pages then never
    /// move, so a job holds more memory.
    pub shareable: bool,
    /// Whether pages can be [exported](crate::Allocator::export_page_at) one by one. Unlike
    /// [`shareable`](Self::shareable), this leaves idle pages free to move.
    pub exportable: Exportable,
    /// Asks a binding that creates pools for graphs, as PyTorch's does, to give them plain segments.
    pub plain_graph_pools: bool,
    /// Table sizes that replace the program's own.
    pub capacity: CapacitySettings,
    /// The plain segment that serves requests between 1 and 10 MiB.
    pub large_segment_size: u64,
    /// Plain blocks of this size or more are not split.
    pub max_split_size: u64,
    /// The most waste when a plain block that may not be split is reused.
    pub max_non_split_rounding: u64,
    /// Rounds sizes up to this many steps an octave (a power of two; 0 and 1 turn it off). Entry
    /// `i` is for sizes from `2^i` MiB; the first also covers smaller ones, and the last larger.
    pub roundup_power2_divisions: [u16; 16],
    /// Above this share of the limit, a miss first releases idle memory, oldest first.
    pub garbage_collection_threshold: Option<f64>,
}

impl Config {
    pub(crate) fn adapts(&self) -> bool {
        self.adaptive_pages && self.has_default_pages()
    }

    fn has_default_pages(&self) -> bool {
        (self.small_page_size, self.large_page_size) == (SMALL_PAGE, LARGE_PAGE)
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            backing: Backing::Auto,
            cross_stream: CrossStream::Finished,
            device_fence: true,
            limit: Limit::Fraction(1.0),
            spill: 0,
            host_headroom: Limit::Fraction(0.1),
            slack: 0.01,
            adaptive_pages: true,
            small_page_size: SMALL_PAGE,
            large_page_size: LARGE_PAGE,
            small_pages_until: 512 * MIB,
            quantum: 512,
            double_map: true,
            guard: false,
            shareable: false,
            exportable: Exportable::No,
            plain_graph_pools: false,
            capacity: CapacitySettings::default(),
            large_segment_size: 20 * MIB,
            max_split_size: u64::MAX,
            max_non_split_rounding: 20 * MIB,
            roundup_power2_divisions: [0; 16],
            garbage_collection_threshold: None,
        }
    }
}
