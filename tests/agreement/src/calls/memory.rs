use crate::twins::{GRANULE, Held, Twins, held, retire};
use pagequilt::Address;
use pagequilt::hal::{Device, DeviceSet, PageFlags, VirtualMemory};
use pagequilt_hal_support::descriptor::receive;

const ODD_SIZES: [u64; 5] = [0, 1, GRANULE + 4096, 1 << 62, u64::MAX];

fn pages(device: &dyn Device) -> &dyn VirtualMemory {
    device.virtual_memory().unwrap()
}

/// The size of something, or one that is slightly wrong.
fn size_of<T>(twins: &mut Twins<'_>, held: &Held<T>) -> u64 {
    twins.mostly(held.bytes, &[0, held.bytes / 2, held.bytes + GRANULE, u64::MAX])
}

pub(super) fn describe(twins: &mut Twins<'_>) -> Option<()> {
    let gpu = twins.gpu();
    let [mock, real] = twins.call(gpu, "describe", (), |it, _| {
        let memory = pages(it);
        let has = [it.sharing().is_some(), it.device_fences().is_some(), memory.can_reserve_at()];
        Ok((has, it.quirks(), memory.offered_page_flags(), memory.reachable_peers()?))
    })?;
    twins.agree(mock, real);
    Some(())
}

pub(super) fn reserve(twins: &mut Twins<'_>) -> Option<()> {
    let (gpu, granules) = (twins.gpu(), twins.pick(&[4, 1, 8]));
    let bytes = twins.mostly(granules * GRANULE, &ODD_SIZES);
    let made = twins.call(gpu, "reserve", bytes, |it, _| pages(it).reserve(bytes))?;
    twins.areas.push(held(gpu, made, bytes));
    Some(())
}

/// Where a reservation is, or was: an allocation's address is aligned only by chance.
pub(super) fn reserve_at(twins: &mut Twins<'_>) -> Option<()> {
    let area = twins.area().filter(|area| area.bytes.is_multiple_of(GRANULE))?;
    reserve_again(twins, area)
}

fn reserve_again(twins: &mut Twins<'_>, area: Held<Address>) -> Option<()> {
    let (gpu, offset) = (twins.gpu(), twins.mostly(0, &[4096]));
    let (at, bytes) =
        (area.twin.map(|at| Address(at.0 + offset)), twins.mostly(area.bytes, &[0, 1]));
    let reserve_at = |it, side: usize| pages(it).reserve_at(at[side], bytes);
    twins.call(gpu, "reserve_at", (at, bytes), reserve_at)?;
    twins.areas.push(held(gpu, at, bytes));
    Some(())
}

pub(super) fn create_page(twins: &mut Twins<'_>) -> Option<()> {
    let (gpu, granules) = (twins.gpu(), twins.pick(&[1, 1, 2]));
    let bytes = twins.mostly(granules * GRANULE, &ODD_SIZES);
    let bits = twins.pick(&[0, 0, 1, 1, 2, 3]);
    let flags = PageFlags::from_bits_retain(twins.mostly(bits, &[0x80]));
    let create = |it, _| pages(it).create_page(bytes, flags);
    let made = twins.call(gpu, "create_page", (bytes, flags), create)?;
    twins.pages.push(held(gpu, made, bytes));
    Some(())
}

/// Mostly grants access too, or little work would be accepted.
pub(super) fn map(twins: &mut Twins<'_>) -> Option<()> {
    let area = twins.area()?;
    let (gpu, page) = (twins.caller(&area), twins.one_of(|twins| &twins.pages, Some(area.gpu))?);
    let (granules, bytes) = (twins.pick(&[0, 1, 2, 3, 7]), size_of(twins, &page));
    let offset = (granules * GRANULE + twins.mostly(0, &[4096])) % area.bytes;
    let at = area.twin.map(|base| Address(base.0 + offset));
    let map = |it, side: usize| pages(it).map(at[side], bytes, page.twin[side]);
    twins.call(gpu, "map", (at, bytes, page), map)?;
    twins.mappings.push(held(gpu, at, bytes));
    // On ROCm a teardown cannot tell whether an import that never had access is really mapped.
    let rarest = if twins.imported.contains(&page.twin[0]) { 0b11 } else { 0 };
    let devices = DeviceSet(twins.pick(&[1 << gpu, 1 << gpu, 0b11, rarest]));
    let grant = |it, side: usize| pages(it).grant_access(at[side], bytes, devices);
    twins.call(gpu, "grant_access", (at, bytes, devices), grant)?;
    Some(())
}

pub(super) fn change_access(twins: &mut Twins<'_>) -> Option<()> {
    let mapping = twins.mapping()?;
    let (gpu, bytes, at) = (twins.caller(&mapping), size_of(twins, &mapping), mapping.twin);
    let devices = DeviceSet(twins.pick(&[0b01, 0b10, 0b11, 0, 0b111, 1 << 63]));
    if twins.pick(&[true, false]) {
        let grant = |it, side: usize| pages(it).grant_access(at[side], bytes, devices);
        twins.call(gpu, "grant_access", (at, bytes, devices), grant)?;
    } else {
        let revoke = |it, side: usize| pages(it).revoke_access(at[side], bytes, devices);
        twins.call(gpu, "revoke_access", (at, bytes, devices), revoke)?;
    }
    Some(())
}

