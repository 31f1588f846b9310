//! How the front serves a call. It is generic over the locks and the devices, for loom.
//!
//! A native stream may be gone, capturing or another thread's own by the time that its memory is
//! wanted elsewhere. So the allocator gets a handle that only [follows](hal::Streams::mark_stream) it,
//! and each free first moves that handle's mark. In the other order, another thread could close the
//! free's epoch with a mark that precedes the block's work.
//!
//! Any thread may retire a lane at any time. A call that was using it then starts again.

mod lanes;
mod streams;

use super::FrontError;
use crate::hal::{self, Device, DriverError, ErrorKind, StreamHandle};
use crate::{Address, Block, Error, Request, StreamId};
use lanes::{Lane, Lanes};
use pagequilt::platform::Lock;
use pagequilt::{Allocator, Platform};
use pagequilt_hal_support::{NativeDriver, Raw, StreamIdentity};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use streams::{Server, wait_for_mark};

/// What `cudaMallocAsync` aligns to.
pub(super) const DRIVER_ALIGNMENT: u64 = 256;

type Result<T> = std::result::Result<T, FrontError>;

type AllocatorOf<D> = Allocator<<D as Devices>::Platform>;

/// The allocators behind a front.
pub trait Devices {
    /// Their platform.
    type Platform: Platform;

    /// A device's allocator, which is opened if need be.
    fn allocator(&self, ordinal: u8) -> Result<&Allocator<Self::Platform>>;

    /// A device's allocator, if it is open.
    fn if_open(&self, ordinal: u8) -> Option<&Allocator<Self::Platform>>;

    /// Those that are open.
    fn opened(&self) -> impl Iterator<Item = &Allocator<Self::Platform>>;

    /// A handle that follows a native stream.
    ///
    /// # Safety
    ///
    /// The stream is the device's, and lives whenever the handle is marked, given work or made to wait.
    unsafe fn follow(
        device: &<Self::Platform as Platform>::Device,
        stream: Raw,
    ) -> hal::Result<StreamHandle>;
}

/// The caller of each `unsafe fn` here passes a stream of the driver's that lives during the call.
pub struct Protocol<D: Devices> {
    driver: Box<dyn NativeDriver>,
    lanes: Lanes<D::Platform>,
    rare: <D::Platform as Platform>::SlowLock<Rare>,
    /// Written under that lock, so that other frees need not take it.
    has_kept_blocks: AtomicBool,
    /// The allocators.
    pub devices: D,
}

#[derive(Default)]
struct Rare {
    /// Blocks that were freed in a capture, whose graph may use them at every replay.
    kept_for_graphs: BTreeMap<Address, (u8, Block)>,
    /// For each device, the stream that waits for other devices' streams on its blocks' behalf.
    relays: BTreeMap<u8, StreamId>,
}

#[allow(clippy::missing_safety_doc, reason = "the type states one contract")]
impl<D: Devices> Protocol<D> {
    /// A front that has met no stream.
    pub fn new(driver: Box<dyn NativeDriver>, devices: D) -> Self {
        Self {
            driver,
            lanes: Lanes::new(),
            rare: Lock::new(Rare::default()),
            has_kept_blocks: AtomicBool::new(false),
            devices,
        }
    }

    /// [`Front::allocate_aligned`](super::Front::allocate_aligned).
    #[inline(always)]
    pub unsafe fn allocate(&self, bytes: u64, alignment: u64, native: Raw) -> Result<Address> {
        if bytes > 0
            && alignment.is_power_of_two()
            && alignment <= DRIVER_ALIGNMENT
            // SAFETY: the caller vouches for the stream.
            && let Ok(StreamIdentity::Unique(key)) = unsafe { self.driver.identify(native) }
            && let Some(lane) = self.lanes.find(key)
            && let Some(allocator) = self.devices.if_open(lane.device)
        {
            match allocator.allocate(bytes, lane.stream) {
                Ok(block) => return Ok(block.address()),
                Err(error) => self.forgive_if_retired(lane, error)?,
            }
        }
        // SAFETY: as above.
        unsafe { self.allocate_in_general(bytes, alignment, native) }
    }

