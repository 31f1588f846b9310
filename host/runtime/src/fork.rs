//! What an allocator becomes in a forked child.
//!
//! The child has only the thread that forked, so a lock that another held stays held, over state
//! that is half changed. Nor may the child use the driver. The core sees to requests and frees.
//! Every other call goes to an inert allocator instead, which has no memory, streams or device.

use crate::config::Backing;
use crate::hal::{self, DriverError, ErrorKind, FenceHandle, StreamHandle};
use crate::tables::Anonymous;
use crate::{Capacity, Config, Device, Os, Result};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

/// How many forks lie between this process and the first that opened an allocator.
static FORKS: AtomicU32 = AtomicU32::new(0);

static INERT: OnceLock<pagequilt::Allocator<Os>> = OnceLock::new();

/// The process in which something was created.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Birthplace(u32);

impl Birthplace {
    pub(crate) fn here() -> Self {
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline(always)]
    pub(crate) fn is_an_ancestor(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }

    pub(crate) fn require_here(self) -> hal::Result<()> {
        if self.is_an_ancestor() { refused() } else { Ok(()) }
    }
}

/// Comes before any allocator is opened. All that can fail is done here, and not in the child.
pub(crate) fn prepare() -> Result<()> {
    if INERT.get().is_none() {
        watch_forks();
        let _ = INERT.set(new_inert()?);
    }
    Ok(())
}

#[cfg(unix)]
fn watch_forks() {
    extern "C" fn count_fork() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler touches only an atomic, and does no harm if two threads register it.
    unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
}

#[cfg(not(unix))]
fn watch_forks() {}

#[cold]
pub(crate) fn inert() -> Option<&'static pagequilt::Allocator<Os>> {
    INERT.get()
}

fn new_inert() -> Result<pagequilt::Allocator<Os>> {
    let mut config = Config::default();
    // No backing has this key, so it needs nothing of the device, and gives no memory.
    config.backing = Backing::Custom(0);
    let platform = Os::new(Device::Other(Arc::new(NoDevice)));
    pagequilt::Allocator::new(platform, &config, &Capacity::for_arena(0, 0, 0), Anonymous)
}

struct NoDevice;

fn refused<T>() -> hal::Result<T> {
    Err(DriverError::new(ErrorKind::Unsupported, "using the parent's device after a fork", 0))
}

impl hal::Device for NoDevice {
    fn ordinal(&self) -> u8 {
        0
    }

    fn total_bytes(&self) -> u64 {
        0
    }

    fn free_bytes(&self) -> hal::Result<u64> {
        refused()
    }

    fn streams(&self) -> &dyn hal::Streams {
        self
    }
}

impl hal::Streams for NoDevice {
    fn create_stream(&self) -> hal::Result<StreamHandle> {
        refused()
    }

    fn release_stream(&self, _: StreamHandle) -> hal::Result<()> {
        refused()
    }

    fn is_capturing(&self, _: StreamHandle) -> hal::Result<bool> {
        refused()
    }

    fn record_fence(&self, _: StreamHandle) -> hal::Result<FenceHandle> {
        refused()
    }

    fn fence_passed(&self, _: FenceHandle) -> hal::Result<bool> {
        refused()
    }

    fn wait_on_device(&self, _: StreamHandle, _: FenceHandle) -> hal::Result<()> {
        refused()
    }

    fn wait_on_host(&self, _: FenceHandle) -> hal::Result<()> {
        refused()
    }

    fn release_fence(&self, _: FenceHandle) {}

    fn synchronize_stream(&self, _: StreamHandle) -> hal::Result<()> {
        refused()
    }

    fn synchronize_device(&self) -> hal::Result<()> {
        refused()
    }
}
