//! One page of the block's own size, in a region of its own, for libraries that register buffers.

use super::attempt::{Attempt, Growth};
use super::paged::{self, Place};
use crate::Result;
use crate::heap::Need;
use crate::pages::release;
use crate::platform::Platform;
use crate::slow_path::{SlowPath, is_out_of_memory};

/// `gap` bytes after the page stay unmapped.
pub(super) fn grow<P: Platform>(
    slow: &mut SlowPath<'_, P>,
    need: &Need,
    attempt: &mut Attempt,
    gap: u64,
) -> Result<Growth> {
    let (step, room) = slow.decide(|heap, policy| {
        (heap.settings().small_page(), attempt.room_in_pool(heap.view(), policy, need))
    });
    let size = need.size.next_multiple_of(step.max(need.alignment));
    if size > room {
        return Ok(Growth::Short(size - room));
    }
    let region = paged::reserve(slow, need, size, size..=size, gap)
        .inspect_err(|error| attempt.out_of_addresses = is_out_of_memory(error))?;
    let growth = paged::fill(slow, Place::In(region), &Need { size, ..*need }, attempt);
    if !matches!(growth, Ok(Some(Growth::Claimed(_)))) {
        let _ = release::unreserve_if_empty(slow, region);
    }
    Ok(growth?.unwrap_or(Growth::Short(size)))
}
