//! What follows when a stream, or the whole device, is known to have got further; and which streams
//! may be asked.

use super::timeline::Fences;
use super::{BlockIx, Count, DEVICE, Heap, StreamIx, View, holds};
use crate::Tag;
use crate::config::CrossStream;
use crate::inspect::EventKind;
use crate::platform::Storage;

/// The work on what a stream, or the [`DEVICE`], freed up to `epoch` has ended. Returns the fences
/// that have passed, for the caller to release.
pub(crate) fn finish<S: Storage>(heap: &mut Heap<S>, stream: StreamIx, epoch: u64) -> Fences {
    if stream == DEVICE {
        finish_device(heap, epoch)
    } else {
        finish_stream(heap, stream, epoch)
    }
    let passed = heap.timeline.take_passed_fences(stream);
    if heap.timeline.is_drained(stream) {
        heap.arena.disown_lists_of(stream);
        heap.timeline.remove(stream);
    }
    passed
}

fn finish_stream<S: Storage>(heap: &mut Heap<S>, stream: StreamIx, epoch: u64) {
    heap.timeline.finish(stream, epoch);
    holds::end_finished(heap, stream);
}

fn finish_device<S: Storage>(heap: &mut Heap<S>, epoch: u64) {
    if epoch <= heap[DEVICE].finished() {
        return;
    }
    heap.timeline.finish(DEVICE, epoch);
    heap.pools.end_replays(epoch);
    for stream in heap.timeline.streams() {
        if let Some(covered) = heap.timeline.covered_by_device(stream, epoch) {
            finish_stream(heap, stream, covered);
        }
    }
}

/// Returns the epoch that the synchronisation will finish.
pub(crate) fn begin_synchronize<S: Storage>(heap: &mut Heap<S>) -> u64 {
    heap.begin_device_wait();
    heap.timeline.close_all_epochs()
}

/// `finished` is that epoch, unless the synchronisation failed.
pub(crate) fn end_synchronize<S: Storage>(heap: &mut Heap<S>, finished: Option<u64>) {
    heap.end_device_wait();
    if let Some(epoch) = finished {
        finish_device(heap, epoch);
        heap.stats.count(Count::Synchronizations, 1);
        heap.log(EventKind::Synchronize, 0..0, StreamIx::NIL, Tag::NONE);
    }
}

/// Whether the allocator may query `stream`'s fences on behalf of a call that names `caller`.
pub(crate) fn may_query<S: Storage>(view: View<'_, S>, stream: StreamIx, caller: StreamIx) -> bool {
    !view.pools().is_capturing() || stream == caller
}

/// Whether it may touch the stream itself.
pub(crate) fn may_touch<S: Storage>(view: View<'_, S>, stream: StreamIx, caller: StreamIx) -> bool {
    let slot = &view[stream];
    may_query(view, stream, caller) && slot.is_registered() && (!slot.foreign() || stream == caller)
}

/// Whether some memory is in use by work that only a device synchronisation can vouch for.
pub(crate) fn needs_synchronize<S: Storage>(view: View<'_, S>) -> bool {
    let timeline = view.timeline();
    // The driver's pool trims only what a synchronisation has shown to be free.
    view.idle_in_driver_pool() > 0
        || view.pools().awaits_replays()
        || !timeline.is_unused(StreamIx::NIL, timeline.latest_free())
        || timeline.any(|slot| slot.foreign() && slot.needs_fence())
}

/// The bytes that wait for streams that are gone, or that may not be touched.
pub(crate) fn bytes_out_of_reach<S: Storage>(view: View<'_, S>, caller: StreamIx) -> u64 {
    let (arena, timeline) = (view.arena(), view.timeline());
    let is_unfenced = |stream: StreamIx| {
        view[stream].foreign()
            && stream != caller
            && view[stream].needs_fence()
            && view.settings().cross_stream() != CrossStream::Never
    };
    let is_gone = |owner: StreamIx| match timeline.awaits_all_streams() {
        true => !view[owner].is_registered(),
        false => view[owner].is_retired() && is_unfenced(owner),
    };
    if !timeline.awaits_all_streams() && !timeline.streams().any(is_unfenced) {
        return 0;
    }
    // A stream that only reads others' blocks is fenced when it next says so.
    let held = (timeline.streams().filter(|&stream| is_unfenced(stream)))
        .flat_map(|stream| timeline.queued_holds(stream).map(|hold| view[hold]))
        .filter(|it| view.owner_of(it.block()) == it.stream() || view[it.stream()].is_retired())
        .map(|hold| hold.block());
    let returning = arena.chain(arena.first_returning());
    let freed =
        (arena.lists().filter(|&list| view.is_private(list) && is_gone(view[list].owner())))
            .flat_map(|list| arena.smallest_first(list, 0))
            .chain(returning.filter(|&block| is_gone(view.owner_of(block))))
            .filter(|&block| !view.is_finished(block));
    held.chain(freed).map(|block: BlockIx| view[block].size()).sum()
}
