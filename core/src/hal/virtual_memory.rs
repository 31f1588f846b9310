use super::{DriverError, ErrorKind, Result};
use crate::Address;

/// One physical allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageHandle(pub u64);

bitflags::bitflags! {
    /// What a page must allow. Some drivers charge for these, so they are set only on request.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct PageFlags: u8 {
        /// The page can be passed to [`Sharing::export_page`](super::Sharing::export_page).
        const EXPORTABLE = 1 << 0;
        /// A network card can register the page. Asked for only if it is
        /// [offered](VirtualMemory::offered_page_flags).
        const RDMA = 1 << 1;
    }
}

/// Devices of this process: bit `n` is the device with ordinal `n`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DeviceSet(pub u64);

impl DeviceSet {
    /// The set of one device; empty for an ordinal of 64 or more.
    pub fn only(ordinal: u8) -> Self {
        Self(1u64.checked_shl(ordinal.into()).unwrap_or(0))
    }

    /// The ordinals in the set, lowest first.
    pub fn ordinals(self) -> impl Iterator<Item = u8> {
        (0..64).filter(move |ordinal| self.0 >> ordinal & 1 == 1)
    }
}

/// Address ranges, pages, and mappings between them.
///
/// Sizes and addresses are multiples of [`granularity`](Self::granularity). All the pages mapped
/// in one reservation have one size. No call waits for queued work: the caller fences first.
pub trait VirtualMemory {
    /// The smallest page: a power of two.
    fn granularity(&self) -> u64;

    /// Reserves addresses, aligned to the granularity, with nothing behind them.
    fn reserve(&self, bytes: u64) -> Result<Address>;

    /// Frees one whole reservation, in which nothing is mapped.
    fn unreserve(&self, base: Address, bytes: u64) -> Result<()>;

    /// Whether [`reserve_at`](Self::reserve_at) is there.
    fn can_reserve_at(&self) -> bool {
        false
    }

    /// Reserves exactly these addresses, or fails and reserves none. If something else has some of
    /// them, the error is [`OutOfMemory`](ErrorKind::OutOfMemory).
    fn reserve_at(&self, base: Address, bytes: u64) -> Result<()> {
        let _ = (base, bytes);
        Err(DriverError::new(ErrorKind::Unsupported, "reserve_at", 0))
    }

    /// The flags that are known to work on this device, and to cost nothing.
    fn offered_page_flags(&self) -> PageFlags {
        PageFlags::empty()
    }

    /// Takes physical memory.
    fn create_page(&self, bytes: u64, flags: PageFlags) -> Result<PageHandle>;

    /// Gives back a page, created or imported, that no address maps.
    fn release_page(&self, page: PageHandle) -> Result<()>;

    /// Maps a whole page, of size `bytes`, at an unmapped address. It may be mapped elsewhere too.
    fn map(&self, at: Address, bytes: u64, page: PageHandle) -> Result<()>;

    /// Lets `devices` read and write one or more whole, adjacent mappings. This can be the call
    /// that runs out of memory; after a failure the mappings stay, and some may be accessible.
    fn grant_access(&self, at: Address, bytes: u64, devices: DeviceSet) -> Result<()>;

    /// Takes access to whole, adjacent mappings away from `devices`.
    fn revoke_access(&self, at: Address, bytes: u64, devices: DeviceSet) -> Result<()>;

    /// Removes exactly one mapping.
    fn unmap(&self, at: Address, bytes: u64) -> Result<()>;

    /// The other devices that can be granted access to this one's pages.
    fn reachable_peers(&self) -> Result<DeviceSet> {
        Ok(DeviceSet::default())
    }
}
