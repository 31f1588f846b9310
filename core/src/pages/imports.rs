//! Mapping other processes' pages.
//!
//! A page with users is covered by a lease, so it is the one that the exporter has at that offset.
//! A page with none is left over from a failure: its lease may have ended, and it is never reused.

use super::mapping::{PageSpec, Source, map_run, pages_of, sharing, unmap_run};
use crate::hal::{Device, DeviceSet, DriverError, ErrorKind, OsHandle, PageFlags};
use crate::heap::PoolIx;
use crate::ids::fresh_stamp;
use crate::inspect::{Checked, ensure};
use crate::platform::Platform;
use crate::share::{ImportId, ImportStatus, Layout};
use crate::slow_path::{ImportSlot, MirrorIx, MirrorSlot, SlowPath, twice};
use crate::{Address, Error, Result, Span};
use bytemuck::Zeroable;

pub(crate) fn begin<P: Platform>(
    slow: &mut SlowPath<'_, P>,
    exporter: u64,
    layout: &Layout,
) -> Result<ImportId> {
    slow.heap(|heap| heap.usable())?;
    sharing(slow)?;
    let pages = layout.pages()?;
    if !layout.page_size.is_multiple_of(slow.vm()?.granularity()) {
        return Err(Error::BadLayout);
    }
    let _ = clear_leftovers(slow);
    slow.state.imports.blocks.require(1)?;
    let mirror = open_mirror(slow, MirrorSlot::of(exporter, layout))?;
    let imports = &mut slow.state.imports;
    imports.mirrors[mirror].imports += 1;
    let base = imports.mirrors[mirror].base;
    let mut slot = ImportSlot::zeroed();
    (slot.address, slot.size) = (base + layout.offset, layout.size);
    [slot.start, slot.reached, slot.end] =
        [pages.start, pages.start, pages.end].map(|page| base + page * layout.page_size);
    (slot.stamp, slot.mirror) = (fresh_stamp(), mirror);
    Ok(ImportId { slot: imports.blocks.insert(slot)?.0, stamp: slot.stamp })
}

fn open_mirror<P: Platform>(
    slow: &mut SlowPath<'_, P>,
    mut wanted: MirrorSlot,
) -> Result<MirrorIx> {
    let mirrors = &slow.state.imports.mirrors;
    if let Some((known, _)) = mirrors.iter().find(|(_, it)| it.stands_for_the_same(&wanted)) {
        return Ok(known);
    }
    mirrors.require(1)?;
    wanted.base = slow.checked(slow.vm()?.reserve(wanted.bytes))?.0;
    if let Err(error) = slow.view(|view| view.pools().need_none_lost_in(&wanted.addresses())) {
        let _ = twice(|| slow.checked(slow.vm()?.unreserve(Address(wanted.base), wanted.bytes)));
        return Err(error);
    }
    slow.state.imports.mirrors.insert(wanted)
}

/// Joins the users of the pages that other imports have mapped, up to the first that is missing.
pub(crate) fn status<P: Platform>(
    slow: &mut SlowPath<'_, P>,
    id: ImportId,
) -> Result<ImportStatus> {
    let (imports, pages) = (&mut slow.state.imports, &mut slow.state.pages);
    let import = imports.find(id)?;
    let slot = &mut imports.blocks[import];
    let MirrorSlot { base, page_size, .. } = imports.mirrors[slot.mirror];
    while slot.reached < slot.end {
        let mapping = pages.at(slot.reached, page_size);
        let Some(mapping) = mapping.filter(|&it| pages[it].users > 0) else {
            return Ok(ImportStatus::Needs((slot.reached - base) / page_size));
        };
        pages.add_user(mapping);
        slot.reached += page_size;
    }
    Ok(ImportStatus::Ready(Span { address: Address(slot.address), size: slot.size }))
}

