//! Putting a device page in a host page's place, once it holds a copy of the contents.
//!
//! An address takes one mapping, so for a moment it has none. If the driver then refuses the new
//! one, the [`Swap`] stays open, with the contents safe in its page, until a later try ends it.

use super::mapping::{Source, forget, map_run, page_spec, unmap};
use crate::heap::{BlockIx, ZoneIx, claim, pause, regions, spill};
use crate::platform::Platform;
use crate::slow_path::{MappingIx, Role, SlowPath, Swap, twice};
use crate::{Address, Error, Result};

/// A host page under a block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SpilledPage {
    mapping: MappingIx,
    pub(crate) zone: ZoneIx,
    pub(crate) address: u64,
    pub(crate) bytes: u64,
}

/// Marks the host pages that are in use. Those of later spills may be touched, and so must stay.
pub(crate) fn begin<P: Platform>(slow: &mut SlowPath<'_, P>) -> Result<()> {
    slow.heap(spill::begin_unspill)?;
    slow.state.pages.mark_host_pages_in_use();
    Ok(())
}

/// How far an unspill has got. It takes each run of host pages from its low end, so that a block's
/// host pages stay after its device pages.
#[derive(Debug, Default)]
pub(crate) struct Cursor {
    next_slot: u32,
    last: Option<SpilledPage>,
}

impl Cursor {
    /// The next marked page that starts a run, in a pool that can take pages now.
    pub(crate) fn advance<P: Platform>(&mut self, slow: &SlowPath<'_, P>) -> Option<SpilledPage> {
        let (pages, from) = (&slow.state.pages, self.next_slot);
        let following = self.last.and_then(|last| pages.at(last.address + last.bytes, last.bytes));
        self.last = following.and_then(|mapping| if_next_in_run(slow, mapping)).or_else(|| {
            (pages.indices().skip_while(|at| at.0 < from))
                .inspect(|at| self.next_slot = at.0 + 1)
                .find_map(|mapping| if_next_in_run(slow, mapping))
        });
        self.last
    }
}

fn if_next_in_run<P: Platform>(slow: &SlowPath<'_, P>, mapping: MappingIx) -> Option<SpilledPage> {
    let pages = &slow.state.pages;
    let (address, bytes) =
        pages[mapping].marked.then(|| (pages[mapping].address, pages[mapping].bytes))?;
    let before = pages.at(address.saturating_sub(bytes), bytes).map(|at| &pages[at]);
    let follows_host = before.is_some_and(|it| it.on_host && it.role == Role::Open);
    slow.view(|view| {
        let region = &view[view.pools().region_around(address)?];
        let may_go = (!follows_host || address == region.start())
            && !view.arena().is_stale_at(address)
            && view.pools().pool_of(region.zone()).lends_pages();
        may_go.then_some(SpilledPage { mapping, zone: region.zone(), address, bytes })
    })
}

/// Gives `page`'s address the page of a claimed staging block. The claim ends either way.
pub(crate) fn replace<P: Platform>(
    slow: &mut SlowPath<'_, P>,
    page: SpilledPage,
    staging: BlockIx,
) -> Result<()> {
    let (from, ends) = slow.heap(|heap| {
        let ends = match heap.view().may_unmap() {
            true => spill::claim_ends(heap, page.zone, page.address..page.address + page.bytes),
            false => Err(Error::Capturing),
        };
        (heap[staging].address(), ends)
    });
    let ends = ends.inspect_err(|_| slow.heap(|heap| claim::unclaim(heap, staging)))?;
    let copy = slow.state.pages.at(from, page.bytes).ok_or(Error::UnknownAddress(Address(from)));
    let copy = copy.and_then(|copy| unmap(slow, copy).map(|()| copy)).inspect_err(|_| {
        slow.heap(|heap| {
            claim::unclaim(heap, staging);
            pause::unclaim_all(heap, ends);
        })
    })?;
    if let Err(error) = unmap(slow, page.mapping) {
        let _ = forget(slow, copy);
        slow.heap(|heap| {
            regions::detach_pages(heap, staging);
            pause::unclaim_all(heap, ends);
        });
        return Err(error);
    }
    slow.heap(|heap| spill::note_replaced(heap, staging));
    slow.state.pages.set_role(copy, Role::Swapping);
    slow.state.swap = Some(Swap { page: copy, zone: page.zone, address: page.address, ends });
    twice(|| finish_swap(slow))
}

fn finish_swap<P: Platform>(slow: &mut SlowPath<'_, P>) -> Result<()> {
    let Some(Swap { page, zone, address, ends }) = slow.state.swap else { return Ok(()) };
    let spec = page_spec(slow, zone, slow.state.pages[page].bytes);
    map_run(slow, address..address + spec.bytes, &spec, |_, _| Source::Unmapped(page))?;
    slow.state.swap = None;
    slow.heap(|heap| spill::share_ends(heap, ends));
    Ok(())
}

/// Undoes [`begin`], unless a swap or a copy is unfinished.
pub(crate) fn end<P: Platform>(slow: &mut SlowPath<'_, P>) {
    let (pages, has_ended) = (&slow.state.pages, !is_unfinished(slow));
    let ends = slow.state.swap.map_or(BlockIx::NIL, |swap| swap.ends);
    slow.heap(|heap| {
        let claimed = heap.arena().chain(ends).chain(slow.state.unfinished_copy);
        let stuck = claimed.map(|block| heap[block].size()).sum();
        heap.spill_mut().set_stuck(stuck);
        if has_ended {
            spill::end_unspill(heap, |at, bytes| pages.is_on_host(at, bytes));
        }
    });
}

fn is_unfinished<P: Platform>(slow: &SlowPath<'_, P>) -> bool {
    slow.state.swap.is_some() || slow.state.unfinished_copy.is_some()
}

/// Goes on with what a failure left unfinished, without waiting.
pub(crate) fn recover<P: Platform>(slow: &mut SlowPath<'_, P>) -> Result<()> {
    if !is_unfinished(slow) {
        return Ok(());
    }
    if let (Some(staging), Some(stream)) = (slow.state.unfinished_copy, slow.state.service_stream)
        && slow.checked(slow.streams().is_idle(stream))?
    {
        slow.state.unfinished_copy = None;
        slow.heap(|heap| claim::unclaim(heap, staging));
    }
    finish_swap(slow)?;
    end(slow);
    Ok(())
}
