use super::{DEVICE, Fence, LAST_EPOCH, Timeline};
use crate::hal::{FenceHandle, StreamHandle};
use crate::heap::index::{BlockIx, HoldIx, StreamIx};
use crate::table::Vectors;
use crate::{Capacity, Error, GIB, StreamOptions};

fn timeline(awaits_all_streams: bool) -> (Timeline<Vectors>, [StreamIx; 2]) {
    let capacity = Capacity::for_budget(GIB, 4, 2);
    let mut timeline = Timeline::new(&mut Vectors, &capacity, awaits_all_streams).unwrap();
    let streams = [1, 2].map(|handle| {
        let id = timeline.register(StreamHandle(handle), StreamOptions::default()).unwrap();
        timeline.find(id).unwrap()
    });
    (timeline, streams)
}

#[test]
fn a_fence_covers_the_frees_before_its_epoch_was_closed_and_no_later_one() {
    let (mut timeline, [stream, _]) = timeline(false);
    let before = timeline.note_free(stream);
    let closed = timeline.close_epoch(stream);
    let after = timeline.note_free(stream);
    timeline.finish(stream, closed);
    assert_eq!([before, after].map(|epoch| timeline.is_unused(stream, epoch)), [true, false]);
    timeline.check().unwrap();
}

#[test]
fn when_frees_await_all_streams_only_the_device_vouches_for_them() {
    let (mut timeline, [a, b]) = timeline(true);
    timeline.close_epoch(b);
    let freed = [a, b].map(|stream| timeline.note_free(stream));
    let closed = timeline.close_epoch(a);
    timeline.finish(a, closed);
    assert!(!timeline.is_unused(a, freed[0]) && timeline.needs_device_fence());
    let closed = timeline.close_all_epochs();
    let late = timeline.note_free(a);
    timeline.finish(DEVICE, closed);
    assert_eq!([freed[0], freed[1], late].map(|it| timeline.is_unused(a, it)), [true, true, false]);
}

#[test]
fn a_full_queue_displaces_its_newest_fence_unless_a_thread_waits() {
    let (mut timeline, [stream, _]) = timeline(false);
    let displaced = (1..=9).filter_map(|nth| {
        let fence = Fence::new(FenceHandle(nth), timeline.close_epoch(stream));
        timeline.add_fence(stream, fence).map(|old| old.handle().0)
    });
    assert!(displaced.eq([7, 8]));
    assert_eq!(timeline.begin_wait(stream).unwrap().handle(), FenceHandle(9));
    assert!(!timeline[stream].can_add_fence());
    timeline.finish(stream, LAST_EPOCH);
    assert!(timeline.take_passed_fences(stream).is_empty());
    timeline.end_wait(stream);
    assert_eq!(timeline.take_passed_fences(stream).len(), 7);
}

#[test]
fn holds_end_in_the_order_of_their_epochs() {
    let (mut timeline, [stream, _]) = timeline(false);
    let [(early, closed), (late, _)] = [1, 2].map(|block| {
        let hold = timeline.add_hold(HoldIx::NIL, BlockIx(block), stream);
        timeline.queue_hold(hold, stream);
        (hold, timeline.close_epoch(stream))
    });
    assert_eq!(timeline.pop_finished_hold(stream), None);
    timeline.finish(stream, closed);
    assert_eq!([(); 2].map(|()| timeline.pop_finished_hold(stream)), [Some(early), None]);
    assert!(timeline.queued_holds(stream).eq([late]));
}

#[test]
fn the_device_drains_only_the_streams_that_had_retired_before_its_fence() {
    let (mut timeline, [a, b]) = timeline(false);
    let id = timeline.id_of(a).unwrap();
    timeline.abandon(id).unwrap();
    let closed = timeline.close_all_epochs();
    timeline.abandon(timeline.id_of(b).unwrap()).unwrap();
    assert_eq!(
        [a, b].map(|it| timeline.covered_by_device(it, closed)),
        [Some(LAST_EPOCH), Some(closed)]
    );
    assert_eq!(timeline.find(id), Err(Error::UnknownStream));
}
