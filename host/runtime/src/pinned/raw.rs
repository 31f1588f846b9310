//! Pinned buffers by address, for bindings and for a program's own HAL.

use super::host::Host;
use super::shelf::Shelf;
use super::uses::{Fence, Uses};
use crate::config::{Backing, CrossStream, Limit};
use crate::hal::StreamHandle;
use crate::owned::Access;
use crate::{
    Address, Allocator, Block, Capacity, Config, Device, Error, Feature, OpenError, Os, Request,
    Result, StreamId, Wait,
};
use std::fmt;
use std::mem::discriminant;
use std::sync::Arc;

/// Other threads may go on freeing busy buffers, and a request that cannot fit must fail in the end.
const MOST_WAITS_FOR_LATER_WORK: usize = 64;

/// A caching allocator of pinned host memory, whose buffers' addresses are pointers.
///
/// A stream is named by the [`Allocator`] that knows it. That allocator is on the device that this
/// one was opened for, or on another GPU of the same vendor.
pub struct RawPinnedAllocator {
    allocator: Arc<Allocator>,
    cpu: StreamId,
    gpu: Device,
    shelf: Shelf<Os>,
    uses: Arc<Uses<Os>>,
}

impl fmt::Debug for RawPinnedAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RawPinnedAllocator").field("gpu", &self.gpu).finish_non_exhaustive()
    }
}

impl RawPinnedAllocator {
    /// Pins memory for a device: in host pages, or else by the driver's pinned allocation, which
    /// `expandable_segments:False` asks for too. The limit is on the host's memory. The
    /// environment's settings are the device's, and are not read.
    ///
    /// # Errors
    ///
    /// If the device has neither, or the settings ask for what pinned memory does not have.
    pub fn new(device: &Device, mut config: Config) -> Result<Self, OpenError> {
        let has_pages = device.host_pages().is_some();
        match config.backing {
            Backing::Auto | Backing::Paged if has_pages => {}
            Backing::Paged => return Err(Error::Unsupported(Feature::HostPages).into()),
            Backing::Auto | Backing::Plain if device.pinned_memory().is_some() => {}
            _ => return Err(Error::Unsupported(Feature::HostMemory).into()),
        }
        config.cross_stream = CrossStream::Finished;
        let mut capacity = Capacity::for_budget(1 << 41, 1 << 20, 2);
        capacity.history = 1 << 16;
        let uses = Arc::<Uses<Os>>::default();
        let host = Device::Other(Arc::new(Host::new(device.clone(), uses.clone())));
        let allocator = Allocator::builder().config(config).capacity(capacity).build(host)?;
        let cpu = allocator.create_stream()?;
        let (allocator, shelf) = (Arc::new(allocator), Shelf::default());
        Ok(Self { allocator, cpu, gpu: device.clone(), shelf, uses })
    }

    /// The allocator underneath, which has the limit and the statistics. Ask for it anew each time,
    /// since that brings it up to date, and leave freeing to [`free`](Self::free). Dropping it waits
    /// for the work that was recorded here.
    pub fn allocator(&self) -> &Arc<Allocator> {
        if let Ok(core) = self.core() {
            self.shelf.clear(core);
        }
        &self.allocator
    }

    /// A forked child must not reach the locks here.
    #[inline(always)]
    fn core(&self) -> Result<&pagequilt::Allocator<Os>> {
        self.allocator.require_own_process()?;
        Ok(&self.allocator)
    }

    /// Allocates memory that no queued work uses, so the CPU may write it at once. At the limit it
    /// waits for the work on freed buffers.
    #[inline(always)]
    pub fn allocate(&self, bytes: u64) -> Result<Address> {
        self.spare(bytes).map_or_else(|| self.ask_core(bytes, 1), Ok)
    }

    #[inline(always)]
    fn spare(&self, bytes: u64) -> Option<Address> {
        if self.allocator.is_inherited() { None } else { self.shelf.take(bytes) }
    }

    #[inline(never)]
    pub(super) fn ask_core(&self, bytes: u64, alignment: u64) -> Result<Address> {
        let (core, request) = (self.core()?, Request::new(bytes, self.cpu).aligned(alignment));
        self.shelf.return_spares(core);
        match core.allocate_with(request.waiting(Wait::CachedOnly)) {
            Ok(block) => Ok(self.shelf.admit(block)),
            Err(_) => Ok(self.shelf.admit(self.allocate_slowly(core, request)?)),
        }
    }

    /// Short of the limit nothing may wait, so no segment goes back either: the driver's free would
    /// wait for the device, and break a capture.
    #[cold]
    fn allocate_slowly(&self, core: &pagequilt::Allocator<Os>, request: Request) -> Result<Block> {
        for _ in 0..self.uses.count() + MOST_WAITS_FOR_LATER_WORK {
            self.uses.sweep(None, core);
            match core.allocate_with(request.waiting(Wait::NoHostWait)) {
                Err(Error::WouldBlock | Error::TableFull(_)) => {}
                outcome => return outcome,
            }
            let Some(oldest) = self.fences_of_freed_blocks().next() else { break };
            oldest.wait()?;
            // Other threads may have freed buffers meanwhile.
            self.shelf.return_spares(core);
        }
        self.shelf.clear(core);
        self.uses.sweep(None, core);
        core.allocate_with(request)
    }

    fn fences_of_freed_blocks(&self) -> impl Iterator<Item = Arc<Fence>> {
        let is_freed = |block| matches!(self.allocator.block_at(block), Err(Error::AlreadyFree(_)));
        self.uses.all().into_iter().filter_map(move |(at, fence)| is_freed(at).then_some(fence))
    }

