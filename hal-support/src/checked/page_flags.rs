//! Which page flags really work. A driver can claim RDMA, create and map such a page, and only then
//! refuse access to it, as under WSL2. So one page goes the whole way first.

use super::Checked;
use crate::Driver;
use pagequilt::hal::{DeviceSet, ErrorKind, PageFlags, Quirks, Result, VirtualMemory};

impl<D: Driver> Checked<D> {
    /// The flags with which the driver says that a page can be created.
    pub(super) fn claimed_page_flags(&self) -> PageFlags {
        let mut flags = PageFlags::empty();
        flags.set(PageFlags::EXPORTABLE, self.properties.sharing);
        flags.set(PageFlags::RDMA, self.properties.rdma);
        flags
    }

    /// The largest set of harmless flags that works. `None` if a full device kept that from showing.
    pub(super) fn find_working_page_flags(&self) -> Option<PageFlags> {
        let mut wanted = self.claimed_page_flags();
        if self.properties.exportable_pages_leak {
            wanted.remove(PageFlags::EXPORTABLE);
        }
        let choices = [PageFlags::all(), PageFlags::EXPORTABLE, PageFlags::RDMA];
        for flags in choices.into_iter().filter(|&flags| wanted.contains(flags)) {
            match self.try_page(flags) {
                Ok(()) => return Some(flags),
                Err(error) if error.kind() == ErrorKind::OutOfMemory => return None,
                Err(_) => {}
            }
        }
        Some(PageFlags::empty())
    }

    /// What cannot be given back stays in the ledger, for the teardown.
    fn try_page(&self, flags: PageFlags) -> Result<()> {
        let (bytes, own) = (self.granularity(), DeviceSet::only(self.properties.ordinal));
        let base = self.reserve(bytes)?;
        let granted = self.create_page(bytes, flags).and_then(|page| {
            let granted = self.map(base, bytes, page).and_then(|()| {
                let granted = self.grant_access(base, bytes, own);
                if granted.is_ok() || !self.properties.quirks.contains(Quirks::UNRELIABLE_MAP) {
                    _ = self.unmap(base, bytes);
                }
                granted
            });
            _ = self.release_page(page);
            granted
        });
        _ = self.unreserve(base, bytes);
        granted
    }
}
