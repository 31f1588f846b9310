//! Growth by whole segments: the driver's plain allocation, or the embedder's own. A fixed arena is
//! one segment that never grows.

use super::attempt::{Attempt, CustomSegment, Growth};
use crate::hal::Device;
use crate::heap::claim::{Claim, Claimed, Donors, Terms};
use crate::heap::{BlockIx, Heap, Kind, Need, StreamIx, View, need, regions};
use crate::platform::{Platform, Storage};
use crate::policy::{self, Goal, Policy};
use crate::slow_path::{SlowPath, is_out_of_memory};
use crate::{Address, Error, Feature, Result, TableName, Wait, fences};

/// Block slots for a new segment, and for cutting a request out of it.
const SEGMENT_SLOTS: u64 = 3;

enum Size {
    Take(u64),
    Short(u64),
}

pub(super) fn grow<P: Platform>(
    slow: &mut SlowPath<'_, P>,
    need: &Need,
    attempt: &mut Attempt,
) -> Result<Growth> {
    if let Some(block) = slow.decide(|heap, policy| claim_across_owners(heap, policy, need))? {
        return Ok(Growth::Claimed(block));
    }
    loop {
        let bytes = match slow.decide(|heap, policy| size(heap.view(), policy, need, attempt))? {
            Size::Take(bytes) => bytes,
            Size::Short(bytes) => return Ok(Growth::Short(bytes)),
        };
        if need.kind == Kind::Custom {
            return Ok(Growth::Custom(slow.view(|view| CustomSegment {
                key: view[need.pool].key(),
                bytes,
                stream: need.stream.some().map(|stream| view[stream].handle()),
            })));
        }
        let plain = slow.device().plain_memory().ok_or(Error::Unsupported(Feature::PlainMemory))?;
        free_stray_segment(slow, need.stream, attempt.wait)?;
        let at = match slow.checked(plain.allocate(bytes)) {
            Err(error) if is_out_of_memory(&error) => {
                attempt.note_refusal(slow.view(|view| view.stats().reserved()), bytes);
                continue;
            }
            answer => answer?,
        };
        match slow.heap(|heap| install(heap, need, attempt, at, bytes)) {
            Ok(Some(block)) => return Ok(Growth::Claimed(block)),
            Ok(None) => {}
            Err(error) => {
                slow.state.stray_segment = Some((at, bytes));
                let _ = free_stray_segment(slow, need.stream, attempt.wait);
                return Err(error);
            }
        }
    }
}

/// Gives back a segment that the heap would not take. The driver's free waits for the device, and
/// would break a capture.
pub(crate) fn free_stray_segment<P: Platform>(
    slow: &mut SlowPath<'_, P>,
    caller: StreamIx,
    wait: Wait,
) -> Result<()> {
    let (Some((at, bytes)), Some(plain)) = (slow.state.stray_segment, slow.device().plain_memory())
    else {
        return Ok(());
    };
    if wait < Wait::Anything {
        return Err(Error::WouldBlock);
    }
    if fences::any_capture(slow, caller)? {
        return Err(Error::Capturing);
    }
    slow.checked(plain.free(at, bytes))?;
    slow.state.stray_segment = None;
    Ok(())
}

/// Claims free blocks that lie side by side, but have different owners.
fn claim_across_owners<S: Storage>(
    heap: &mut Heap<S>,
    policy: &dyn Policy<S>,
    need: &Need,
) -> Result<Option<BlockIx>> {
    if need.kind != Kind::Arena && !heap.view().splits_freely(need.pool) {
        return Ok(None);
    }
    let Some(window) = policy.window(heap.view(), need, Goal::FewestMappings) else {
        return Ok(None);
    };
    Ok(match Claim::take(heap, need, window, Terms::default(), |_, _, _| Donors::new())? {
        Claimed::All(claim) => Some(claim.commit(heap, need)),
        Claimed::Short(_) => None,
    })
}

fn size<S: Storage>(
    view: View<'_, S>,
    policy: &dyn Policy<S>,
    need: &Need,
    attempt: &Attempt,
) -> Result<Size> {
    if need.kind == Kind::Arena {
        return Ok(Size::Short(need.size));
    }
    view.pools().need_region()?;
    view.arena().require_slots(SEGMENT_SLOTS)?;
    // Drivers align far better than they promise, so padding is added only once it was missed.
    let padded = need.size + if attempt.misaligned { 2 * need.alignment } else { 0 };
    let (usual, least) = policy::segment_sizes(view, padded);
    let usual = if view[need.pool].unsplit() { least } else { usual };
    if least > view.settings().largest() {
        return Err(Error::TableFull(TableName::SizeClasses));
    }
    // Two quanta hold a whole one, however the segment is aligned.
    let exact = padded.max(2 * view.settings().quantum());
    // Short of the limit, another stream's memory is better than a segment that nothing shares.
    let sizes = if attempt.borrows_first { [usual; 3] } else { [usual, least, exact] };
    let room = attempt.room_in_pool(view, policy, need);
    let fitting = sizes.into_iter().find(|&size| size <= room.min(view.settings().largest()));
    Ok(fitting.map_or(Size::Short(sizes[2].saturating_sub(room)), Size::Take))
}

/// Puts the embedder's segment in the heap. Unless that succeeds, it is still in `attempt`.
pub(crate) fn take_custom<S: Storage>(
    heap: &mut Heap<S>,
    policy: &dyn Policy<S>,
    need: &Need,
    attempt: &mut Attempt,
) -> Result<Option<BlockIx>> {
    let Some((segment, at)) = attempt.custom else { return Ok(None) };
    let is_wanted = need.kind == Kind::Custom && heap[need.pool].key() == segment.key;
    if !is_wanted || segment.bytes > attempt.room_in_pool(heap.view(), policy, need) {
        return Ok(None);
    }
    let block = install(heap, need, attempt, at, segment.bytes)?;
    attempt.custom = None;
    Ok(block)
}

/// Adds a segment that was just taken, and claims the request's part of it.
fn install<S: Storage>(
    heap: &mut Heap<S>,
    need: &Need,
    attempt: &mut Attempt,
    at: Address,
    bytes: u64,
) -> Result<Option<BlockIx>> {
    heap.arena().require_slots(SEGMENT_SLOTS)?;
    if at.checked_add(bytes + heap.settings().quantum()).is_none() {
        return Err(Error::UnknownAddress(at));
    }
    let block = regions::add_segment(heap, need.home, at.0..at.0 + bytes)?;
    let claimed = need::claim_fresh(heap, block, need);
    attempt.misaligned |= claimed.is_none();
    Ok(claimed)
}
