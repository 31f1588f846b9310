use super::{FOREIGN, UNKNOWN_HANDLES, too_much};
use crate::rig::{Held, Rig};
use crate::step::{
    OTHER_WORD, Step, Stop, WORD, fails_with, memory_comes_and_goes, past, refused, skip_if,
};
use pagequilt::hal::{ErrorKind, PageFlags, PageHandle, Quirks};
use pagequilt::{Address, MIB};

cases! { "virtual_memory":
    reservations_are_aligned_and_apart,
    freed_addresses_can_be_reserved_again,
    addresses_in_use_cannot_be_reserved_again,
    pages_work_with_every_offered_flag,
    work_crosses_page_borders,
    contents_follow_a_page_to_its_new_address,
    a_page_moves_under_queued_work,
    contents_survive_a_loss_of_access,
    reachable_peers_can_be_granted_access,
    a_released_page_returns_to_the_device,
    running_out_is_an_error_that_passes,
    odd_sizes_and_foreign_ranges_are_refused(misuse),
    unknown_pages_are_refused(misuse),
    mappings_are_whole_and_do_not_overlap(misuse),
}

/// Two pages, side by side, in a reservation with room for four.
fn two_pages(rig: &Rig, size: u64) -> Step<(Address, [PageHandle; 2])> {
    let (base, pages) = (rig.reserve(4 * size)?, [rig.page(size)?, rig.page(size)?]);
    ensure!(pages[0] != pages[1] && !pages.contains(&PageHandle(0)), "got {pages:?}");
    rig.map(base, size, pages[0])?;
    rig.map(past(base, size), size, pages[1])?;
    rig.virtual_memory()?.grant_access(base, 2 * size, rig.own_device())?;
    Ok((base, pages))
}

fn reservations_are_aligned_and_apart(rig: &Rig) -> Step {
    let granule = rig.granule()?;
    let bytes = 3 * granule;
    let (first, second) = (rig.reserve(bytes)?, rig.reserve(bytes)?);
    ensure!((first.0 | second.0) % granule == 0, "{first} or {second} is not aligned");
    ensure!(first.0.abs_diff(second.0) >= bytes, "{first} and {second} overlap");
    Ok(())
}

/// Another thread of the process may take the addresses first, so one success in three is enough.
fn freed_addresses_can_be_reserved_again(rig: &Rig) -> Step {
    let (memory, stream, size) = (rig.virtual_memory()?, rig.stream()?, rig.granule()?);
    skip_if(!memory.can_reserve_at(), "addresses cannot be chosen")?;
    let bytes = 512 * size;
    for _ in 0..3 {
        let base = rig.reserve(bytes)?;
        rig.give_back(Held::Reservation(base, bytes))?;
        match memory.reserve_at(base, bytes) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => continue,
            result => rig.hold(result, |()| Held::Reservation(base, bytes))?,
        }
        let at = rig.place(past(base, size), size, rig.page(size)?)?;
        rig.transfer()?.fill(stream, at, size, WORD)?;
        return rig.expect_fill(stream, at, size, WORD);
    }
    Err(Stop::fail("the addresses were taken three times"))
}

fn addresses_in_use_cannot_be_reserved_again(rig: &Rig) -> Step {
    let (memory, size) = (rig.virtual_memory()?, rig.granule()?);
    let base = rig.reserve(2 * size)?;
    let kind =
        if memory.can_reserve_at() { ErrorKind::OutOfMemory } else { ErrorKind::Unsupported };
    for (at, bytes) in [(base, 2 * size), (past(base, size), size), (past(base, size), 2 * size)] {
        fails_with(kind, memory.reserve_at(at, bytes))?;
    }
    Ok(())
}

fn pages_work_with_every_offered_flag(rig: &Rig) -> Step {
    let (memory, stream, size) = (rig.virtual_memory()?, rig.stream()?, rig.granule()?);
    let offered = memory.offered_page_flags();
    let shares = rig.device.sharing().is_some();
    ensure!(shares || !offered.contains(PageFlags::EXPORTABLE), "pages cannot be exported");
    for flags in offered.iter().chain([offered]) {
        let page = rig.hold(memory.create_page(size, flags), Held::Page)?;
        let at = rig.place(rig.reserve(size)?, size, page)?;
        rig.transfer()?.fill(stream, at, size, WORD)?;
        rig.expect_fill(stream, at, size, WORD)?;
    }
    Ok(())
}

