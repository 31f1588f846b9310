//! Pages as file descriptors that close themselves.

use super::{ImportId, LeaseId, Result, error};
use crate::hal::OsHandle;
use crate::{Address, Allocator};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

impl Allocator {
    /// [`export_page_at`](pagequilt::Allocator::export_page_at), with an owner for the descriptor.
    /// The range is the page's addresses.
    pub fn open_page_at(&self, address: Address) -> Result<(Range<Address>, OwnedFd)> {
        let page = self.export_page_at(address)?;
        Ok((page.start..Address(page.start.0 + page.size), own(page.descriptor)?))
    }
}

pub(super) fn open_page(allocator: &Allocator, lease: LeaseId, page: u64) -> Result<OwnedFd> {
    own(allocator.export_page(lease, page)?)
}

fn own(descriptor: OsHandle) -> Result<OwnedFd> {
    // SAFETY: the device has just opened the descriptor, and leaves it to its caller.
    let descriptor = unsafe { OwnedFd::from_raw_fd(descriptor.0) };
    // A child that inherited it would keep the page's memory.
    rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::CLOEXEC).map_err(error::os)?;
    Ok(descriptor)
}

pub(super) fn map_page(
    allocator: &Allocator,
    import: ImportId,
    page: u64,
    from: &OwnedFd,
) -> Result<()> {
    Ok(allocator.import_page(import, page, OsHandle(from.as_raw_fd()))?)
}
