//! The allocator of a program that has an operating system.

use crate::{Address, Block, Builder, DeviceChoice, OpenError, Os, Request, Result, StreamId};
use crate::{callbacks, fork};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

/// An allocator for one device, which any number of threads can share.
///
/// It dereferences to [`pagequilt::Allocator`], where most operations are. Dropping it waits for
/// the device and gives back all its memory, live blocks included.
///
/// # After a fork
///
/// A forked child cannot use its parent's allocator. There, freeing and dropping succeed, a
/// request fails unless the cache serves it at once, and no call waits for a lock or reaches the
/// driver.
#[derive(Debug)]
#[repr(transparent)]
pub struct Allocator(ManuallyDrop<pagequilt::Allocator<Os>>);

static_assertions::assert_impl_all!(Allocator: Send, Sync);

impl Allocator {
    /// Opens a device, with the [settings of the environment](crate::config_from_env).
    ///
    /// ```
    /// use pagequilt_runtime::Allocator;
    ///
    /// let allocator = Allocator::open("mock".parse()?)?;
    /// assert_eq!(allocator.stats().reserved_bytes.all.current, 0);
    /// # Ok::<(), pagequilt_runtime::OpenError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the device cannot be opened, or the settings are bad or do not suit it.
    pub fn open(choice: DeviceChoice) -> std::result::Result<Self, OpenError> {
        Self::builder().open(choice)
    }

    /// For settings of the program's own, or a device that is already open.
    ///
    /// ```
    /// use pagequilt_runtime::{Allocator, DeviceChoice};
    ///
    /// let config = "limit:8GiB,cross_stream:wait".parse()?;
    /// let allocator = Allocator::builder().config(config).open(DeviceChoice::Mock)?;
    /// assert_eq!(allocator.stats().limit, 8 << 30);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Sets the last resort before a request fails for memory. The hook gets the request's size, may
    /// free blocks, and returns whether it did. It runs on the requesting thread, under no lock.
    ///
    /// It is not called again for a request that it makes itself: that one fails if it does not fit.
    pub fn set_reclaim_hook(&self, hook: impl Fn(&Self, u64) -> bool + Send + Sync + 'static) {
        // What the old hook owns may call the allocator as it is dropped, so the lock goes first.
        let old = self.platform().reclaim_hook.lock().replace(Arc::new(hook));
        drop(old);
    }

    /// Sets a hook that hears a plain or custom segment's address and size before it goes back, so
    /// that whoever registered it can let go first. It runs under no lock, on any thread, and must
    /// neither request memory nor begin a capture. It does not run when the allocator is dropped.
    pub fn set_release_hook(&self, hook: impl Fn(Address, u64) + Send + Sync + 'static) {
        let old = self.platform().release_hook.lock().replace(Arc::new(hook));
        drop(old);
    }

    /// Sends the warning about the first [spill](crate::Config::spill) to `hook`, and not to
    /// standard error. It runs under no lock, on the thread that spilled.
    pub fn set_spill_hook(&self, hook: impl FnOnce(&str) + Send + 'static) {
        let old = self.platform().spill_hook.lock().replace(Box::new(hook));
        drop(old);
    }

    /// Whether this thread is inside one of the allocator's hooks or custom backings.
    pub fn is_in_callback(&self) -> bool {
        callbacks::is_inside(self.0.platform(), |_| true)
    }

    /// Whether this process is a fork of the one that opened the allocator.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.0.platform().birthplace.is_an_ancestor()
    }

    // The core keeps these safe in a forked child at no cost to a hit, so they skip `deref`'s check.

    /// [`pagequilt::Allocator::allocate`].
    #[inline(always)]
    pub fn allocate(&self, bytes: u64, stream: StreamId) -> Result<Block> {
        self.0.allocate(bytes, stream)
    }

    /// [`pagequilt::Allocator::allocate_with`].
    #[inline(always)]
    pub fn allocate_with(&self, request: Request) -> Result<Block> {
        self.0.allocate_with(request)
    }

    /// [`pagequilt::Allocator::allocate_mut`].
    #[inline(always)]
    pub fn allocate_mut(&mut self, bytes: u64, stream: StreamId) -> Result<Block> {
        self.0.allocate_mut(bytes, stream)
    }

    /// [`pagequilt::Allocator::free`].
    #[inline]
    pub fn free(&self, block: Block) -> Result<()> {
        self.0.free(block)
    }

    /// [`pagequilt::Allocator::free_mut`].
    #[inline]
    pub fn free_mut(&mut self, block: Block) -> Result<()> {
        self.0.free_mut(block)
    }

    /// [`pagequilt::Allocator::free_address`].
    #[inline]
    pub fn free_address(&self, address: Address) -> Result<()> {
        self.0.free_address(address)
    }

    /// [`pagequilt::Allocator::free_on`].
    pub fn free_on(&self, block: Block, stream: StreamId) -> Result<()> {
        self.0.free_on(block, stream)
    }

    #[inline]
    pub(crate) fn require_own_process(&self) -> Result<()> {
        Ok(self.0.platform().birthplace.require_here()?)
    }

    pub(crate) fn new(inner: pagequilt::Allocator<Os>) -> Self {
        Self(ManuallyDrop::new(inner))
    }

    pub(crate) fn from_inner(inner: &pagequilt::Allocator<Os>) -> &Self {
        // SAFETY: `Self` is a transparent wrapper of that type, and adds no invariant.
        unsafe { &*std::ptr::from_ref(inner).cast() }
    }
}

impl Deref for Allocator {
    type Target = pagequilt::Allocator<Os>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        if self.is_inherited() { fork::inert().unwrap_or(&self.0) } else { &self.0 }
    }
}

impl DerefMut for Allocator {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}
