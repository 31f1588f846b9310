//! Choosing a free block after a spill, when each stranded byte puts another on the host.
//!
//! A spike takes every idle page, and leaves its survivors' pages as short runs between holes. The
//! closest fit would put later blocks on those runs one by one, each with a page's end to strand.

use crate::config::CrossStream;
use crate::heap::{BlockIx, Need, View, spill};
use crate::platform::Storage;
use crate::tuning::{LONG_RUN_IN_PAGES, PACKED_FITS_TRIED};

/// The smallest free block that follows another block, fits exactly, or has room for many more.
/// `None` leaves the choice to the closest fit.
pub(crate) fn packed_block<S: Storage>(view: View<'_, S>, need: &Need) -> Option<BlockIx> {
    let page_size = view[need.zone].page_size();
    // When host pages go depends on the time, which must decide no address under `Never`.
    let applies = spill::watches_clock(view)
        && page_size > view.settings().small_page()
        && view[need.pool].lends_pages()
        && view.settings().cross_stream() != CrossStream::Never;
    if !applies {
        return None;
    }
    let is_packed = |&block: &BlockIx| {
        let [before, _] = view[block].neighbours();
        view[block].size().checked_sub(need.size).is_some_and(|spare| {
            view[before].state().is_backed()
                || spare == 0
                || spare >= LONG_RUN_IN_PAGES * page_size
                || view.whole_page_bytes(block) == 0
        })
    };
    (need.sources(view).into_iter())
        .flat_map(|list| view.arena().smallest_first(list, need.size).take(PACKED_FITS_TRIED))
        .find(is_packed)
}