    #[cold]
    unsafe fn allocate_in_general(
        &self,
        bytes: u64,
        alignment: u64,
        native: Raw,
    ) -> Result<Address> {
        if !alignment.is_power_of_two() {
            return Err(Error::BadAlignment(alignment).into());
        }
        if bytes == 0 {
            return Ok(Address(0));
        }
        // Every block has the driver's alignment.
        let alignment = if alignment > DRIVER_ALIGNMENT { alignment } else { 1 };
        loop {
            // SAFETY: the caller vouches for the stream.
            let lane = match unsafe { self.server(native) }? {
                Server::Lane(lane) => lane,
                Server::Graph if alignment > 1 => return Err(Error::Capturing.into()),
                _ if alignment > 1 => return Err(Error::BadAlignment(alignment).into()),
                // SAFETY: as above.
                _ => return Ok(unsafe { self.driver.allocate(native, bytes) }?),
            };
            let request = Request::new(bytes, lane.stream).aligned(alignment);
            match self.devices.allocator(lane.device)?.allocate_with(request) {
                Ok(block) => return Ok(block.address()),
                Err(error) => self.forgive_if_retired(lane, error)?,
            }
        }
    }

    /// [`Front::free_all`](super::Front::free_all).
    pub unsafe fn free_all(&self, addresses: &[Address], native: Raw) -> Result<()> {
        let (mut marked, mut first_failure) = (None, None);
        for &address in addresses {
            // SAFETY: the caller vouches for the stream.
            if let Err(error) = unsafe { self.free(address, native, &mut marked) } {
                first_failure.get_or_insert(error);
            }
        }
        first_failure.map_or(Ok(()), Err)
    }

    /// `marked` is the lane whose mark has been moved since the block's last work was queued.
    unsafe fn free(&self, address: Address, native: Raw, marked: &mut Option<Lane>) -> Result<()> {
        if address == Address(0) {
            return Ok(());
        }
        // SAFETY: the caller vouches for the stream.
        match unsafe { self.free_in_order(address, native, marked) } {
            // No work is left on a lost device.
            Err(lost @ FrontError::Allocator(Error::DeviceLost)) => {
                match self.owner_of(address, None)? {
                    Some((owner, block)) if is_lost(owner) => Ok(owner.free(block)?),
                    _ => Err(lost),
                }
            }
            outcome => outcome,
        }
    }

    unsafe fn free_in_order(
        &self,
        address: Address,
        native: Raw,
        marked: &mut Option<Lane>,
    ) -> Result<()> {
        loop {
            // SAFETY: the caller vouches for the stream.
            let server = unsafe { self.server(native) }?;
            let likeliest = if let Server::Lane(lane) = server { Some(lane.device) } else { None };
            let Some((owner, block)) = self.owner_of(address, likeliest)? else {
                // SAFETY: as above.
                return Ok(unsafe { self.driver.free(native, address) }?);
            };
            self.refuse_if_kept(&block)?;
            match server {
                Server::Lane(lane) => match self.free_behind(lane, marked, owner, block) {
                    Err(FrontError::Allocator(error)) => self.forgive_if_retired(lane, error)?,
                    outcome => return outcome,
                },
                Server::Graph => return self.keep_for_graphs(owner.device().ordinal(), block),
                Server::OtherContext => return Err(outside_the_primary_context()),
            }
        }
    }

    /// [`Front::synchronize`](super::Front::synchronize).
    pub unsafe fn synchronize(&self, native: Raw) -> Result<()> {
        loop {
            // SAFETY: the caller vouches for the stream.
            let lane = match unsafe { self.server(native) }? {
                Server::Lane(lane) => lane,
                Server::Graph => return Err(Error::Capturing.into()),
                Server::OtherContext => return Err(outside_the_primary_context()),
            };
            let streams = self.devices.allocator(lane.device)?.device().streams();
            let marked = streams.mark_stream(lane.handle);
            match marked.and_then(|()| streams.synchronize_stream(lane.handle)) {
                Ok(()) => return Ok(()),
                Err(error) => self.forgive_if_retired(lane, error.into())?,
            }
        }
    }

