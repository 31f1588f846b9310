//! Pages as file descriptors that close themselves.

use super::{ImportId, LeaseId, Result, error};
use crate::hal::OsHandle;
use crate::{Address, Allocator};
use pagequilt_hal_support::descriptor::receive;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

impl Allocator {
    /// [`export_page_at`](pagequilt::Allocator::export_page_at), with an owner for the descriptor.
    /// The range is the page's addresses.
    pub fn open_page_at(&self, address: Address) -> Result<(Range<Address>, OwnedFd)> {
        let (page, owned) = receive(|| self.export_page_at(address), |page| page.descriptor)?;
        Ok((page.start..Address(page.start.0 + page.size), own(page.descriptor, owned)?))
    }
}

pub(super) fn open_page(allocator: &Allocator, lease: LeaseId, page: u64) -> Result<OwnedFd> {
    let (number, owned) = receive(|| allocator.export_page(lease, page), |&number| number)?;
    own(number, owned)
}

/// A number that the HAL did not hand over may belong to anything in the process, so it is only
/// duplicated. Either way no program that this one executes inherits it, which would keep the page.
fn own(number: OsHandle, handed_over: Option<OwnedFd>) -> Result<OwnedFd> {
    if let Some(descriptor) = handed_over {
        rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::CLOEXEC).map_err(error::os)?;
        return Ok(descriptor);
    }
    // SAFETY: duplicating does nothing to the original, and fails if the number is not open.
    match unsafe { libc::fcntl(number.0, libc::F_DUPFD_CLOEXEC, 0) } {
        -1 => Err(std::io::Error::last_os_error().into()),
        // SAFETY: the duplicate was opened just now, and nothing else knows it.
        duplicate => Ok(unsafe { OwnedFd::from_raw_fd(duplicate) }),
    }
}

pub(super) fn map_page(
    allocator: &Allocator,
    import: ImportId,
    page: u64,
    from: &OwnedFd,
) -> Result<()> {
    Ok(allocator.import_page(import, page, OsHandle(from.as_raw_fd()))?)
}
