//! Keeping one of several busy streams from hoarding.
//!
//! What a busy stream frees is its own until it catches up. If it takes a common block whenever
//! none of its own fits, it ends up owning several times what it needs, and the others must grow.
//! So while streams compete, one that has idle pages moves those first.

use super::shelves::ShelfIx;
use super::{Heap, Need, StreamIx};
use crate::platform::Storage;

/// Streams compete if one grows while others have this share of the peak idle, but unfinished.
const UNFINISHED_SHARE: u64 = 8;

/// A stream with less idle than the request, and than this share of the peak, is not hoarding.
const WORTH_MOVING_SHARE: u64 = 32;

/// They have stopped after this many misses in a row at which no other stream was behind.
const CALM_MISSES: u32 = 256;

/// Enough of a shelf's largest blocks to tell roughly how much it holds.
const BLOCKS_COUNTED: usize = 64;

impl<S: Storage> Heap<S> {
    fn idle_page_bytes(&self, shelf: ShelfIx) -> u64 {
        let pages =
            self.largest_first(shelf).take(BLOCKS_COUNTED).map(|block| self.whole_pages(block));
        pages.map(|pages| pages.end - pages.start).sum()
    }

    /// Called at a miss that needs pages, once finished blocks have been taken in.
    pub(crate) fn gauge_contention(&mut self, need: &Need) {
        let others = self.shelves_of(need.zone).filter(|&shelf| {
            let owner = self.shelves[shelf].owner;
            owner != need.stream && owner != StreamIx::NIL && self.streams[owner].is_behind()
        });
        let unfinished: u64 = others.map(|shelf| self.idle_page_bytes(shelf)).sum();
        let must_grow = self.tally.reserved() + need.size > self.growth_bound(need.size);
        self.contention =
            match must_grow && unfinished > self.tally.live.highest_use() / UNFINISHED_SHARE {
                true => CALM_MISSES,
                false => self.contention.saturating_sub(u32::from(unfinished == 0)),
            };
    }

    /// The shelves that may serve a request, the stream's own first.
    pub(crate) fn sources(&self, need: &Need) -> [ShelfIx; 2] {
        [need.home, if need.own_only { ShelfIx::NIL } else { self.shelves[need.home].common }]
    }

    /// Whether a request should use its stream's idle pages first, and common ones only for the rest.
    pub(crate) fn has_enough_of_its_own(&self, need: &Need) -> bool {
        let page_size = self.zones[need.zone].page_size;
        let worth_moving = need.size.min(self.tally.live.highest_use() / WORTH_MOVING_SHARE);
        self.contention > 0
            && self.pools[need.pool].lends_pages()
            && self.policy.double_maps()
            && self.unmaps_freely()
            && self.idle_page_bytes(need.home) >= worth_moving.max(page_size)
    }
}
