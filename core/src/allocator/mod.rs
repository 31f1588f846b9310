//! The front: one allocator for one device, behind two locks.

/// Opens a method's example, with an `allocator` on the mock and a `stream`.
macro_rules! example {
    () => {
        "```
# use pagequilt::{platform::*, *};
# let device = pagequilt_hal_mock::MockDevice::new(pagequilt_hal_mock::Profile::Cuda);
# let mut capacity = Capacity::for_budget(GIB, 100, 2);
# (capacity.pools, capacity.free_lists, capacity.history) = (2, 32, 16);
# let mut tables = vec![0; capacity.metadata_bytes()];
# let (platform, config) = (Local::new(device), Config::default());
# let allocator = Allocator::new(platform, &config, &capacity, Borrowed(&mut tables))?;
# let stream = allocator.create_stream()?;"
    };
}

mod blocks;
mod features;
mod graphs;
mod growable;
mod inspect;
mod ladder;
mod pause;
mod pools;
mod reclaim;
mod scopes;
mod segments;
mod share;
mod streams;
mod waits;

pub use pause::Contents;
pub use scopes::{CaptureGuard, RouteGuard};

use crate::books::{DeviceFacts, Heap, Kind, ZoneIx};
use crate::hal::{self, Device, ErrorKind};
use crate::platform::{Lock, Platform};
use crate::work::{self, Books, Mappings, Work, Workshop, twice};
use crate::{Address, Capacity, Config, Error, PoolOptions, Result};

/// A caching allocator for one device.
///
/// ```text
///  allocate ── fast lock ── hit ─────────────────────────────────────────► block
///                            │ miss
///              slow lock ── take in what streams have finished with
///                           move idle pages, create the shortfall ───────► block
///                            │ at the limit
///                           wait on the device, release idle memory ─────► block
///                no lock ── wait on the host, call the hook, start again
/// ```
///
/// It is `Sync` if its platform's locks are. With `&mut`, [`allocate_mut`](Self::allocate_mut) and
/// [`free_mut`](Self::free_mut) skip the lock. Dropping it waits for the device and gives back all
/// its memory, live blocks included. [`Error`] says what a failed call leaves behind.
///
/// ```
/// use pagequilt::platform::{Borrowed, Local};
/// use pagequilt::{Allocator, Capacity, Config, GIB, MIB};
/// # let device = pagequilt_hal_mock::MockDevice::new(pagequilt_hal_mock::Profile::Cuda);
///
/// const CAPACITY: Capacity = Capacity::for_budget(GIB, 100, 1);
/// let mut tables = vec![0; CAPACITY.metadata_bytes()];
/// let platform = Local::new(device);
/// let mut allocator = Allocator::new(platform, &Config::default(), &CAPACITY, Borrowed(&mut tables))?;
/// let stream = allocator.create_stream()?;
/// let block = allocator.allocate_mut(3 * MIB, stream)?;
/// allocator.free_mut(block)?;
/// # Ok::<(), pagequilt::Error>(())
/// ```
pub struct Allocator<P: Platform> {
    books: Books<P>,
    shop: P::SlowLock<Workshop<P::Storage>>,
    platform: P,
}

impl<P: Platform> Allocator<P> {
    /// Takes tables of the given capacity from `storage`. No device memory is taken yet.
    pub fn new(
        platform: P,
        config: &Config,
        capacity: &Capacity,
        mut storage: P::Storage,
    ) -> Result<Self> {
        config.validate()?;
        let device = platform.device();
        let facts = DeviceFacts {
            total_bytes: device.total_bytes(),
            integrated: device.is_integrated(),
            reserves_at: device.virtual_memory().is_some_and(|vm| vm.can_reserve_at()),
            quirks: device.quirks(),
            granularity: device.virtual_memory().map(|vm| vm.granularity()),
        };
        if let Some(odd) = facts.granularity.filter(|bytes| !bytes.is_power_of_two()) {
            return Err(Error::BadAlignment(odd));
        }
        let mut heap = Heap::new(config, facts, capacity, &mut storage)?;
        let options = PoolOptions::default().backing(config.backing);
        let options = if config.shareable { options.shareable() } else { options };
        heap.create_pool(device, &options, config.guard)?;
        let mappings = Mappings::new(&mut storage, capacity.mappings)?;
        let imports = work::Imports::new(&mut storage, capacity.imports)?;
        let shop = Workshop { mappings, imports, service_stream: None, overrun: None };
        Ok(Self { books: Lock::new(heap), shop: Lock::new(shop), platform })
    }

    /// The platform that it was created with.
    pub fn platform(&self) -> &P {
        &self.platform
    }

    /// Its device.
    pub fn device(&self) -> &P::Device {
        self.platform.device()
    }

    fn work<R>(&self, action: impl FnOnce(&mut Work<'_, P>) -> R) -> R {
        self.shop.with(|shop| action(&mut Work { device: self.device(), books: &self.books, shop }))
    }

    /// Skips the work if a miss is under way: it is for calls that must not wait.
    fn try_work<R>(&self, action: impl FnOnce(&mut Work<'_, P>) -> R) -> Option<R> {
        let (device, books) = (self.device(), &self.books);
        self.shop.try_with(|shop| action(&mut Work { device, books, shop }))
    }

    fn heap<R>(&self, action: impl FnOnce(&mut Heap<P::Storage>) -> R) -> R {
        work::look::<P, R>(&self.books, action)
    }

    /// For calls that only read: merging recent frees would change where the next block goes.
    fn peek<R>(&self, action: impl FnOnce(&mut Heap<P::Storage>) -> R) -> R {
        self.books.with(action)
    }

    fn heed<T>(&self, answer: hal::Result<T>) -> Result<T> {
        work::heed::<P, T>(&self.books, answer)
    }
}

impl<P: Platform> Drop for Allocator<P> {
    fn drop(&mut self) {
        let holds_memory = self.heap(|heap| heap.blocks.in_use() > 0 || heap.tally.reserved() > 0)
            || !self.work(|work| work.shop.imports.is_empty());
        let quiet = twice(|| match self.device().streams().synchronize_device() {
            Err(error) if error.kind() != ErrorKind::DeviceLost => Err(error.into()),
            _ => Ok(()),
        });
        // If work may still be running, leaking is safer than unmapping under it.
        if quiet.is_ok() || !holds_memory {
            self.work(|work| work.tear_down());
            for region in self.heap(|heap| heap.regions.indices()) {
                let (slot, pool) = self.heap(|heap| {
                    let slot = heap.regions[region];
                    (slot, heap.pools[heap.zones[slot.zone].pool])
                });
                if slot.zone != ZoneIx::NIL && pool.kind == Kind::Custom {
                    self.platform.free_custom(pool.key, Address(slot.base), slot.bytes);
                }
            }
        }
        self.work(|work| work.release_streams());
    }
}

impl<P: Platform> core::fmt::Debug for Allocator<P> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Allocator")
            .field("device", &self.device().ordinal())
            .finish_non_exhaustive()
    }
}