pub(crate) fn import_page<P: Platform>(
    slow: &mut SlowPath<'_, P>,
    id: ImportId,
    page: u64,
    from: OsHandle,
) -> Result<()> {
    slow.heap(|heap| heap.usable())?;
    let (progress, import) = (status(slow, id)?, slow.state.imports.find(id)?);
    let slot = slow.state.imports.blocks[import];
    let MirrorSlot { base, page_size, leaked, .. } = slow.state.imports.mirrors[slot.mirror];
    let address = page.saturating_mul(page_size).saturating_add(base);
    if (slot.start..slot.reached).contains(&address) {
        return Ok(());
    }
    if progress != ImportStatus::Needs(page) {
        return Err(Error::BadLayout);
    }
    if leaked != 0 {
        return Err(DriverError::new(ErrorKind::Other, "import_page", 0).into());
    }
    let run = address..address + page_size;
    unmap_run(slow, run.clone(), page_size)?;
    let spec = PageSpec {
        bytes: page_size,
        flags: PageFlags::empty(),
        access: DeviceSet::only(slow.device().ordinal()),
        small: false,
        double_map: false,
    };
    if let Err(error) = map_run(slow, run.clone(), &spec, |_, _| Source::Import(from)) {
        // Some drivers can undo the mapping only while the descriptor is open.
        let undone = twice(|| unmap_run(slow, run.clone(), page_size));
        slow.state.imports.has_leftovers |= undone.is_err();
        leak_if_doubtful(slow, slot.mirror, address);
        return Err(error);
    }
    if let Some(mapping) = slow.state.pages.at(address, page_size) {
        slow.state.pages.add_user(mapping);
        slow.state.imports.blocks[import].reached += page_size;
        offer_to_peers(slow, address, page_size);
    }
    Ok(())
}

/// The default pool's peers get access too, if they can reach the exporter's device.
pub(super) fn offer_to_peers<P: Platform>(slow: &SlowPath<'_, P>, address: u64, bytes: u64) {
    let peers = slow.view(|view| view[PoolIx::DEFAULT].peers().0);
    if let (Ok(vm), true) = (slow.vm(), peers != 0) {
        let access = DeviceSet(DeviceSet::only(slow.device().ordinal()).0 | peers);
        let _ = slow.checked(vm.grant_access(Address(address), bytes, access));
    }
}

/// Only set-access tells whether a doubtful page is mapped, and that needs the descriptor, which
/// is about to be closed. A wrong guess can crash the driver, so the page and the mirror's
/// addresses stay as they are until the process ends.
fn leak_if_doubtful<P: Platform>(slow: &mut SlowPath<'_, P>, mirror: MirrorIx, address: u64) {
    let (pages, mirror) = (&mut slow.state.pages, &mut slow.state.imports.mirrors[mirror]);
    let mapping = pages.at(address, mirror.page_size);
    if let Some(mapping) = mapping.filter(|&it| pages[it].doubtful) {
        pages.note_unmapped(mapping);
        pages.remove(mapping);
        mirror.leaked = 1;
    }
}

/// Whether work can have been given the import's addresses.
pub(crate) fn is_ready<P: Platform>(slow: &SlowPath<'_, P>, id: ImportId) -> Result<bool> {
    let slot = &slow.state.imports.blocks[slow.state.imports.find(id)?];
    Ok(slot.reached == slot.end)
}

/// No work uses the import. What the driver will not take back now is left over.
pub(crate) fn end<P: Platform>(slow: &mut SlowPath<'_, P>, id: ImportId) -> Result<()> {
    let import = slow.state.imports.find(id)?;
    let slot = slow.state.imports.blocks[import];
    slow.state.imports.blocks.remove(import);
    slow.state.imports.mirrors[slot.mirror].imports -= 1;
    let page_size = slow.state.imports.mirrors[slot.mirror].page_size;
    let mut outcome = Ok(());
    for address in pages_of(slot.start..slot.reached, page_size) {
        let Some(mapping) = slow.state.pages.at(address, page_size) else { continue };
        slow.state.pages.remove_user(mapping);
        outcome = outcome.and(unmap_if_unused(slow, address, page_size));
    }
    slow.state.imports.has_leftovers |= outcome.is_err();
    if slow.state.imports.has_leftovers {
        let _ = clear_leftovers(slow);
    } else {
        slow.state.imports.has_leftovers = close_mirror_if_unused(slow, slot.mirror).is_err();
    }
    Ok(())
}

