//! Epochs, fences and holds.

use crate::model::{MODEL, PAGE, World};
use pagequilt::hal::Transfer;
use pagequilt::{Block, Error};
use pagequilt_hal_mock::Call;

const IN_THE_GAP: &str = "between the closing of the epoch and its fence";

/// Frees a block, and says how far another thread's first fence had got.
fn free_beside_a_fence(world: &World, block: Block) -> &'static str {
    world.free(block).unwrap();
    // An epoch is closed just before the stream is asked whether it is capturing.
    match [Call::IsCapturing, Call::RecordFence].map(|call| world.device().calls(call)) {
        [0, _] => "before",
        [_, 0] => IN_THE_GAP,
        _ => "after",
    }
}

/// Another stream takes all the freed memory that the fences so far vouch for. If one of them
/// vouches for work that came after it, the mock sees a race.
fn reuse_elsewhere(world: &World, pages: u64) {
    world.device().finish_all();
    let _ = world.take(pages * PAGE, world.c);
}

#[test]
fn a_free_beside_a_fence_is_never_covered_by_a_fence_that_precedes_its_work() {
    MODEL.check(&["before", IN_THE_GAP, "after"], |world| {
        let (earlier, block) = (world.take(PAGE, world.a), world.take(PAGE, world.a));
        world.free(earlier).unwrap();
        let ((), when) = world.race(
            |w| w.poll().unwrap(),
            |w| {
                w.write(&block, w.a);
                free_beside_a_fence(w, block)
            },
        );
        reuse_elsewhere(world, 2);
        when
    });
}

#[test]
fn a_use_that_is_recorded_and_freed_beside_a_poll_is_held_until_it_ends() {
    MODEL.check(&["before", IN_THE_GAP, "after"], |world| {
        let (block, earlier) = (world.take(PAGE, world.a), world.take(PAGE, world.b));
        world.order(world.a, world.b);
        world.free(earlier).unwrap();
        let ((), when) = world.race(
            |w| w.poll().unwrap(),
            |w| {
                w.read(&block, w.b);
                w.record_stream(&block, w.b).unwrap();
                free_beside_a_fence(w, block)
            },
        );
        // The block's own stream finishes first, so that only the hold on the other is left.
        world.poll().unwrap();
        world.device().finish(world.raw(world.a));
        reuse_elsewhere(world, 2);
        when
    });
}

#[test]
fn record_stream_against_a_free_and_a_poll_either_holds_the_block_or_is_refused() {
    MODEL.check(&["held", "refused"], |world| {
        let block = world.take(PAGE, world.a);
        let same = world.block_at(block.address()).unwrap();
        let gate = world.device().gate(world.raw(world.b));
        let (recorded, _) = world.race(
            |w| w.record_stream(&same, w.b),
            |w| w.race(|w| w.free(block).unwrap(), |w| w.poll().unwrap()),
        );
        world.settle();
        assert_eq!(world.stats().pending_bytes, if recorded.is_ok() { PAGE } else { 0 });
        gate.open();
        world.settle();
        assert_eq!(world.stats().pending_bytes, 0);
        match recorded {
            Ok(()) => "held",
            Err(Error::StaleHandle(_)) => "refused",
            Err(other) => panic!("{other}"),
        }
    });
}

#[test]
fn a_stream_is_retired_while_it_is_being_fenced_and_waited_for() {
    MODEL.check(&["before its fence", "during the wait", "after the wait"], |world| {
        world.free(world.take(PAGE, world.a)).unwrap();
        let (trimmed, calls) = world.race(
            |w| w.trim().unwrap(),
            |w| {
                w.retire_stream(w.a).unwrap();
                let calls = [Call::RecordFence, Call::WaitOnHost].map(|c| w.device().calls(c));
                // Would give up the fence, and the stream's slot, under the waiting thread.
                w.device().finish_all();
                w.poll().unwrap();
                calls
            },
        );
        assert_eq!(trimmed, PAGE);
        let successor = world.create_stream().unwrap();
        let block = world.allocate(PAGE, successor).unwrap();
        let handle = world.stream_handle(successor).unwrap();
        world.device().fill(handle, block.address(), PAGE, 1).unwrap();
        match calls {
            [1, _] => "before its fence",
            [_, 0] => "during the wait",
            _ => "after the wait",
        }
    });
}