pub(super) fn unmap(twins: &mut Twins<'_>) -> Option<()> {
    let mapping = twins.mapping()?;
    let (gpu, bytes, at) = (twins.caller(&mapping), size_of(twins, &mapping), mapping.twin);
    twins.call(gpu, "unmap", (at, bytes), |it, side| pages(it).unmap(at[side], bytes))?;
    retire(&mut twins.mappings, at);
    Some(())
}

pub(super) fn release_page(twins: &mut Twins<'_>) -> Option<()> {
    let page = twins.one_of(|twins| &twins.pages, None)?;
    let gpu = twins.caller(&page);
    twins.call(gpu, "release_page", page, |it, side| pages(it).release_page(page.twin[side]))?;
    retire(&mut twins.pages, page.twin);
    Some(())
}

pub(super) fn export_and_import(twins: &mut Twins<'_>) -> Option<()> {
    let page = twins.one_of(|twins| &twins.pages, None)?;
    let (exporter, importer) = (twins.caller(&page), twins.gpu());
    twins.mocks[exporter].sharing()?;
    let exported = twins.call(exporter, "export_page", page, |it, side| {
        receive(|| it.sharing().unwrap().export_page(page.twin[side]), |&handle| handle)
    })?;
    let [mock, real] = exported.map(|(handle, owned)| {
        twins.descriptors.push(owned.expect("the descriptor was handed over"));
        handle
    });
    // Each side's descriptor names no page on the other.
    let descriptors = twins.mostly([mock, real], &[[real, mock]]);
    let bytes = twins.mostly(page.bytes, &[0, 1]);
    let made = twins.call(importer, "import_page", (descriptors, bytes), |it, side| {
        it.sharing().unwrap().import_page(descriptors[side], bytes)
    })?;
    twins.imported.push(made[0]);
    twins.pages.push(held(importer, made, bytes));
    Some(())
}

/// Never whole granules, which marks an area as a reservation.
fn allocation_size(twins: &mut Twins<'_>) -> u64 {
    let bytes = twins.pick(&[4096, 1, 1001, GRANULE + 256]);
    twins.mostly(bytes, &[0, 1 << 50, u64::MAX])
}

pub(super) fn allocate(twins: &mut Twins<'_>) -> Option<()> {
    let (gpu, bytes) = (twins.gpu(), allocation_size(twins));
    let made =
        twins.call(gpu, "allocate", bytes, |it, _| it.plain_memory().unwrap().allocate(bytes))?;
    twins.areas.push(held(gpu, made, bytes));
    Some(())
}

pub(super) fn allocate_on(twins: &mut Twins<'_>) -> Option<()> {
    let stream = twins.stream(None)?;
    let (gpu, bytes) = (twins.caller(&stream), allocation_size(twins));
    let made = twins.call(gpu, "allocate_on", (stream, bytes), |it, side| {
        it.ordered_memory().unwrap().allocate_on(stream.twin[side], bytes)
    })?;
    twins.areas.push(held(gpu, made, bytes));
    super::work::wait_for(twins, stream)
}

/// By any of the three calls, whichever made it. The traits forbid a plain free during a capture.
pub(super) fn give_an_area_back(twins: &mut Twins<'_>) -> Option<()> {
    let area = twins.area()?;
    let (gpu, bytes, at) = (twins.caller(&area), size_of(twins, &area), area.twin);
    let is_reservation = area.bytes.is_multiple_of(GRANULE);
    if twins.mostly(is_reservation, &[!is_reservation]) {
        twins
            .call(gpu, "unreserve", (at, bytes), |it, side| pages(it).unreserve(at[side], bytes))?;
    } else if twins.pick(&[true, false]) && twins.capturing.is_empty() {
        twins.call(gpu, "free", (at, bytes), |it, side| {
            it.plain_memory().unwrap().free(at[side], bytes)
        })?;
    } else {
        let stream = twins.stream(Some(gpu))?;
        twins.call(gpu, "free_on", (stream, at, bytes), |it, side| {
            it.ordered_memory().unwrap().free_on(stream.twin[side], at[side], bytes)
        })?;
        super::work::wait_for(twins, stream);
    }
    retire(&mut twins.areas, at);
    (is_reservation && twins.pick(&[false, true])).then(|| reserve_again(twins, area))?
}

pub(super) fn allocate_host(twins: &mut Twins<'_>) -> Option<()> {
    let (gpu, bytes) = (twins.gpu(), twins.mostly(4096, &[0, 1, 1 << 50, u64::MAX]));
    let made = twins.call(gpu, "allocate_host", bytes, |it, _| {
        it.host_memory().unwrap().allocate_host(bytes)
    })?;
    twins.host_buffers.push(held(gpu, made, bytes));
    Some(())
}

pub(super) fn free_host(twins: &mut Twins<'_>) -> Option<()> {
    let buffer = twins.one_of(|twins| &twins.host_buffers, None)?;
    let gpu = twins.caller(&buffer);
    twins.call(gpu, "free_host", buffer, |it, side| {
        it.host_memory().unwrap().free_host(buffer.twin[side])
    })?;
    retire(&mut twins.host_buffers, buffer.twin);
    Some(())
}
