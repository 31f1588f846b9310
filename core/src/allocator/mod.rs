//! The front: one allocator for one device, behind two locks.

mod blocks;
mod graphs;
mod growable;
mod inspect;
mod ladder;
mod pause;
mod pools;
mod reclaim;
mod share;
mod streams;

pub use pause::Contents;

use crate::books::{DeviceFacts, Heap, Kind, PoolIx, StreamIx, ZoneIx};
use crate::config::Backing;
use crate::hal::{self, Device, ErrorKind};
use crate::platform::{Lock, Platform};
use crate::work::{self, Books, Mappings, Work, Workshop, twice};
use crate::{Address, Capacity, Config, Error, Feature, PoolOptions, Result, TableName};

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
/// its memory, live blocks included.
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
            quirks: device.quirks(),
            granularity: device.virtual_memory().map(|vm| vm.granularity()),
        };
        if let Some(odd) = facts.granularity.filter(|bytes| !bytes.is_power_of_two()) {
            return Err(Error::BadAlignment(odd));
        }
        let mut heap = Heap::new(config, facts, capacity, &mut storage)?;
        let options = PoolOptions::default().backing(config.backing);
        let options = if config.shareable { options.shareable() } else { options };
        add_pool(&mut heap, device, &options, config.guard)?;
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

    fn heed<T>(&self, answer: hal::Result<T>) -> Result<T> {
        work::heed::<P, T>(&self.books, answer)
    }
}

/// Resolves a backing against what the device can do, and adds a pool that uses it.
fn add_pool<S: crate::platform::Storage>(
    heap: &mut Heap<S>,
    device: &impl Device,
    options: &PoolOptions,
    guard: bool,
) -> Result<PoolIx> {
    let paged = device.virtual_memory().is_some();
    let prefers_plain = heap.policy.config.backing == Backing::Plain && !options.shareable;
    let (kind, key) = match options.backing {
        _ if guard => (Kind::Guarded, 0),
        Backing::Auto if !paged || prefers_plain => (Kind::Plain, 0),
        Backing::Auto | Backing::Paged => (Kind::Paged, 0),
        Backing::Plain => (Kind::Plain, 0),
        Backing::Ordered => (Kind::Ordered, 0),
        Backing::Dedicated => (Kind::Dedicated, 0),
        Backing::Custom(key) => (Kind::Custom, key),
        Backing::Arena { .. } => (Kind::Arena, 0),
    };
    let lacking = [
        (kind.maps() && !paged, Feature::VirtualMemory),
        (options.shareable && !(kind.maps() && device.sharing().is_some()), Feature::Sharing),
        (kind == Kind::Plain && device.plain_memory().is_none(), Feature::PlainMemory),
        (kind == Kind::Ordered && device.ordered_memory().is_none(), Feature::OrderedMemory),
        (kind == Kind::Guarded && device.transfer().is_none(), Feature::Transfer),
    ];
    if let Some((_, feature)) = lacking.into_iter().find(|&(lacks, _)| lacks) {
        return Err(Error::Unsupported(feature));
    }
    let pool = heap.add_pool(kind, key, options)?;
    if let (Backing::Arena { base, bytes }, Kind::Arena) = (options.backing, kind) {
        add_arena(heap, pool, base, bytes).inspect_err(|_| {
            heap.close_zones(pool);
            heap.pools.remove(pool);
        })?;
    }
    Ok(pool)
}

fn add_arena<S: crate::platform::Storage>(
    heap: &mut Heap<S>,
    pool: PoolIx,
    base: Address,
    bytes: u64,
) -> Result<()> {
    if bytes > heap.policy.largest {
        return Err(Error::TableFull(TableName::SizeClasses));
    }
    let end = base.checked_add(bytes + heap.policy.quantum).map(|_| base.0 + bytes);
    let end = end.ok_or(Error::OutOfBounds { offset: base.0, size: bytes, available: u64::MAX })?;
    let zone = heap.zone_for(pool, bytes);
    let common = heap.open_shelf(pool, zone, StreamIx::NIL)?;
    heap.add_segment(common, base.0..end).map(drop)
}

impl<P: Platform> Drop for Allocator<P> {
    fn drop(&mut self) {
        let holds_memory = self.heap(|heap| heap.blocks.in_use() > 0 || heap.tally.reserved() > 0);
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
