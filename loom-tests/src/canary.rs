//! A model with a race of its own. If it ever passes, loom no longer sees the allocator's locks.

use crate::model::{MODEL, PAGE, World};

#[test]
#[should_panic(expected = "it was there a moment ago")]
fn looking_before_allocating_is_a_race_that_loom_finds() {
    MODEL.check(&[], |world| {
        world.prewarm(PAGE).unwrap();
        // Only the allocator's fast lock can let the other thread in between these two calls.
        let look_then_take = |world: &World| {
            let there = world.available(world.a).unwrap().bytes == PAGE;
            there && world.take_cached(PAGE, world.a).is_err()
        };
        let lost = world.race(look_then_take, look_then_take);
        assert_eq!(lost, (false, false), "it was there a moment ago");
        "no race"
    });
}
