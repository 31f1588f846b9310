use super::UNKNOWN_HANDLES;
use crate::rig::{Held, Rig};
use crate::step::{OTHER_WORD, Step, Stop, WORD, refused};
use pagequilt::Address;
use pagequilt::hal::{OsHandle, PageFlags, PageHandle};
use pagequilt_hal_support::descriptor::receive;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};

cases! { "sharing":
    an_import_is_the_same_memory,
    a_descriptor_keeps_its_page_alive,
    only_exportable_pages_and_their_descriptors_are_taken(misuse),
}

/// An exported descriptor. It is ours to close only if the HAL proved that it gave it up.
type Descriptor = (OsHandle, Option<OwnedFd>);

/// A mapped page, and a descriptor for it.
fn exported(rig: &Rig, size: u64) -> Step<(Address, PageHandle, Descriptor)> {
    let (sharing, memory) = (rig.sharing()?, rig.virtual_memory()?);
    let page = rig.hold(memory.create_page(size, PageFlags::EXPORTABLE), Held::Page)?;
    let at = rig.place(rig.reserve(size)?, size, page)?;
    let descriptor @ (OsHandle(raw), _) = receive(|| sharing.export_page(page), |&it| it)?;
    ensure!(raw >= 0, "the descriptor is {raw}");
    Ok((at, page, descriptor))
}

/// Imports through a duplicate, as another process would, and closes that once access is granted.
fn imported(rig: &Rig, size: u64, (handle, owned): Descriptor) -> Step<Address> {
    let duplicate = owned.map(|original| original.try_clone()).transpose().map_err(Stop::fail)?;
    let received = duplicate.as_ref().map_or(handle, |it| OsHandle(it.as_raw_fd()));
    let page = rig.sharing()?.import_page(received, size);
    let page = rig.hold(page, Held::Page)?;
    rig.place(rig.reserve(size)?, size, page)
}

fn an_import_is_the_same_memory(rig: &Rig) -> Step {
    let (transfer, stream, size) = (rig.transfer()?, rig.stream()?, rig.granule()?);
    let (original, page, descriptor) = exported(rig, size)?;
    let import = imported(rig, size, descriptor)?;
    transfer.fill(stream, original, size, WORD)?;
    rig.expect_fill(stream, import, size, WORD)?;
    transfer.fill(stream, import, size, OTHER_WORD)?;
    rig.expect_fill(stream, original, size, OTHER_WORD)?;
    rig.give_back(Held::Mapping(original, size))?;
    rig.give_back(Held::Page(page))?;
    rig.expect_fill(stream, import, size, OTHER_WORD)
}

fn a_descriptor_keeps_its_page_alive(rig: &Rig) -> Step {
    let (transfer, stream, size) = (rig.transfer()?, rig.stream()?, rig.granule()?);
    let (original, page, descriptor) = exported(rig, size)?;
    transfer.fill(stream, original, size, WORD)?;
    rig.streams().synchronize_stream(stream)?;
    rig.give_back(Held::Mapping(original, size))?;
    rig.give_back(Held::Page(page))?;
    transfer.fill(stream, rig.place(original, size, rig.page(size)?)?, size, OTHER_WORD)?;
    rig.expect_fill(stream, imported(rig, size, descriptor)?, size, WORD)
}

fn only_exportable_pages_and_their_descriptors_are_taken(rig: &Rig) -> Step {
    let (sharing, size) = (rig.sharing()?, rig.granule()?);
    for page in UNKNOWN_HANDLES.map(PageHandle).into_iter().chain([rig.page(size)?]) {
        refused(sharing.export_page(page))?;
    }
    refused(sharing.import_page(OsHandle(-1), size))?;
    let no_page = File::open("/dev/null").map_err(Stop::fail)?;
    let import = sharing.import_page(OsHandle(no_page.as_raw_fd()), size);
    ensure!(import.is_err(), "/dev/null was imported");
    Ok(())
}
