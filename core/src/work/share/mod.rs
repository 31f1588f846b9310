//! Other devices' and processes' way to this one's pages, and this one's to theirs.

mod imports;
mod tables;

pub(crate) use tables::{ImportSlot, Imports, MirrorSlot};

use super::{Work, twice};
use crate::books::{Phase, PoolIx};
use crate::hal::{Device, DeviceSet, OsHandle, PageFlags, Sharing};
use crate::platform::Platform;
use crate::share::{ExportedPage, LeaseId};
use crate::{Address, Error, Feature, PoolId, Result};

impl<'a, P: Platform> Work<'a, P> {
    pub(crate) fn sharing(&self) -> Result<&'a dyn Sharing> {
        self.device.sharing().ok_or(Error::Unsupported(Feature::Sharing))
    }

    pub(crate) fn export_page(&mut self, lease: LeaseId, page: u64) -> Result<OsHandle> {
        let (address, bytes) = self.heap(|heap| heap.leased_page(lease, page))?;
        let mapping = self.shop.mappings.at(address, bytes);
        let mapping = mapping.ok_or(Error::UnknownAddress(Address(address)))?;
        self.heed(self.sharing()?.export_page(self.shop.mappings.table[mapping].page()))
    }

    /// The slow lock keeps the page in place, even if its block is freed meanwhile.
    pub(crate) fn export_page_at(&mut self, address: Address) -> Result<ExportedPage> {
        let (zone, start, size) = self.heap(|heap| heap.live_page_at(address))?;
        let sharing = self.sharing()?;
        if !self.page_flags(zone).contains(PageFlags::EXPORTABLE) {
            return Err(Error::NotExportable);
        }
        let mapping = self.shop.mappings.at(start, size).ok_or(Error::UnknownAddress(address))?;
        let descriptor =
            self.heed(sharing.export_page(self.shop.mappings.table[mapping].page()))?;
        Ok(ExportedPage { start: Address(start), size, descriptor })
    }

    /// The slow lock keeps the pool's runs as they are, so the undoing meets the same ones.
    pub(crate) fn grant_peer_access(&mut self, pool: PoolId, ordinal: u8) -> Result<()> {
        let (pool, slot) = self.heap(|heap| {
            heap.usable()?;
            heap.pool(pool).map(|pool| (pool, heap.pools[pool]))
        })?;
        let peer = DeviceSet::only(ordinal);
        if ordinal == self.device.ordinal() || slot.peers & peer.0 != 0 {
            return Ok(());
        }
        if !slot.kind.maps() || self.heed(self.vm()?.reachable_peers())?.0 & peer.0 == 0 {
            return Err(Error::Unsupported(Feature::PeerAccess));
        }
        if slot.phase == Phase::Changing {
            return Err(Error::PoolBusy);
        }
        let (vm, mut touched) = (self.vm()?, 0);
        let granted = self.for_each_run(pool, |work, run, spec| {
            if slot.emptied {
                return Ok(());
            }
            touched += 1;
            let access = DeviceSet(spec.access.0 | peer.0);
            work.heed(vm.grant_access(Address(run.start), run.end - run.start, access))
        });
        if granted.is_ok() {
            self.heap(|heap| heap.pools[pool].peers |= peer.0);
            if pool == PoolIx::DEFAULT {
                let pages = self.shop.mappings.table.iter().map(|(_, slot)| slot);
                for page in pages.filter(|slot| slot.imported && slot.mapped && slot.users > 0) {
                    self.offer_import_to_peers(page.address, page.bytes);
                }
            }
            return Ok(());
        }
        let undone = self.for_each_run(pool, |work, run, _| {
            if touched > 0 {
                touched -= 1;
                let (at, bytes) = (Address(run.start), run.end - run.start);
                let _ = twice(|| work.heed(vm.revoke_access(at, bytes, peer)));
            }
            Ok(())
        });
        granted.and(undone)
    }
}
