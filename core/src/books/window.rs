//! Choosing where a miss goes: a stretch of free blocks and holes side by side.

use super::{BlockIx, Heap, Need, State};
use crate::platform::Storage;
use core::ops::Range;

/// How many holes, and how many free blocks of a shelf, are tried, largest first. Real jobs have
/// fewer, and the largest hole is always among them.
const HOLES_TRIED: usize = 256;
const FREE_TRIED: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goal {
    /// Saves driver calls.
    FewestMappings,
    /// Saves memory, by using the ends of pages that are partly in use.
    FewestPages,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    /// The block that covers `start`.
    pub(crate) first: BlockIx,
    pub(crate) start: u64,
    /// The pages that must be mapped.
    pub(crate) unmapped: u64,
    /// Those, and the idle pages that it uses where they are.
    pages: u64,
}

impl<S: Storage> Heap<S> {
    fn is_free_for(&self, block: BlockIx, need: &Need) -> bool {
        let slot = &self.blocks[block];
        slot.state == State::Free && self.sources(need).contains(&slot.shelf)
    }

    pub(crate) fn choose_window(&self, need: &Need, goal: Goal) -> Option<Window> {
        // The far end of the free blocks that touch `block` on one side.
        let free = |&block: &BlockIx| self.is_free_for(block, need);
        let left_end =
            |block| self.leftwards(block).skip(1).take_while(free).last().unwrap_or(block);
        let right_end =
            |block| self.rightwards(block).skip(1).take_while(free).last().unwrap_or(block);

        let zone = &self.zones[need.zone];
        let backed = self
            .sources(need)
            .into_iter()
            .flat_map(|shelf| self.largest_first(shelf).take(FREE_TRIED))
            .filter_map(|block| self.window_from(left_end(block), need));
        let holes = self.largest_first(zone.holes).take(HOLES_TRIED).flat_map(|hole| {
            [self.window_until(right_end(hole), need), self.window_from(left_end(hole), need)]
        });
        // On a tie the later wins: a smaller hole, which keeps the addresses in use compact.
        let cost = |window: &Window| match goal {
            Goal::FewestMappings => (window.unmapped, window.pages),
            Goal::FewestPages => (window.pages, window.unmapped),
        };
        (backed.chain(holes.flatten()))
            .reduce(|best, window| if cost(&window) <= cost(&best) { window } else { best })
    }

    /// The window that starts where `first` does, or as soon after as the alignment allows.
    pub(crate) fn window_from(&self, first: BlockIx, need: &Need) -> Option<Window> {
        let start = self.blocks[first].address.checked_next_multiple_of(need.alignment)?;
        let first = (self.rightwards(first).take_while(|&block| self.is_open(block, need)))
            .find(|&block| self.blocks[block].contains(start))?;
        self.window_at(first, start, need)
    }

    /// The window that ends where `last` does, or as soon before as the alignment allows.
    fn window_until(&self, last: BlockIx, need: &Need) -> Option<Window> {
        if self.blocks[last].state == State::Hole {
            return None;
        }
        let start = self.blocks[last].end().checked_sub(need.size)? & !(need.alignment - 1);
        let first = (self.leftwards(last).take_while(|&block| self.is_open(block, need)))
            .find(|&block| self.blocks[block].contains(start))?;
        self.window_at(first, start, need)
    }

    fn is_open(&self, block: BlockIx, need: &Need) -> bool {
        self.blocks[block].state == State::Hole || self.is_free_for(block, need)
    }

    /// How many of a block's whole pages `range` touches.
    pub(crate) fn whole_pages_within(&self, block: BlockIx, range: Range<u64>) -> u64 {
        let region = &self.regions[self.blocks[block].region];
        if region.page_size == 0 {
            return 0;
        }
        let idle = self.whole_pages(block);
        let from = region.page_floor(range.start).max(idle.start);
        region.page_ceiling(range.end).min(idle.end).saturating_sub(from) / region.page_size
    }

    pub(crate) fn window_at(&self, first: BlockIx, start: u64, need: &Need) -> Option<Window> {
        let end = start.checked_add(need.size)?;
        let mut window = Window { first, start, unmapped: 0, pages: 0 };
        for block in self.rightwards(first).take_while(|&block| self.is_open(block, need)) {
            let slot = &self.blocks[block];
            let pages = self.whole_pages_within(block, start..end);
            window.pages += pages;
            window.unmapped += if slot.state == State::Hole { pages } else { 0 };
            if slot.end() >= end {
                return Some(window);
            }
        }
        None
    }
}