fn work_crosses_page_borders(rig: &Rig) -> Step {
    let (transfer, stream, size) = (rig.transfer()?, rig.stream()?, rig.granule()?);
    let (base, _) = two_pages(rig, size)?;
    let (astride, spare) = (past(base, size - 63), past(base, 1));
    transfer.fill(stream, base, 2 * size, OTHER_WORD)?;
    transfer.fill(stream, astride, 126, WORD)?;
    rig.expect_fill(stream, base, size - 63, OTHER_WORD)?;
    rig.expect_fill(stream, past(astride, 126), size - 63, OTHER_WORD)?;
    transfer.copy(stream, astride, spare, 126)?;
    rig.expect_fill(stream, spare, 126, WORD)?;
    transfer.write(stream, &[9; 126], astride)?;
    rig.expect_bytes(stream, astride, &[9; 126])
}

fn contents_follow_a_page_to_its_new_address(rig: &Rig) -> Step {
    let (transfer, stream, size) = (rig.transfer()?, rig.stream()?, 2 * rig.granule()?);
    let (first, pages) = two_pages(rig, size)?;
    let second = past(first, size);
    transfer.fill(stream, first, size, WORD)?;
    transfer.fill(stream, second, size, OTHER_WORD)?;
    rig.streams().synchronize_stream(stream)?;
    rig.give_back(Held::Mapping(first, size))?;
    rig.give_back(Held::Mapping(second, size))?;
    rig.expect_fill(stream, rig.place(first, size, pages[1])?, size, OTHER_WORD)?;
    rig.expect_fill(stream, rig.place(second, size, pages[0])?, size, WORD)
}

fn a_page_moves_under_queued_work(rig: &Rig) -> Step {
    skip_if(rig.device.quirks().contains(Quirks::NO_DOUBLE_MAP), "a page maps only once")?;
    let (transfer, stream, size) = (rig.transfer()?, rig.stream()?, rig.granule()?);
    let (old, [page, _]) = two_pages(rig, size)?;
    rig.lag(stream)?;
    transfer.fill(stream, old, size, WORD)?;
    let fence = rig.fence(stream)?;
    let new = rig.place(past(old, 3 * size), size, page)?;
    rig.lag(stream)?;
    transfer.fill(stream, new, size / 2, OTHER_WORD)?;
    rig.streams().wait_on_host(fence)?;
    rig.give_back(Held::Mapping(old, size))?;
    rig.expect_fill(stream, new, size / 2, OTHER_WORD)?;
    rig.expect_fill(stream, past(new, size / 2), size / 2, WORD)
}

fn contents_survive_a_loss_of_access(rig: &Rig) -> Step {
    let (memory, stream, size) = (rig.virtual_memory()?, rig.stream()?, rig.granule()?);
    let (base, _) = two_pages(rig, size)?;
    rig.transfer()?.fill(stream, base, 2 * size, WORD)?;
    rig.streams().synchronize_stream(stream)?;
    memory.revoke_access(base, 2 * size, rig.own_device())?;
    memory.grant_access(base, 2 * size, rig.own_device())?;
    rig.expect_fill(stream, base, 2 * size, WORD)
}

fn reachable_peers_can_be_granted_access(rig: &Rig) -> Step {
    let (memory, stream, size) = (rig.virtual_memory()?, rig.stream()?, rig.granule()?);
    let peers = memory.reachable_peers()?;
    ensure!(peers.0 & rig.own_device().0 == 0, "the device is its own peer");
    let (base, _) = two_pages(rig, size)?;
    if peers.0 != 0 {
        memory.grant_access(base, 2 * size, peers)?;
        memory.revoke_access(base, 2 * size, peers)?;
    }
    rig.transfer()?.fill(stream, base, size, WORD)?;
    rig.expect_fill(stream, base, size, WORD)
}

