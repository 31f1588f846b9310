//! The host, as a device for the core: its pages are a GPU's host pages, its plain memory is that
//! driver's pinned allocation, and its streams are the CPU, which has always finished.

use super::uses::Uses;
use crate::hal::{
    self, DeviceSet, DriverError, ErrorKind, FenceHandle, HostPages, PageFlags, PageHandle,
    PinnedMemory, PlainMemory, Quirks, Result, StreamHandle, Streams, VirtualMemory,
};
use crate::{Address, Device, Os};
use std::sync::Arc;

const UNSUPPORTED: DriverError = DriverError::new(ErrorKind::Unsupported, "pinning memory", 0);

pub(super) struct Host {
    gpu: Device,
    uses: Arc<Uses<Os>>,
    total_bytes: u64,
}

impl Host {
    pub(super) fn new(gpu: Device, uses: Arc<Uses<Os>>) -> Self {
        Self { gpu, uses, total_bytes: physical_memory().unwrap_or(1 << 40) }
    }

    fn mappings(&self) -> Result<&dyn VirtualMemory> {
        self.gpu.virtual_memory().ok_or(UNSUPPORTED)
    }

    fn pages(&self) -> Result<&dyn HostPages> {
        self.gpu.host_pages().ok_or(UNSUPPORTED)
    }

    fn segments(&self) -> Result<&dyn PinnedMemory> {
        self.gpu.pinned_memory().ok_or(UNSUPPORTED)
    }

    fn own_gpu(&self) -> DeviceSet {
        DeviceSet::only(self.gpu.ordinal())
    }
}

#[cfg(unix)]
fn physical_memory() -> Option<u64> {
    // SAFETY: the call takes a number and returns one.
    let read = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok();
    read(libc::_SC_PHYS_PAGES)?.checked_mul(read(libc::_SC_PAGESIZE)?)
}

#[cfg(not(unix))]
fn physical_memory() -> Option<u64> {
    None
}

impl hal::Device for Host {
    fn ordinal(&self) -> u8 {
        self.gpu.ordinal()
    }
    fn total_bytes(&self) -> u64 {
        self.total_bytes
    }
    /// Caches and other programs' pages give way to pinned ones, so only a refusal tells.
    fn free_bytes(&self) -> Result<u64> {
        Ok(self.total_bytes)
    }
    fn quirks(&self) -> Quirks {
        self.gpu.quirks()
    }
    fn streams(&self) -> &dyn Streams {
        self
    }
    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.gpu.host_pages().and(Some(self))
    }
    fn plain_memory(&self) -> Option<&dyn PlainMemory> {
        self.gpu.pinned_memory().and(Some(self))
    }
}

impl VirtualMemory for Host {
    fn granularity(&self) -> u64 {
        self.mappings().map_or(1, VirtualMemory::granularity)
    }
    fn reserve(&self, bytes: u64) -> Result<Address> {
        self.pages()?.reserve_for_host(bytes)
    }
    fn unreserve(&self, base: Address, bytes: u64) -> Result<()> {
        self.mappings()?.unreserve(base, bytes)
    }
    fn create_page(&self, bytes: u64, _: PageFlags) -> Result<PageHandle> {
        self.pages()?.create_host_page(bytes)
    }
    fn release_page(&self, page: PageHandle) -> Result<()> {
        self.mappings()?.release_page(page)
    }
    fn map(&self, at: Address, bytes: u64, page: PageHandle) -> Result<()> {
        self.mappings()?.map(at, bytes, page)
    }
    /// The CPU gets access along with the allocator's own GPU.
    fn grant_access(&self, at: Address, bytes: u64, devices: DeviceSet) -> Result<()> {
        self.mappings()?.grant_access(at, bytes, devices)?;
        if devices.0 & self.own_gpu().0 != 0 {
            self.pages()?.grant_host_access(at, bytes)?;
        }
        Ok(())
    }
    fn revoke_access(&self, at: Address, bytes: u64, devices: DeviceSet) -> Result<()> {
        self.mappings()?.revoke_access(at, bytes, devices)
    }
    fn unmap(&self, at: Address, bytes: u64) -> Result<()> {
        self.mappings()?.unmap(at, bytes)
    }
    /// GPUs that cannot reach each other can still reach the host.
    fn reachable_peers(&self) -> Result<DeviceSet> {
        Ok(DeviceSet(!self.own_gpu().0))
    }
}

impl PlainMemory for Host {
    fn allocate(&self, bytes: u64) -> Result<Address> {
        self.segments()?.allocate_pinned(bytes)
    }
    fn free(&self, at: Address, bytes: u64) -> Result<()> {
        self.segments()?.free_pinned(at, bytes)
    }
}

impl Streams for Host {
    fn create_stream(&self) -> Result<StreamHandle> {
        Ok(StreamHandle(1))
    }
    fn release_stream(&self, _: StreamHandle) -> Result<()> {
        Ok(())
    }
    fn is_capturing(&self, _: StreamHandle) -> Result<bool> {
        Ok(false)
    }
    fn is_idle(&self, _: StreamHandle) -> Result<bool> {
        Ok(true)
    }
    fn record_fence(&self, _: StreamHandle) -> Result<FenceHandle> {
        Ok(FenceHandle(1))
    }
    fn fence_passed(&self, _: FenceHandle) -> Result<bool> {
        Ok(true)
    }
    fn wait_on_device(&self, _: StreamHandle, _: FenceHandle) -> Result<()> {
        Ok(())
    }
    fn wait_on_host(&self, _: FenceHandle) -> Result<()> {
        Ok(())
    }
    fn release_fence(&self, _: FenceHandle) {}
    fn synchronize_stream(&self, _: StreamHandle) -> Result<()> {
        Ok(())
    }
    /// The core calls this before it gives back live blocks, and keeps them if it fails.
    fn synchronize_device(&self) -> Result<()> {
        self.uses.wait_for_all()
    }
}
