//! Pools whose memory comes from the program's own functions.

use crate::callbacks::{self, Callback};
use crate::config::Backing;
use crate::hal::{self, DriverError, ErrorKind, StreamHandle};
use crate::{Address, Allocator, PoolId, PoolOptions, Result};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::Arc;

/// The program's own source of segments, which a pool caches, splits and merges. Neither function
/// runs under a lock of the allocator. A request from `allocate` that needs another segment of the
/// same pool fails.
///
/// The device's HAL did not hand this memory out, so its [`Transfer`](hal::Transfer) refuses it.
pub trait CustomBacking: Send + Sync + 'static {
    /// Takes a segment, or returns `None` if there is no memory. `stream` is the requester's.
    fn allocate(&self, bytes: u64, stream: Option<StreamHandle>) -> Option<Address>;

    /// Gives back a segment that no queued work uses: exactly once, with the size it was taken with.
    fn free(&self, at: Address, bytes: u64);
}

struct Entry {
    backing: Arc<dyn CustomBacking>,
    /// `None` until the pool has been created.
    pool: Option<PoolId>,
    segments: usize,
}

#[derive(Default)]
pub(crate) struct Backings(Mutex<(u64, HashMap<u64, Entry>)>);

impl Backings {
    /// Counts a segment in or out, so that the backing is kept while it has any.
    fn count(&self, key: u64, change: isize) -> Option<Arc<dyn CustomBacking>> {
        let mut entries = self.0.lock();
        let entry = entries.1.get_mut(&key)?;
        entry.segments = entry.segments.wrapping_add_signed(change);
        Some(entry.backing.clone())
    }

    pub(crate) fn allocate(
        &self,
        key: u64,
        bytes: u64,
        stream: Option<StreamHandle>,
    ) -> hal::Result<Address> {
        let failure = |kind| DriverError::new(kind, "CustomBacking::allocate", 0);
        let backing = self.count(key, 1).ok_or(failure(ErrorKind::InvalidArgument))?;
        backing.allocate(bytes, stream).ok_or_else(|| {
            self.count(key, -1);
            failure(ErrorKind::OutOfMemory)
        })
    }

    pub(crate) fn free(&self, key: u64, at: Address, bytes: u64) {
        if let Some(backing) = self.count(key, -1) {
            backing.free(at, bytes);
        }
    }
}

impl Allocator {
    /// Creates a pool whose segments come from `backing`, whatever backing `options` names.
    ///
    /// ```
    /// use pagequilt_runtime::hal::StreamHandle;
    /// use pagequilt_runtime::{Address, Allocator, CustomBacking, Device, DeviceChoice};
    /// use pagequilt_runtime::{PoolOptions, Request};
    ///
    /// struct Plain(Device);
    ///
    /// impl CustomBacking for Plain {
    ///     fn allocate(&self, bytes: u64, _: Option<StreamHandle>) -> Option<Address> {
    ///         self.0.plain_memory()?.allocate(bytes).ok()
    ///     }
    ///     fn free(&self, at: Address, bytes: u64) {
    ///         self.0.plain_memory().map(|memory| memory.free(at, bytes));
    ///     }
    /// }
    ///
    /// let allocator = Allocator::open(DeviceChoice::Mock)?;
    /// let backing = Plain(allocator.device().clone());
    /// let pool = allocator.create_custom_pool(backing, PoolOptions::default())?;
    /// let block = allocator.allocate_with(Request::new(100, allocator.create_stream()?).in_pool(pool))?;
    /// allocator.free(block)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn create_custom_pool(
        &self,
        backing: impl CustomBacking,
        options: PoolOptions,
    ) -> Result<PoolId> {
        let backings = &self.platform().backings.0;
        let (key, ended) = {
            let (last_key, entries) = &mut *backings.lock();
            let released = |pool| self.pool_stats(pool).is_err();
            let ended: Vec<_> = entries
                .extract_if(|_, entry| entry.segments == 0 && entry.pool.is_some_and(released))
                .collect();
            *last_key += 1;
            entries
                .insert(*last_key, Entry { backing: Arc::new(backing), pool: None, segments: 0 });
            (*last_key, ended)
        };
        callbacks::run(self.platform(), Callback::DropBacking, || drop(ended));
        let pool = self.create_pool(options.backing(Backing::Custom(key)));
        let entry = backings.lock().1.remove(&key);
        match (&pool, entry) {
            (Ok(pool), Some(entry)) => {
                backings.lock().1.insert(key, Entry { pool: Some(*pool), ..entry });
            }
            (_, unused) => callbacks::run(self.platform(), Callback::DropBacking, || drop(unused)),
        }
        pool
    }
}