fn a_released_page_returns_to_the_device(rig: &Rig) -> Step {
    let quirks = rig.device.quirks();
    skip_if(quirks.contains(Quirks::RELEASE_LEAKS), "the driver keeps released pages")?;
    skip_if(rig.granule()? > 64 * MIB, "pages are too large")?;
    let take = |bytes| {
        let (base, page) = (rig.reserve(bytes)?, rig.page(bytes)?);
        Ok((rig.place(base, bytes, page)?, page))
    };
    memory_comes_and_goes(rig, take, |(base, page), bytes| {
        rig.give_back(Held::Mapping(base, bytes))?;
        rig.give_back(Held::Page(page))?;
        if quirks.contains(Quirks::RELEASE_NEEDS_UNRESERVE) {
            rig.give_back(Held::Reservation(base, bytes))?;
        }
        Ok(())
    })
}

fn running_out_is_an_error_that_passes(rig: &Rig) -> Step {
    let (memory, granule) = (rig.virtual_memory()?, rig.granule()?);
    let largest = granule.wrapping_neg();
    for bytes in [too_much(rig), largest] {
        fails_with(ErrorKind::OutOfMemory, memory.create_page(bytes, PageFlags::empty()))?;
    }
    fails_with(ErrorKind::OutOfMemory, memory.reserve(1 << 62))?;
    two_pages(rig, granule).map(drop)
}

fn odd_sizes_and_foreign_ranges_are_refused(rig: &Rig) -> Step {
    let (memory, size) = (rig.virtual_memory()?, rig.granule()?);
    for bytes in [0, size + 1, u64::MAX] {
        refused(memory.reserve(bytes))?;
        refused(memory.create_page(bytes, PageFlags::empty()))?;
    }
    let (base, page) = (rig.reserve(2 * size)?, rig.page(size)?);
    for at in [FOREIGN, past(base, 1), past(base, 2 * size), Address(size.wrapping_neg())] {
        refused(memory.map(at, size, page))?;
        refused(memory.grant_access(at, size, rig.own_device()))?;
        refused(memory.revoke_access(at, size, rig.own_device()))?;
        refused(memory.unmap(at, size))?;
        refused(memory.unreserve(at, 2 * size))?;
    }
    refused(memory.unreserve(base, size))?;
    refused(memory.unreserve(past(base, size), size))?;
    rig.give_back(Held::Reservation(base, 2 * size))?;
    refused(memory.unreserve(base, 2 * size))?;
    refused(memory.map(base, size, page))
}

fn unknown_pages_are_refused(rig: &Rig) -> Step {
    let (memory, size) = (rig.virtual_memory()?, rig.granule()?);
    let (base, stale) = (rig.reserve(size)?, rig.page(size)?);
    rig.give_back(Held::Page(stale))?;
    for page in UNKNOWN_HANDLES.map(PageHandle).into_iter().chain([stale]) {
        refused(memory.map(base, size, page))?;
        refused(memory.release_page(page))?;
    }
    Ok(())
}

fn mappings_are_whole_and_do_not_overlap(rig: &Rig) -> Step {
    let (memory, stream, half) = (rig.virtual_memory()?, rig.stream()?, rig.granule()?);
    let size = 2 * half;
    let ((base, [mapped, _]), spare) = (two_pages(rig, size)?, rig.page(size)?);
    let hole = past(base, 2 * size);
    rig.transfer()?.fill(stream, base, 2 * size, WORD)?;
    rig.streams().synchronize_stream(stream)?;
    for (at, bytes) in [(base, size), (past(base, 3 * half), size), (hole, half), (hole, 2 * size)]
    {
        refused(memory.map(at, bytes, spare))?;
    }
    for (at, bytes) in [(base, half), (past(base, half), size), (base, 3 * size)] {
        refused(memory.grant_access(at, bytes, rig.own_device()))?;
        refused(memory.revoke_access(at, bytes, rig.own_device()))?;
    }
    for (at, bytes) in [(base, half), (base, 2 * size), (hole, size)] {
        refused(memory.unmap(at, bytes))?;
    }
    refused(memory.release_page(mapped))?;
    refused(memory.unreserve(base, 4 * size))?;
    rig.expect_fill(stream, base, 2 * size, WORD)
}
