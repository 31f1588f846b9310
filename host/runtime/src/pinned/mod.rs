//! A caching allocator of pinned host memory, with its own limit and statistics.
//!
//! ```
//! use pagequilt_runtime::{Allocator, DeviceChoice, pinned::PinnedAllocator, typed::Stream};
//! use std::sync::Arc;
//!
//! let allocator = Arc::new(Allocator::open(DeviceChoice::Auto)?);
//! let pinned = PinnedAllocator::new(allocator.device(), "limit:1GiB".parse()?)?;
//! let mut weights = Stream::new(&allocator)?.alloc::<f32>(3)?;
//!
//! let mut staging = pinned.alloc::<f32>(3)?;
//! staging.as_mut_slice()?.copy_from_slice(&[1.0, 2.0, 3.0]);
//! staging.copy_to(0, &mut weights.slice_mut(..)?)?;
//! drop(staging); // Not reused until the copy has ended.
//! assert_eq!(weights.to_vec()?, [1.0, 2.0, 3.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! It is an ordinary [`Allocator`](crate::Allocator) over a device whose memory is the host's and
//! whose only stream is the CPU. Work on a real stream leases the block until a fence has passed.

mod buffer;
mod host;
mod raw;
mod shelf;
mod uses;

pub use buffer::PinnedBuffer;
pub use raw::RawPinnedAllocator;
// For the loom models. This is not a stable interface.
#[doc(hidden)]
pub use {shelf::Shelf, uses::Uses};

use crate::config::Limit;
use crate::inspect::Stats;
use crate::typed::Pod;
use crate::{Config, Device, Error, Feature, OpenError, Result};
use std::sync::Arc;

/// Allocates [`PinnedBuffer`]s. A clone is the same allocator, and its memory goes back when its
/// last clone and buffer are dropped.
#[derive(Clone, Debug)]
pub struct PinnedAllocator(Arc<RawPinnedAllocator>);

impl PinnedAllocator {
    /// See [`RawPinnedAllocator::new`].
    ///
    /// # Errors
    ///
    /// Also for [`Device::Other`], since a slice cannot rest on what a safe trait returns.
    pub fn new(device: &Device, config: Config) -> Result<Self, OpenError> {
        if matches!(device, Device::Other(_)) {
            return Err(Error::Unsupported(Feature::HostMemory).into());
        }
        Ok(Self(Arc::new(RawPinnedAllocator::new(device, config)?)))
    }

    /// Allocates `len` values, which hold whatever the memory last held. When a cached block fits,
    /// this makes no driver call. At the limit it waits for the work on dropped buffers.
    #[inline]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        PinnedBuffer::new(&self.0, len)
    }

    /// The statistics. A dropped buffer is pending until a miss or a poll sees its work end.
    pub fn stats(&self) -> Stats {
        self.0.allocator().stats()
    }

    /// Makes each peak the current value.
    pub fn reset_peak_stats(&self) {
        self.0.allocator().reset_peak_stats();
    }

    /// Changes the limit, and releases idle memory above it. Live buffers stay.
    pub fn set_limit(&self, limit: Limit) -> Result<()> {
        self.0.set_limit(limit)
    }

    /// See [`RawPinnedAllocator::share_with`].
    pub fn share_with(&self, peer: &Device) -> Result<()> {
        self.0.share_with(peer)
    }

    /// See [`RawPinnedAllocator::poll`].
    pub fn poll(&self) -> Result<()> {
        self.0.poll()
    }

    /// See [`RawPinnedAllocator::trim`].
    pub fn trim(&self) -> Result<u64> {
        self.0.trim()
    }
}
