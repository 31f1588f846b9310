//! Captures, releases and pauses.

use crate::model::{MODEL, Model, PAGE, World};
use pagequilt::hal::Graphs;
use pagequilt::{Contents, Error, PoolId, PoolOptions, Request};
use pagequilt_hal_mock::{Call, Profile};

fn pool(world: &World) -> PoolId {
    world.create_pool(PoolOptions::default()).unwrap()
}

/// Captures nothing on stream `a`, and returns what `look` saw while it did.
fn capture<R>(world: &World, pool: PoolId, look: impl FnOnce() -> R) -> R {
    let (device, stream) = (world.device(), world.raw(world.a));
    let capture = world.begin_capture(pool).unwrap();
    device.begin_capture(stream).unwrap();
    let seen = look();
    let graph = device.end_capture(stream).expect("the capture is intact");
    world.end_capture(capture).unwrap();
    device.release_graph(graph).unwrap();
    seen
}

#[test]
fn a_miss_never_breaks_another_threads_capture() {
    MODEL.check(&["during the capture", "outside it"], |world| {
        let pool = pool(world);
        let (first, second) = (world.take(PAGE, world.a), world.take(PAGE, world.a));
        // Each free leaves the capturing stream with something that a miss would like to fence.
        world.free(first).unwrap();
        let maps = || world.device().calls(Call::Map);
        let (during, _) = world.race(
            |w| capture(w, pool, || (maps(), w.free(second).unwrap(), maps())),
            |w| w.take(PAGE, w.b),
        );
        if during == (0, (), 1) { "during the capture" } else { "outside it" }
    });
}

#[test]
fn a_synchronisation_never_breaks_another_threads_capture() {
    MODEL.check(&["synchronised", "refused"], |world| {
        let pool = pool(world);
        match world.race(|w| capture(w, pool, || ()), |w| w.synchronize()) {
            ((), Ok(())) => "synchronised",
            ((), Err(Error::Capturing)) => "refused",
            other => panic!("{other:?}"),
        }
    });
}

#[test]
fn a_trim_of_plain_segments_never_breaks_another_threads_capture() {
    let model = Model { profile: Profile::NoVirtualMemory, ..MODEL };
    model.check(&["trimmed", "put off"], |world| {
        let pool = pool(world);
        world.free(world.take(PAGE, world.b)).unwrap();
        world.settle();
        let ((), trimmed) = world.race(|w| capture(w, pool, || ()), |w| w.trim().unwrap());
        if trimmed > 0 { "trimmed" } else { "put off" }
    });
}

#[test]
fn a_pool_that_is_released_beside_the_free_of_its_last_block_drains() {
    MODEL.check(&["released first", "freed first"], |world| {
        let pool = pool(world);
        let block = world.try_take(Request::new(PAGE, world.a).in_pool(pool), world.a).unwrap();
        let ((), released) = world.race(
            |w| w.release_pool(pool).unwrap(),
            move |w| {
                w.read(&block, w.a);
                w.free(block).unwrap();
                w.pool_stats(pool).is_err()
            },
        );
        world.settle();
        assert_eq!(world.device().books().reservations, 0);
        assert_ne!(self::pool(world), pool, "the only slot for a pool is free again");
        if released { "released first" } else { "freed first" }
    });
}

#[test]
fn a_request_beside_a_pause_is_refused_or_paused_with_the_pool() {
    MODEL.check(&["both served", "the hit served", "neither served"], |world| {
        let pool = pool(world);
        let _route = world.begin_route(pool, None).unwrap();
        let kept = world.take(PAGE / 2, world.a);
        let ((), [hit, miss]) = world.race(
            |w| w.pause(pool, Contents::Save).unwrap(),
            |w| [PAGE / 2, PAGE].map(|bytes| w.allocate(bytes, w.a)),
        );
        assert_eq!(world.reserved_pages(), 0);
        world.resume(pool).unwrap();
        hit.iter().chain(&miss).for_each(|block| world.write(block, world.a));
        world.read(&kept, world.a);
        match (hit, miss) {
            (Ok(_), Ok(_)) => "both served",
            (Ok(_), Err(Error::PoolPaused)) => "the hit served",
            (Err(Error::PoolPaused), Err(Error::PoolPaused)) => "neither served",
            other => panic!("{other:?}"),
        }
    });
}
