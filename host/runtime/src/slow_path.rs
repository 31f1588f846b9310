//! Compiles the allocator's slow path here, once.
//!
//! The core is generic, so each crate that calls it would compile its own copy. But a generic
//! function that is never inlined is taken from a dependency that has it already.

use crate::{Allocator, Os, Request, Result, StreamId};
use std::hint::black_box;

macro_rules! instantiate {
    ($($method:ident)*) => {
        $(black_box(pagequilt::Allocator::<Os>::$method as *const ());)*
    };
}

/// Nothing calls this. It is public so that it is compiled, and the linker then drops it.
#[doc(hidden)]
#[inline(never)]
pub fn instantiate_slow_path(
    allocator: &Allocator,
    request: Request,
    stream: StreamId,
) -> Result<()> {
    instantiate! {
        supports begin_capture declare_capture end_capture abort_capture restore create_growable
        growable_span grow shrink record_growable_stream free_growable config stats
        reset_peak_stats reset_accumulated_stats pool_stats available lookup record_history check
        pause resume default_pool create_pool retain_pool release_pool begin_route end_route poll
        trim synchronize prewarm reconfigure set_floor set_limit grant_peer_access lease
        end_lease export export_page export_page_at begin_import import_status import_page
        release_import release_import_after create_stream register_stream retire_stream
        abandon_stream stream_handle
    }
    // These are inlined, and reach private functions that are not.
    let block = allocator.allocate_with(request)?;
    allocator.record_stream(&block, stream)?;
    allocator.free_address(block.address())?;
    allocator.free_on(allocator.block_at(block.address())?, stream)?;
    allocator.free(block)
}
