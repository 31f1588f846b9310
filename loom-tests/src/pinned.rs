//! Pinned buffers: the shelf and the table of uses, in front of a core whose stream `a` is the CPU.

use crate::model::{MODEL, Model, PAGE, World};
use crate::platform::Loom;
use pagequilt::hal::Streams;
use pagequilt::{Address, Block, Result, StreamId};
use pagequilt_hal_mock::Call;
use pagequilt_runtime::Device;
use pagequilt_runtime::pinned::{Shelf, Uses};
use std::sync::Arc;

fn allocate(shelf: &Shelf<Loom>, world: &World, bytes: u64) -> Result<Address> {
    if let Some(spare) = shelf.take(bytes) {
        return Ok(spare);
    }
    shelf.return_spares(world);
    Ok(shelf.admit(world.allocate(bytes, world.a)?))
}

fn shelf_with_a_spare(world: &World) -> (Arc<Shelf<Loom>>, Address) {
    let shelf = Shelf::default();
    let spare = allocate(&shelf, world, PAGE).unwrap();
    assert!(shelf.keep(spare));
    (Arc::new(shelf), spare)
}

#[test]
fn a_request_at_the_limit_finds_a_spare_that_another_thread_is_returning() {
    Model { pages: 1, ..MODEL }.check(&["served"], |world| {
        let (shelf, _) = shelf_with_a_spare(world);
        let other = shelf.clone();
        world.race(|w| allocate(&shelf, w, PAGE / 2).unwrap(), move |w| other.clear(w));
        assert_eq!(world.stats().requested_bytes.all.current, PAGE / 2);
        "served"
    });
}

#[test]
fn one_spare_serves_one_request_and_every_request_counts() {
    MODEL.check(&["the left got it", "the right got it"], |world| {
        let (shelf, spare) = shelf_with_a_spare(world);
        let other = shelf.clone();
        let (left, right) = world.race(
            |w| allocate(&shelf, w, PAGE).unwrap(),
            move |w| {
                let buffer = allocate(&other, w, PAGE).unwrap();
                other.clear(w);
                buffer
            },
        );
        assert_ne!(left, right);
        shelf.clear(world);
        let count = world.stats().allocation.all;
        assert_eq!((count.allocated, count.current, count.peak), (3, 2, 2));
        if left == spare { "the left got it" } else { "the right got it" }
    });
}

fn read_on(uses: &Uses<Loom>, world: &World, block: &Block, stream: StreamId) {
    let device = Device::Mock(world.device().clone());
    let queue = || {
        world.read(block, stream);
        Ok(())
    };
    uses.track(world, block, (&device, world.raw(stream)), false, queue).unwrap();
}

fn written_block(world: &World) -> Block {
    let block = world.take(PAGE, world.a);
    world.device().synchronize_stream(world.raw(world.a)).unwrap();
    block
}

/// Runs the stream's work a piece at a time, and overwrites the block as soon as it is offered. If
/// that is before its last read, the mock sees a race.
fn reuse_at_the_first_chance(uses: &Uses<Loom>, world: &World, block: Block) {
    world.free(block).unwrap();
    for _ in 0..8 {
        uses.sweep(None, world);
        world.poll().unwrap();
        if let Ok(reused) = world.take_cached(PAGE / 2, world.a) {
            return world.free(reused).unwrap();
        }
        world.device().advance(world.raw(world.b), 1);
    }
    panic!("the block stayed pending");
}

#[test]
fn of_two_uses_on_one_stream_the_later_fence_is_kept() {
    MODEL.check(&["reused after both"], |world| {
        let (uses, block) = (Arc::new(Uses::default()), written_block(world));
        let (other, same) = (uses.clone(), world.block_at(block.address()).unwrap());
        world.race(|w| read_on(&uses, w, &block, w.b), move |w| read_on(&other, w, &same, w.b));
        reuse_at_the_first_chance(&uses, world, block);
        "reused after both"
    });
}

#[test]
fn a_sweep_beside_a_new_use_ends_only_the_old_one() {
    MODEL.check(&["swept first", "replaced first"], |world| {
        let (uses, block) = (Arc::new(Uses::default()), written_block(world));
        read_on(&uses, world, &block, world.b);
        world.device().finish_all();
        let (other, same) = (uses.clone(), world.block_at(block.address()).unwrap());
        let (fences, ()) = world.race(
            |w| {
                uses.sweep(None, w);
                w.device().calls(Call::RecordFence)
            },
            move |w| read_on(&other, w, &same, w.b),
        );
        reuse_at_the_first_chance(&uses, world, block);
        if fences == 0 { "swept first" } else { "replaced first" }
    });
}

#[test]
fn after_any_sweep_a_finished_block_is_available() {
    MODEL.check(&["available"], |world| {
        let (uses, block) = (Arc::new(Uses::default()), written_block(world));
        read_on(&uses, world, &block, world.b);
        world.free(block).unwrap();
        world.device().finish_all();
        let other = uses.clone();
        world.race(
            |w| {
                uses.sweep(None, w);
                w.poll().unwrap();
                assert_eq!(w.stats().pending_bytes, 0);
            },
            move |w| other.sweep(None, w),
        );
        "available"
    });
}
