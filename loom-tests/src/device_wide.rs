//! Fences behind the whole device, under `cross_stream:all_finished`.

use crate::model::{MODEL, Model, PAGE, World};
use pagequilt::hal::{Graphs, Streams};
use pagequilt::{Block, CaptureId, PoolOptions};
use pagequilt_hal_mock::Call;

const ALL_FINISHED: Model = Model { settings: "cross_stream:all_finished", ..MODEL };

/// Leaves a freed block of `a`'s for the device to vouch for, and a live one that `b` may read.
fn one_freed_and_one_live(world: &World) -> Block {
    let (earlier, block) = (world.take(PAGE, world.a), world.take(PAGE, world.a));
    world.order(world.a, world.b);
    world.free(earlier).unwrap();
    block
}

/// Says whether the other thread had made `call` by the time of the free.
fn free_under_a_reader(world: &World, block: Block, call: Call) -> &'static str {
    world.read(&block, world.b);
    world.free(block).unwrap();
    if world.device().calls(call) == 0 { "before" } else { "after" }
}

#[test]
fn the_device_fence_of_a_miss_covers_no_free_whose_reader_came_after_it() {
    ALL_FINISHED.check(&["before", "after"], |world| {
        let block = one_freed_and_one_live(world);
        let (_live, when) = world.race(
            |w| w.take(PAGE, w.c),
            |w| free_under_a_reader(w, block, Call::RecordDeviceFence),
        );
        assert_eq!(world.device().calls(Call::RecordDeviceFence), 1);
        // If the allocator trusts that fence for too much, the mock sees a race with the reader.
        world.device().finish_all();
        let _ = world.take(2 * PAGE, world.c);
        assert_eq!(world.reserved_pages(), 3, "both freed pages were reused");
        when
    });
}

#[test]
fn without_the_fence_a_trim_unmaps_nothing_that_was_freed_during_its_wait() {
    let model = Model { settings: "cross_stream:all_finished,device_fence:False", ..MODEL };
    model.check(&["both pages went", "the later page stayed"], |world| {
        let block = one_freed_and_one_live(world);
        let (trimmed, when) = world.race(
            |w| w.trim().unwrap(),
            |w| free_under_a_reader(w, block, Call::SynchronizeDevice),
        );
        assert_eq!(world.device().calls(Call::RecordDeviceFence), 0);
        match (trimmed / PAGE, when) {
            (2, "before") => "both pages went",
            // The earlier page stays too if the two have merged.
            (0 | 1, _) => "the later page stayed",
            other => panic!("{other:?}"),
        }
    });
}

/// The capture is on a stream that the allocator cannot ask, so only the declaration protects it.
fn capture_beside_a_miss(declare: fn(&World) -> CaptureId) {
    ALL_FINISHED.check(&["fenced just before", "missed during the capture"], move |world| {
        let unseen = world.device().create_stream().unwrap();
        let [first, second] = [(); 2].map(|()| world.take(PAGE, world.a));
        // With this the miss wants a fence at any time, even after the one that a declaration records.
        let miss = |w: &World| (w.free(second).unwrap(), w.take(PAGE, w.b));
        world.free(first).unwrap();
        let calls = || [Call::RecordDeviceFence, Call::Map].map(|call| world.device().calls(call));
        let capture = |w: &World| {
            let capture = declare(w);
            w.device().begin_capture(unseen).unwrap();
            let before = calls();
            let graph = w.device().end_capture(unseen).expect("the capture is intact");
            let after = calls();
            w.abort_capture(capture).unwrap();
            w.device().release_graph(graph).unwrap();
            (before, after)
        };
        let (([fences, maps], after), _) = world.race(capture, miss);
        assert_eq!(after[0], fences, "a fence was tried during the capture");
        world.device().release_stream(unseen).unwrap();
        match (maps, after[1]) {
            (0, 1) => "missed during the capture",
            (1, _) if fences > 0 => "fenced just before",
            _ => "missed outside it",
        }
    });
}

#[test]
fn beginning_a_capture_excludes_the_device_fence_of_a_miss() {
    capture_beside_a_miss(|world| {
        world.begin_capture(world.create_pool(PoolOptions::default()).unwrap()).unwrap()
    });
}

#[test]
fn declaring_a_capture_with_no_pool_excludes_it_too() {
    capture_beside_a_miss(|world| world.declare_capture().unwrap());
}
