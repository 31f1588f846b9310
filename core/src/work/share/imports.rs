//! Mapping other processes' pages.
//!
//! A page with users is covered by a lease, so it is the one that the exporter has at that offset.
//! A page with none is litter from a failure: its lease may have ended, and it is never reused.

use super::tables::{ImportSlot, MirrorIx, MirrorSlot};
use crate::books::{Checked, PoolIx, ensure};
use crate::hal::{Device, DeviceSet, DriverError, ErrorKind, OsHandle, PageFlags};
use crate::ids::fresh_stamp;
use crate::platform::Platform;
use crate::share::{ImportId, ImportStatus, Layout};
use crate::work::pages::{PageSpec, Source, pages_of};
use crate::work::{Work, twice};
use crate::{Address, Error, Result, Span};
use bytemuck::Zeroable;

impl<P: Platform> Work<'_, P> {
    pub(crate) fn begin_import(&mut self, exporter: u64, layout: &Layout) -> Result<ImportId> {
        self.heap(|heap| heap.usable())?;
        self.sharing()?;
        let pages = layout.pages()?;
        if !layout.page_size.is_multiple_of(self.vm()?.granularity()) {
            return Err(Error::BadLayout);
        }
        let _ = self.clear_import_litter();
        self.shop.imports.blocks.need(1)?;
        let mirror = self.open_mirror(MirrorSlot::of(exporter, layout))?;
        let imports = &mut self.shop.imports;
        imports.mirrors[mirror].imports += 1;
        let base = imports.mirrors[mirror].base;
        let mut slot = ImportSlot::zeroed();
        (slot.address, slot.size) = (base + layout.offset, layout.size);
        [slot.start, slot.reached, slot.end] =
            [pages.start, pages.start, pages.end].map(|page| base + page * layout.page_size);
        (slot.stamp, slot.mirror) = (fresh_stamp(), mirror);
        Ok(ImportId { slot: imports.blocks.insert(slot)?.0, stamp: slot.stamp })
    }

    fn open_mirror(&mut self, mut wanted: MirrorSlot) -> Result<MirrorIx> {
        let mirrors = &self.shop.imports.mirrors;
        if let Some((known, _)) = mirrors.iter().find(|(_, it)| it.stands_for_the_same(&wanted)) {
            return Ok(known);
        }
        mirrors.need(1)?;
        wanted.base = self.heed(self.vm()?.reserve(wanted.bytes))?.0;
        self.shop.imports.mirrors.insert(wanted)
    }

    /// Joins the users of the pages that other imports have mapped, up to the first that is missing.
    pub(crate) fn import_status(&mut self, id: ImportId) -> Result<ImportStatus> {
        let (imports, mappings) = (&mut self.shop.imports, &mut self.shop.mappings);
        let import = imports.find(id)?;
        let slot = &mut imports.blocks[import];
        let MirrorSlot { base, page_size, .. } = imports.mirrors[slot.mirror];
        while slot.reached < slot.end {
            let mapping = mappings.at(slot.reached, page_size);
            let Some(mapping) = mapping.filter(|&it| mappings.table[it].users > 0) else {
                return Ok(ImportStatus::Needs((slot.reached - base) / page_size));
            };
            mappings.table[mapping].users += 1;
            slot.reached += page_size;
        }
        Ok(ImportStatus::Ready(Span { address: Address(slot.address), size: slot.size }))
    }

    pub(crate) fn import_page(&mut self, id: ImportId, page: u64, from: OsHandle) -> Result<()> {
        self.heap(|heap| heap.usable())?;
        let (status, import) = (self.import_status(id)?, self.shop.imports.find(id)?);
        let slot = self.shop.imports.blocks[import];
        let MirrorSlot { base, page_size, forsaken, .. } = self.shop.imports.mirrors[slot.mirror];
        let address = page.saturating_mul(page_size).saturating_add(base);
        if (slot.start..slot.reached).contains(&address) {
            return Ok(());
        }
        if status != ImportStatus::Needs(page) {
            return Err(Error::BadLayout);
        }
        if forsaken != 0 {
            return Err(DriverError::new(ErrorKind::Other, "import_page", 0).into());
        }
        let run = address..address + page_size;
        self.unmap_run(run.clone(), page_size)?;
        let spec = PageSpec {
            bytes: page_size,
            flags: PageFlags::empty(),
            access: DeviceSet::only(self.device.ordinal()),
            small: false,
            double_map: false,
        };
        if let Err(error) = self.map_run(run.clone(), &spec, |_, _| Source::Import(from)) {
            // Some drivers can undo the mapping only while the descriptor is open.
            let undone = twice(|| self.unmap_run(run.clone(), page_size));
            self.shop.imports.littered |= undone.is_err();
            self.forsake_if_doubtful(slot.mirror, address);
            return Err(error);
        }
        if let Some(mapping) = self.shop.mappings.at(address, page_size) {
            self.shop.mappings.table[mapping].users = 1;
            self.shop.imports.blocks[import].reached += page_size;
            self.offer_import_to_peers(address, page_size);
        }
        Ok(())
    }

    /// The default pool's peers get access too, if they can reach the exporter's device.
    pub(super) fn offer_import_to_peers(&self, address: u64, bytes: u64) {
        let peers = self.heap(|heap| heap.pools[PoolIx::DEFAULT].peers);
        if let (Ok(vm), true) = (self.vm(), peers != 0) {
            let access = DeviceSet(DeviceSet::only(self.device.ordinal()).0 | peers);
            let _ = self.heed(vm.grant_access(Address(address), bytes, access));
        }
    }

    /// Only set-access tells whether a doubtful page is mapped, and that needs the descriptor, which
    /// is about to be closed. A wrong guess can crash the driver, so the page and the mirror's
    /// addresses stay as they are until the process ends.
    fn forsake_if_doubtful(&mut self, mirror: MirrorIx, address: u64) {
        let (mappings, mirror) = (&mut self.shop.mappings, &mut self.shop.imports.mirrors[mirror]);
        let mapping = mappings.at(address, mirror.page_size);
        if let Some(mapping) = mapping.filter(|&it| mappings.table[it].doubtful) {
            mappings.note_unmapped(mapping);
            mappings.remove(mapping);
            mirror.forsaken = 1;
        }
    }

    /// Whether work can have been given the import's addresses.
    pub(crate) fn import_is_ready(&self, id: ImportId) -> Result<bool> {
        let slot = &self.shop.imports.blocks[self.shop.imports.find(id)?];
        Ok(slot.reached == slot.end)
    }

    /// No work uses the import. What the driver will not take back now is litter.
    pub(crate) fn end_import(&mut self, id: ImportId) -> Result<()> {
        let import = self.shop.imports.find(id)?;
        let slot = self.shop.imports.blocks[import];
        self.shop.imports.blocks.remove(import);
        self.shop.imports.mirrors[slot.mirror].imports -= 1;
        let page_size = self.shop.imports.mirrors[slot.mirror].page_size;
        let mut outcome = Ok(());
        for address in pages_of(slot.start..slot.reached, page_size) {
            let Some(mapping) = self.shop.mappings.at(address, page_size) else { continue };
            self.shop.mappings.table[mapping].users -= 1;
            outcome = outcome.and(self.unmap_if_unused(address, page_size));
        }
        self.shop.imports.littered |= outcome.is_err();
        if self.shop.imports.littered {
            let _ = self.clear_import_litter();
        } else {
            self.shop.imports.littered = self.close_mirror_if_unused(slot.mirror).is_err();
        }
        Ok(())
    }

    fn unmap_if_unused(&mut self, address: u64, page_size: u64) -> Result<()> {
        let mappings = &self.shop.mappings;
        match mappings.at(address, page_size).map(|mapping| mappings.table[mapping].users) {
            Some(0) => self.unmap_run(address..address + page_size, page_size),
            _ => Ok(()),
        }
    }

    /// Nothing that no import uses is mapped in the mirror.
    fn close_mirror_if_unused(&mut self, mirror: MirrorIx) -> Result<()> {
        let slot = self.shop.imports.mirrors[mirror];
        if slot.bytes > 0 && slot.imports == 0 {
            if slot.forsaken == 0 {
                self.heed(self.vm()?.unreserve(Address(slot.base), slot.bytes))?;
            }
            self.shop.imports.mirrors.remove(mirror);
        }
        Ok(())
    }

    pub(crate) fn clear_import_litter(&mut self) -> Result<()> {
        if !self.shop.imports.littered {
            return Ok(());
        }
        let mut outcome = Ok(());
        for mapping in self.shop.mappings.table.indices() {
            let slot = self.shop.mappings.table[mapping];
            if slot.bytes > 0 && slot.imported && slot.mapped {
                outcome = outcome.and(self.unmap_if_unused(slot.address, slot.bytes));
            }
        }
        outcome?;
        let mut mirrors = self.shop.imports.mirrors.indices();
        mirrors.try_for_each(|mirror| self.close_mirror_if_unused(mirror))?;
        self.shop.imports.littered = false;
        Ok(())
    }

    /// For a drop, once every page is unmapped.
    pub(crate) fn close_all_mirrors(&mut self) {
        for mirror in self.shop.imports.mirrors.indices() {
            self.shop.imports.mirrors[mirror].imports = 0;
            let _ = twice(|| self.close_mirror_if_unused(mirror));
        }
    }

    pub(crate) fn check_imports(&self) -> Checked {
        let (imports, mappings) = (&self.shop.imports, &self.shop.mappings);
        let live = || imports.blocks.iter().map(|(_, slot)| slot).filter(|slot| slot.stamp != 0);
        let mirrors = || imports.mirrors.iter().filter(|(_, slot)| slot.bytes > 0);
        let mut uses = 0;
        for (mirror, slot) in mirrors() {
            let within = || live().filter(|import| import.mirror == mirror);
            ensure(within().count() == slot.imports as usize, "a mirror counts its imports")?;
            ensure(slot.imports > 0 || imports.littered, "an unused mirror is closed")?;
            for page in within().flat_map(|it| pages_of(it.start..it.reached, slot.page_size)) {
                ensure(mappings.at(page, slot.page_size).is_some(), "imports have pages")?;
                uses += 1;
            }
        }
        let mut users = 0;
        for (_, page) in mappings.table.iter().filter(|(_, it)| it.mapped && it.imported) {
            let mirrored = mirrors().any(|(_, slot)| slot.addresses().contains(&page.address));
            ensure(mirrored, "imported pages lie in mirrors")?;
            ensure(page.users > 0 || imports.littered, "an unused import is unmapped")?;
            users += u64::from(page.users);
        }
        ensure(users == uses, "imported pages count their users")
    }
}
