//! Windows: stretches of free blocks and holes side by side, where a miss could go.

use super::{BlockIx, Need, State, View};
use crate::platform::Storage;
use crate::table::getters;
use core::ops::Range;

/// Addresses that one request may have, once their holes are filled.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    /// The block that covers `start`.
    first: BlockIx,
    start: u64,
    /// The pages that must be mapped.
    unmapped: u64,
    /// Those, and the idle pages that it uses where they are.
    pages: u64,
}

impl Window {
    getters!(first: BlockIx, start: u64, unmapped: u64, pages: u64);

    /// The window that starts where `first` does, or as soon after as the alignment allows.
    pub fn starting_with<S: Storage>(
        view: View<'_, S>,
        first: BlockIx,
        need: &Need,
    ) -> Option<Self> {
        let start = view[first].address().checked_next_multiple_of(need.alignment)?;
        let first = (view.arena().rightwards(first).take_while(|&it| is_open(view, it, need)))
            .find(|&block| view[block].contains(start))?;
        Self::at(view, first, start, need)
    }

    /// The window that ends where `last` does, or as soon before as the alignment allows.
    pub(crate) fn ending_with<S: Storage>(
        view: View<'_, S>,
        last: BlockIx,
        need: &Need,
    ) -> Option<Self> {
        let start = view[last].end().checked_sub(need.size)? & !(need.alignment - 1);
        let first = (view.arena().leftwards(last).take_while(|&it| is_open(view, it, need)))
            .find(|&block| view[block].contains(start))?;
        Self::at(view, first, start, need)
    }

    /// `None` unless the request may have all the addresses from `start`, which is in `first`.
    pub(super) fn at<S: Storage>(
        view: View<'_, S>,
        first: BlockIx,
        start: u64,
        need: &Need,
    ) -> Option<Self> {
        let end = start.checked_add(need.size)?;
        let mut window = Self { first, start, unmapped: 0, pages: 0 };
        for block in view.arena().rightwards(first).take_while(|&it| is_open(view, it, need)) {
            let pages = whole_pages_touched(view, block, start..end);
            window.pages += pages;
            if view[block].state() == State::Hole {
                window.unmapped += pages;
            }
            if view[block].end() >= end {
                return Some(window);
            }
        }
        None
    }

    /// How many of a free block's whole pages the window uses.
    pub(crate) fn pages_used_of<S: Storage>(
        &self,
        view: View<'_, S>,
        block: BlockIx,
        need: &Need,
    ) -> u64 {
        let range = self.start..self.start + need.size;
        let overlaps = range.start < view[block].end() && view[block].address() < range.end;
        if overlaps { whole_pages_touched(view, block, range) } else { 0 }
    }

    /// Whether a block is free, and on a list that the request may take from.
    pub(crate) fn is_free_for<S: Storage>(view: View<'_, S>, block: BlockIx, need: &Need) -> bool {
        view[block].state() == State::Free && need.sources(view).contains(&view[block].list())
    }
}

fn is_open<S: Storage>(view: View<'_, S>, block: BlockIx, need: &Need) -> bool {
    let is_hole =
        view[block].state() == State::Hole && view[block].list() == view[need.zone].holes();
    is_hole || Window::is_free_for(view, block, need)
}

fn whole_pages_touched<S: Storage>(view: View<'_, S>, block: BlockIx, range: Range<u64>) -> u64 {
    let region = &view[view[block].region()];
    if region.is_segment() {
        return 0;
    }
    let whole = view.whole_pages(block);
    let from = region.page_floor(range.start).max(whole.start);
    region.page_ceiling(range.end).min(whole.end).saturating_sub(from) / region.page_size()
}