    fn free_behind(
        &self,
        lane: Lane,
        marked: &mut Option<Lane>,
        owner: &AllocatorOf<D>,
        block: Block,
    ) -> Result<()> {
        let device = self.devices.allocator(lane.device)?.device();
        if *marked != Some(lane) {
            device.streams().mark_stream(lane.handle)?;
            *marked = Some(lane);
        }
        if owner.device().ordinal() == lane.device {
            return Ok(owner.free_on(block, lane.stream)?);
        }
        let relay = self.relay_of(owner)?;
        wait_for_mark(
            device.streams(),
            lane,
            owner.device().streams(),
            owner.stream_handle(relay)?,
        )?;
        Ok(owner.free_on(block, relay)?)
    }

    fn relay_of(&self, allocator: &AllocatorOf<D>) -> Result<StreamId> {
        let ordinal = allocator.device().ordinal();
        if let Some(known) = self.rare.with(|rare| rare.relays.get(&ordinal).copied()) {
            return Ok(known);
        }
        let created = self.with_slot(allocator, || allocator.create_stream())?;
        let first = self.rare.with(|rare| *rare.relays.entry(ordinal).or_insert(created));
        if first != created {
            allocator.retire_stream(created)?;
        }
        Ok(first)
    }

    /// The live block at an address and its allocator, or `None` if the address is no allocator's.
    #[inline]
    fn owner_of(
        &self,
        address: Address,
        likeliest: Option<u8>,
    ) -> Result<Option<(&AllocatorOf<D>, Block)>> {
        let first = likeliest.and_then(|ordinal| self.devices.if_open(ordinal));
        let is_other = |other: &&AllocatorOf<D>| first.is_none_or(|it| !std::ptr::eq(it, *other));
        for allocator in first.into_iter().chain(self.devices.opened().filter(is_other)) {
            match allocator.block_at(address) {
                Err(Error::UnknownAddress(_)) => {}
                found => return Ok(Some((allocator, found?))),
            }
        }
        Ok(None)
    }

    /// A block that is kept for a graph is still live to its allocator, but has been freed.
    #[inline]
    fn refuse_if_kept(&self, block: &Block) -> Result<()> {
        let is_kept = |rare: &mut Rare| {
            rare.kept_for_graphs.get(&block.address()).is_some_and(|(_, kept)| kept == block)
        };
        if self.has_kept_blocks.load(Relaxed) && self.rare.with(is_kept) {
            return Err(Error::AlreadyFree(block.address()).into());
        }
        Ok(())
    }

    fn keep_for_graphs(&self, device: u8, block: Block) -> Result<()> {
        self.rare.with(|rare| match rare.kept_for_graphs.get(&block.address()) {
            Some((_, kept)) if *kept == block => Err(Error::AlreadyFree(block.address()).into()),
            _ => {
                rare.kept_for_graphs.insert(block.address(), (device, block));
                self.has_kept_blocks.store(true, Relaxed);
                Ok(())
            }
        })
    }

    /// [`Front::kept_for_graphs`](super::Front::kept_for_graphs).
    pub fn kept_for_graphs(&self) -> u64 {
        self.rare.with(|rare| rare.kept_for_graphs.values().map(|(_, block)| block.size()).sum())
    }

    /// [`Front::release_graph_blocks`](super::Front::release_graph_blocks).
    pub fn release_graph_blocks(&self) -> Result<()> {
        let kept = self.rare.with(|rare| {
            self.has_kept_blocks.store(false, Relaxed);
            std::mem::take(&mut rare.kept_for_graphs)
        });
        let free = |(device, block)| Ok(self.devices.allocator(device)?.free(block)?);
        kept.into_values().map(free).fold(Ok(()), Result::and)
    }
}

fn is_lost<P: Platform>(allocator: &Allocator<P>) -> bool {
    allocator.device().free_bytes().is_err_and(|error| error.kind() == ErrorKind::DeviceLost)
}

fn outside_the_primary_context() -> FrontError {
    DriverError::new(ErrorKind::Unsupported, "using a stream outside the primary context", 0).into()
}
