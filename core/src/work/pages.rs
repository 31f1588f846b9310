//! The one mapping routine, and its inverse. Growth, moves, resuming and imports all come here.

use super::Work;
use super::mappings::{MappingIx, Role};
use crate::books::{Kind, PoolIx, ZoneIx};
use crate::config::Exportable;
use crate::hal::{Device, DeviceSet, ErrorKind, PageFlags, Quirks};
use crate::platform::Platform;
use crate::{Address, Error, Result};
use core::ops::Range;

/// Where the page for an address comes from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Source {
    Create,
    /// The page that is mapped at this address.
    Move(u64),
    /// Another process's page.
    Import(crate::hal::OsHandle),
}

/// What the pages of a run have in common.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PageSpec {
    pub(crate) bytes: u64,
    pub(crate) flags: PageFlags,
    pub(crate) access: DeviceSet,
    pub(crate) small: bool,
    pub(crate) double_map: bool,
}

pub(crate) fn pages_of(run: Range<u64>, page_size: u64) -> impl Iterator<Item = u64> {
    (0..(run.end - run.start) / page_size).map(move |page| run.start + page * page_size)
}

impl<P: Platform> Work<'_, P> {
    /// Pools that trade pages get the same flags, so a page that moves keeps its meaning.
    pub(crate) fn page_flags(&self, zone: ZoneIx) -> PageFlags {
        let (pool, setting) =
            self.heap(|heap| (heap.pools[heap.zones[zone].pool], heap.policy.config.exportable));
        let mut flags = PageFlags::empty();
        if setting != Exportable::No || pool.kind == Kind::Dedicated {
            flags |= self.vm().map_or(flags, |vm| vm.offered_page_flags());
        }
        if pool.shareable || (setting == Exportable::Yes && self.device.sharing().is_some()) {
            flags |= PageFlags::EXPORTABLE;
        }
        flags
    }

    pub(crate) fn page_spec(&self, zone: ZoneIx, bytes: u64) -> PageSpec {
        let (own, flags) = (DeviceSet::only(self.device.ordinal()), self.page_flags(zone));
        self.heap(|heap| {
            let pool = &heap.pools[heap.zones[zone].pool];
            PageSpec {
                bytes,
                flags,
                access: DeviceSet(own.0 | pool.peers),
                small: heap.is_small(zone),
                double_map: heap.policy.double_maps(),
            }
        })
    }

    /// Puts a page behind each address of `run` that has none, and makes the run accessible. After
    /// a failure, whatever was mapped is in the page table, for [`unmap_run`](Self::unmap_run).
    pub(crate) fn map_run(
        &mut self,
        run: Range<u64>,
        spec: &PageSpec,
        mut source: impl FnMut(&mut Self, u64) -> Source,
    ) -> Result<()> {
        let vm = self.vm()?;
        let doubtful = self.device.quirks().contains(Quirks::UNRELIABLE_MAP);
        for address in pages_of(run.clone(), spec.bytes) {
            if self.shop.mappings.at(address, spec.bytes).is_some() {
                continue;
            }
            self.shop.mappings.table.need(1)?;
            let source = source(self, address);
            let mapping = self.obtain_page(source, spec)?;
            let page = self.shop.mappings.table[mapping].page();
            if let Err(error) = self.heed(vm.map(Address(address), spec.bytes, page)) {
                let _ = self.let_go(mapping);
                return Err(error);
            }
            self.shop.mappings.note_mapped(mapping, address);
            self.shop.mappings.table[mapping].doubtful = doubtful;
        }
        self.heed(vm.grant_access(Address(run.start), run.end - run.start, spec.access))?;
        for address in pages_of(run, spec.bytes) {
            if let Some(mapping) = self.shop.mappings.at(address, spec.bytes) {
                self.shop.mappings.table[mapping].doubtful = false;
                self.shop.mappings.set_role(mapping, Role::Open);
            }
        }
        Ok(())
    }

    /// Returns a slot that names the page and is not mapped.
    fn obtain_page(&mut self, source: Source, spec: &PageSpec) -> Result<MappingIx> {
        match source {
            Source::Create => {
                let page = self.heed(self.vm()?.create_page(spec.bytes, spec.flags))?;
                self.heap(|heap| heap.tally.add_segment(spec.small, spec.bytes, u64::MAX));
                let mapping = self.shop.mappings.add_page(page, spec.bytes);
                self.shop.mappings.table[mapping].small = spec.small;
                Ok(mapping)
            }
            Source::Import(descriptor) => {
                let page = self.heed(self.sharing()?.import_page(descriptor, spec.bytes))?;
                let mapping = self.shop.mappings.add_page(page, spec.bytes);
                self.shop.mappings.table[mapping].imported = true;
                Ok(mapping)
            }
            Source::Move(from) => {
                let old = self.shop.mappings.at(from, spec.bytes);
                let old = old.ok_or(Error::UnknownAddress(Address(from)))?;
                if spec.double_map {
                    return Ok(self.shop.mappings.add_alias(old));
                }
                self.unmap(old)?;
                Ok(old)
            }
        }
    }

    /// Unmaps whatever is mapped in `run`, which no work uses, and releases each page that no other
    /// address maps. Goes on after a failure; an error means that something is still mapped.
    pub(crate) fn unmap_run(&mut self, run: Range<u64>, page_size: u64) -> Result<()> {
        let mut outcome = Ok(());
        for address in pages_of(run, page_size) {
            if let Some(mapping) = self.shop.mappings.at(address, page_size) {
                // A page whose release fails stays in the table, counted, for a later trim.
                outcome = outcome.and(self.unmap(mapping).map(|()| drop(self.let_go(mapping))));
            }
        }
        outcome
    }

    pub(crate) fn unmap(&mut self, mapping: MappingIx) -> Result<()> {
        let (vm, slot) = (self.vm()?, self.shop.mappings.table[mapping]);
        let address = Address(slot.address);
        // Unmapping what was never mapped can crash such a driver, and only set-access tells.
        let own = DeviceSet::only(self.device.ordinal());
        let is_mapped = match slot.doubtful.then(|| vm.grant_access(address, slot.bytes, own)) {
            Some(Err(error)) if error.kind() == ErrorKind::InvalidArgument => false,
            Some(answer) => self.heed(answer).map(|()| true)?,
            None => true,
        };
        if is_mapped {
            self.shop.mappings.table[mapping].doubtful = false;
            self.heed(vm.unmap(address, slot.bytes))?;
        }
        self.shop.mappings.note_unmapped(mapping);
        Ok(())
    }

    /// Removes a slot that is not mapped, and releases the page if it was the last.
    pub(crate) fn let_go(&mut self, mapping: MappingIx) -> Result<()> {
        let slot = self.shop.mappings.table[mapping];
        if !self.shop.mappings.is_kept_elsewhere(mapping) {
            self.drop_spares_of(mapping)?;
        }
        if !self.shop.mappings.has_aliases(mapping) {
            self.heed(self.vm()?.release_page(slot.page()))?;
            if !slot.imported {
                self.heap(|heap| heap.tally.remove_segment(slot.small, slot.bytes, u64::MAX));
            }
        }
        self.shop.mappings.remove(mapping);
        Ok(())
    }

    /// Visits each run of a pool's addresses that has pages, or will when it is resumed.
    pub(crate) fn for_each_run(
        &mut self,
        pool: PoolIx,
        mut visit: impl FnMut(&mut Self, Range<u64>, &PageSpec) -> Result<()>,
    ) -> Result<()> {
        self.for_each_run_with_offset(pool, |work, run, spec, _| visit(work, run, spec))
    }

    /// The same, with the bytes that come before each run. Pages that a resume has claimed, to
    /// leave them out, count towards those but are not visited.
    pub(crate) fn for_each_run_with_offset(
        &mut self,
        pool: PoolIx,
        mut visit: impl FnMut(&mut Self, Range<u64>, &PageSpec, u64) -> Result<()>,
    ) -> Result<()> {
        let mut offset = 0;
        for region in self.heap(|heap| heap.regions.indices()) {
            let (slot, owner) = self.heap(|heap| {
                let slot = heap.regions[region];
                (slot, heap.zones[slot.zone].pool)
            });
            if owner != pool {
                continue;
            }
            let spec = self.page_spec(slot.zone, slot.page_size);
            let mut from = slot.first;
            while let Some((skipped, run, stop)) = self.heap(|heap| heap.next_kept_run(from)) {
                offset += skipped;
                let bytes = run.end - run.start;
                if bytes > 0 {
                    visit(self, run, &spec, offset)?;
                }
                (offset, from) = (offset + bytes, stop);
            }
        }
        Ok(())
    }
}