    /// Frees a buffer, without waiting. It is reused once the work that was noted on it has ended.
    /// In a forked child this does nothing.
    #[inline(always)]
    pub fn free(&self, buffer: Address) -> Result<()> {
        if self.allocator.is_inherited() || self.shelf.keep(buffer) {
            return Ok(());
        }
        self.free_in_core(buffer)
    }

    #[inline(never)]
    fn free_in_core(&self, buffer: Address) -> Result<()> {
        let core = self.core()?;
        // If it is a spare, the core will then see that it is free already.
        self.shelf.return_spares(core);
        core.free_address(buffer)
    }

    /// Notes that the work queued on a stream so far may read or write the buffer. After its free,
    /// the buffer is not reused until that work has ended. The stream is not touched again.
    pub fn record_use(&self, buffer: Address, owner: &Allocator, stream: StreamId) -> Result<()> {
        let core = self.core()?;
        let (block, stream) = (self.shelf.withdraw(buffer, core)?, uncaptured(owner, stream)?);
        self.uses.track(core, &block, (owner.device(), stream), true, || Ok(()))
    }

    /// Queues a copy of `bytes` from `offset` in the buffer to the device, and notes the use. It
    /// comes after other streams' work that writes the buffer.
    pub fn copy_to_device(
        &self,
        (buffer, offset): (Address, u64),
        to: Address,
        bytes: u64,
        (owner, stream): (&Allocator, StreamId),
    ) -> Result<()> {
        self.copy((buffer, offset), to, bytes, Access::Read, (owner, stream))
    }

    /// Queues a copy of `bytes` from the device to `offset` in the buffer, and notes the use. It
    /// comes after other streams' work on the buffer.
    pub fn copy_from_device(
        &self,
        (buffer, offset): (Address, u64),
        from: Address,
        bytes: u64,
        (owner, stream): (&Allocator, StreamId),
    ) -> Result<()> {
        self.copy((buffer, offset), from, bytes, Access::Write, (owner, stream))
    }

    fn copy(
        &self,
        (buffer, offset): (Address, u64),
        on_device: Address,
        bytes: u64,
        access: Access,
        (owner, stream): (&Allocator, StreamId),
    ) -> Result<()> {
        let core = self.core()?;
        let block = self.shelf.withdraw(buffer, core)?;
        let on_host = block.range(offset, bytes)?.address();
        let (stream, device) = (uncaptured(owner, stream)?, owner.device());
        let transfer = device.transfer().ok_or(Error::Unsupported(Feature::Transfer))?;
        self.share_with(device)?;
        let writes = access == Access::Write;
        for earlier in self.uses.conflicts(buffer, writes, Some((device, stream))) {
            earlier.precede(device, stream)?;
        }
        let (from, to) = if writes { (on_device, on_host) } else { (on_host, on_device) };
        let queue = || Ok(transfer.copy(stream, from, to, bytes)?);
        self.uses.track(core, &block, (device, stream), writes, queue)
    }

    /// Waits until the work that was noted on the buffer has ended, and for no later work.
    pub fn wait(&self, buffer: Address) -> Result<()> {
        _ = self.shelf.withdraw(buffer, self.core()?)?;
        self.wait_to(buffer, Access::Write)
    }

    pub(super) fn wait_to(&self, buffer: Address, access: Access) -> Result<()> {
        let core = self.core()?;
        let fences = self.uses.conflicts(buffer, access == Access::Write, None);
        fences.iter().try_for_each(|fence| fence.wait())?;
        if !fences.is_empty() {
            self.uses.sweep(Some(buffer), core);
        }
        Ok(())
    }

    /// Lets another GPU's work use all buffers, present and future. A copy from here does so itself.
    pub fn share_with(&self, peer: &Device) -> Result<()> {
        if discriminant(peer) != discriminant(&self.gpu) {
            return Err(Error::Unsupported(Feature::PeerAccess));
        }
        // The driver's own allocation is pinned for every device.
        if peer.ordinal() == self.gpu.ordinal() || self.allocator.config().backing == Backing::Plain
        {
            return Ok(());
        }
        // The driver judges the peer on a page, so there must be one.
        let pool = self.allocator.default_pool();
        if self.allocator.pool_stats(pool)?.reserved_bytes == 0 {
            self.free(self.allocate(1)?)?;
        }
        self.allocator.grant_peer_access(pool, peer.ordinal())
    }

    /// Changes the limit, and releases the memory above it that no buffer or work uses.
    pub fn set_limit(&self, limit: Limit) -> Result<()> {
        self.poll()?;
        self.allocator().set_limit(limit)
    }

    /// Makes the freed buffers whose work has ended available, without waiting.
    pub fn poll(&self) -> Result<()> {
        let core = self.core()?;
        self.uses.sweep(None, core);
        core.poll()
    }

    /// Waits for the work on freed buffers, and gives the system all idle memory. Returns how many
    /// bytes that was. Without host pages it may wait for the device, and breaks a graph capture.
    pub fn trim(&self) -> Result<u64> {
        let core = self.core()?;
        self.fences_of_freed_blocks().try_for_each(|fence| fence.wait())?;
        self.uses.sweep(None, core);
        self.allocator().trim()
    }
}

/// A graph would use the buffer at each replay, where no fence can follow it.
fn uncaptured(owner: &Allocator, stream: StreamId) -> Result<StreamHandle> {
    let handle = owner.stream_handle(stream)?;
    if owner.device().streams().is_capturing(handle)? {
        return Err(Error::Capturing);
    }
    Ok(handle)
}
