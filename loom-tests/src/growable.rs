//! Growable buffers, which any thread may grow or shrink.

use crate::model::{MODEL, Model, PAGE, World};
use pagequilt::hal::{Probe, Transfer};
use pagequilt::{Error, GrowableId, GrowableOptions};
use pagequilt_hal_mock::Call;

fn buffer(world: &World, pages: u64) -> GrowableId {
    let buffer = world.create_growable(GrowableOptions::new(4 * PAGE, world.a)).unwrap();
    world.grow(&[(buffer, pages * PAGE)]).unwrap();
    buffer
}

/// Writes all that the buffer says it has, which the mock refuses unless it is mapped.
fn fill(world: &World, buffer: GrowableId) -> u64 {
    let span = world.growable_span(buffer).unwrap();
    world.device().fill(world.raw(world.a), span.address(), span.size(), 7).unwrap();
    span.size() / PAGE
}

#[test]
fn two_growths_of_one_buffer_map_each_page_once() {
    MODEL.check(&["in two steps", "in one"], |world| {
        let buffer = buffer(world, 0);
        world.race(
            |w| w.grow(&[(buffer, PAGE)]).unwrap(),
            move |w| w.grow(&[(buffer, 2 * PAGE)]).unwrap(),
        );
        assert_eq!((fill(world, buffer), world.device().calls(Call::Map)), (2, 2));
        if world.device().calls(Call::GrantAccess) == 2 { "in two steps" } else { "in one" }
    });
}

#[test]
fn a_growth_beside_a_shrink_promises_only_what_is_mapped() {
    MODEL.check(&["grown last", "shrunk last"], |world| {
        let buffer = buffer(world, 1);
        world.race(
            |w| w.grow(&[(buffer, 2 * PAGE)]).unwrap(),
            move |w| w.shrink(buffer, 0).unwrap(),
        );
        // This takes away whatever the buffer does not hold.
        world.trim().unwrap();
        match (fill(world, buffer), world.reserved_pages()) {
            (2, 2) => "grown last",
            (0, 0) => "shrunk last",
            other => panic!("{other:?}"),
        }
    });
}

#[test]
fn a_group_that_fails_takes_back_nothing_that_another_thread_was_promised() {
    Model { pages: 2, ..MODEL }.check(
        &["from the group's page", "from a page of its own"],
        |world| {
            let (shared, too_large) = (buffer(world, 0), buffer(world, 0));
            let (group, mapped) = world.race(
                |w| w.grow(&[(shared, PAGE), (too_large, 3 * PAGE)]),
                move |w| {
                    let mapped = w.device().calls(Call::Map);
                    w.grow(&[(shared, PAGE)]).unwrap();
                    mapped
                },
            );
            assert!(matches!(group, Err(Error::OutOfMemory(_))), "{group:?}");
            world.trim().unwrap();
            assert_eq!([shared, too_large].map(|buffer| fill(world, buffer)), [1, 0]);
            assert_eq!(world.reserved_pages(), 1);
            if mapped > 0 { "from the group's page" } else { "from a page of its own" }
        },
    );
}

#[test]
fn a_stream_that_is_recorded_beside_a_growth_holds_all_its_pages() {
    MODEL.check(&["recorded while empty", "recorded once mapped"], |world| {
        let buffer = buffer(world, 0);
        let ((), maps) = world.race(
            |w| w.grow(&[(buffer, 2 * PAGE)]).unwrap(),
            move |w| {
                w.record_growable_stream(buffer, w.b).unwrap();
                w.device().calls(Call::Map)
            },
        );
        fill(world, buffer);
        world.order(world.a, world.b);
        let start = world.growable_span(buffer).unwrap().address();
        world.device().check(world.raw(world.b), start, 2 * PAGE, 7).unwrap();
        world.shrink(buffer, 0).unwrap();
        assert_eq!(world.stats().pending_bytes, 2 * PAGE);
        if maps == 0 { "recorded while empty" } else { "recorded once mapped" }
    });
}

#[test]
fn a_buffer_that_is_freed_beside_its_growth_leaves_nothing() {
    MODEL.check(&["grown first", "freed first", "freed once mapped"], |world| {
        let buffer = buffer(world, 0);
        let (grown, ()) =
            world.race(|w| w.grow(&[(buffer, PAGE)]), move |w| w.free_growable(buffer).unwrap());
        world.trim().unwrap();
        assert_eq!((world.reserved_pages(), world.device().books().reservations), (0, 0));
        match (grown, world.device().calls(Call::Map)) {
            (Ok(()), _) => "grown first",
            (Err(Error::UnknownGrowable), 0) => "freed first",
            (Err(Error::UnknownGrowable), _) => "freed once mapped",
            other => panic!("{other:?}"),
        }
    });
}