fn unmap_if_unused<P: Platform>(
    slow: &mut SlowPath<'_, P>,
    address: u64,
    page_size: u64,
) -> Result<()> {
    let pages = &slow.state.pages;
    match pages.at(address, page_size).map(|mapping| pages[mapping].users) {
        Some(0) => unmap_run(slow, address..address + page_size, page_size),
        _ => Ok(()),
    }
}

/// Nothing that no import uses is mapped in the mirror.
fn close_mirror_if_unused<P: Platform>(slow: &mut SlowPath<'_, P>, mirror: MirrorIx) -> Result<()> {
    let slot = slow.state.imports.mirrors[mirror];
    if slot.bytes > 0 && slot.imports == 0 {
        if slot.leaked == 0 {
            slow.checked(slow.vm()?.unreserve(Address(slot.base), slot.bytes))?;
        }
        slow.state.imports.mirrors.remove(mirror);
    }
    Ok(())
}

pub(crate) fn clear_leftovers<P: Platform>(slow: &mut SlowPath<'_, P>) -> Result<()> {
    if !slow.state.imports.has_leftovers {
        return Ok(());
    }
    let mut outcome = Ok(());
    for mapping in slow.state.pages.indices() {
        let slot = slow.state.pages[mapping];
        if slot.bytes > 0 && slot.imported && slot.mapped {
            outcome = outcome.and(unmap_if_unused(slow, slot.address, slot.bytes));
        }
    }
    outcome?;
    let mut mirrors = slow.state.imports.mirrors.indices();
    mirrors.try_for_each(|mirror| close_mirror_if_unused(slow, mirror))?;
    slow.state.imports.has_leftovers = false;
    Ok(())
}

/// For a drop, once every page is unmapped.
pub(crate) fn close_all_mirrors<P: Platform>(slow: &mut SlowPath<'_, P>) {
    for mirror in slow.state.imports.mirrors.indices() {
        slow.state.imports.mirrors[mirror].imports = 0;
        let _ = twice(|| close_mirror_if_unused(slow, mirror));
    }
}

pub(crate) fn check<P: Platform>(slow: &SlowPath<'_, P>) -> Checked {
    let (imports, pages) = (&slow.state.imports, &slow.state.pages);
    let live = || imports.blocks.iter().map(|(_, slot)| slot).filter(|slot| slot.stamp != 0);
    let mirrors = || imports.mirrors.iter().filter(|(_, slot)| slot.bytes > 0);
    let mut uses = 0;
    for (mirror, slot) in mirrors() {
        let within = || live().filter(|import| import.mirror == mirror);
        ensure(within().count() == slot.imports as usize, "a mirror counts its imports")?;
        ensure(slot.imports > 0 || imports.has_leftovers, "an unused mirror is closed")?;
        for page in within().flat_map(|it| pages_of(it.start..it.reached, slot.page_size)) {
            ensure(pages.at(page, slot.page_size).is_some(), "imports have pages")?;
            uses += 1;
        }
    }
    let mut users = 0;
    for page in pages.slots().filter(|it| it.mapped && it.imported) {
        let mirrored = mirrors().any(|(_, slot)| slot.addresses().contains(&page.address));
        ensure(mirrored, "imported pages lie in mirrors")?;
        ensure(page.users > 0 || imports.has_leftovers, "an unused import is unmapped")?;
        users += u64::from(page.users);
    }
    ensure(users == uses, "imported pages count their users")
}
