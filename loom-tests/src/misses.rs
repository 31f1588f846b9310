//! A miss calls the driver without the fast lock.

use crate::model::{MODEL, Model, PAGE, World};
use pagequilt::hal::ErrorKind;
use pagequilt::{Error, Request, TableName, Wait};
use pagequilt_hal_mock::{Call, Fault, Profile};

#[test]
fn two_misses_for_one_window_map_it_once() {
    MODEL.check(&["left first", "right first"], |world| {
        let (left, right) = world.race(|w| w.take(PAGE / 2, w.a), |w| w.take(PAGE / 2, w.a));
        assert_eq!((world.reserved_pages(), world.device().calls(Call::Map)), (1, 1));
        [&left, &right].into_iter().for_each(|block| world.read(block, world.a));
        if left.address() < right.address() { "left first" } else { "right first" }
    });
}

#[test]
fn two_misses_for_one_donor_move_it_once() {
    // The device has room for either request only with the donor.
    Model { pages: 5, ..MODEL }.check(&["left", "right"], |world| {
        let _live = world.idle_page_between_live_ones();
        world.settle();
        let miss = |world: &World, stream| {
            world.try_take(Request::new(2 * PAGE, stream).waiting(Wait::NoHostWait), stream)
        };
        let served = world.race(|w| miss(w, w.b), move |w| miss(w, w.c));
        assert_eq!((world.reserved_pages(), world.stats().page_moves), (4, 1));
        match served {
            (Ok(_), Err(Error::WouldBlock)) => "left",
            (Err(Error::WouldBlock), Ok(_)) => "right",
            other => panic!("{other:?}"),
        }
    });
}

#[test]
fn a_hit_and_a_free_during_a_miss_leave_its_claims_alone() {
    MODEL.check(&["the hit got the donor", "the donor was claimed, and not yet mapped"], |world| {
        let [before, after] = world.idle_page_between_live_ones();
        let (missed, (hit, mapped)) = world.race(
            |w| w.take(2 * PAGE, w.a),
            |w| {
                let hit = (w.take_cached(PAGE, w.a), w.device().calls(Call::Map));
                // It lies between the donor and the window, and would merge with either.
                w.free(after).unwrap();
                hit
            },
        );
        hit.iter().chain([&before, &missed]).for_each(|block| world.read(block, world.a));
        match (hit, mapped) {
            (Ok(_), _) => "the hit got the donor",
            (Err(_), 0) => "the donor was claimed, and not yet mapped",
            (Err(_), _) => "the donor had moved",
        }
    });
}

/// Hits take every block slot that they can, beside a growth that needs all that are left.
fn growth_beside_hits(fails: bool) {
    let model = Model { block_slots: 14, settings: "cross_stream:never", ..MODEL };
    model.check(&["the growth had the slots", "the hits had them"], move |world| {
        let hits =
            |w: &World| std::iter::from_fn(|| w.take_cached(16, w.a).ok()).collect::<Vec<_>>();
        let _first = world.take(16, world.a);
        // These merge, which leaves just the slots that one new page needs.
        hits(world).into_iter().rev().take(5).for_each(|crumb| world.free(crumb).unwrap());
        if fails {
            world.device().inject(Fault::nth(1).of(Call::GrantAccess).with(ErrorKind::Other));
        }
        let (grown, crumbs) = world.race(|w| w.try_take(Request::new(PAGE / 2, w.b), w.b), hits);
        assert_eq!(world.reserved_pages(), 1 + u64::from(grown.is_ok()));
        crumbs.iter().for_each(|crumb| world.read(crumb, world.a));
        match grown {
            Err(Error::TableFull(TableName::Blocks)) => "the hits had them",
            Err(Error::Driver(_)) | Ok(_) if grown.is_err() != fails => panic!("{grown:?}"),
            Err(Error::Driver(_)) | Ok(_) if crumbs.is_empty() => "the growth had the slots",
            Err(Error::Driver(_)) | Ok(_) => "the hits had what the growth left",
            Err(other) => panic!("{other}"),
        }
    });
}

#[test]
fn a_failed_growth_rolls_back_beside_hits_that_want_its_slots() {
    growth_beside_hits(true);
}

#[test]
fn a_growth_commits_beside_hits_that_want_its_slots() {
    growth_beside_hits(false);
}

#[test]
fn trim_releases_no_page_that_a_miss_is_moving_or_has_just_used() {
    MODEL.check(&["moved", "released"], |world| {
        let _live = world.idle_page_between_live_ones();
        world.race(|w| w.trim().unwrap(), |w| w.free(w.take(2 * PAGE, w.a)).unwrap());
        world.trim().unwrap();
        assert_eq!(world.reserved_pages(), 2);
        if world.stats().page_moves == 1 { "moved" } else { "released" }
    });
}

#[test]
fn a_miss_does_not_run_out_of_memory_that_a_trim_is_giving_back() {
    let model = Model { profile: Profile::NoVirtualMemory, pages: 1, ..MODEL };
    model.check(&["reused", "taken anew"], |world| {
        world.free(world.take(PAGE, world.a)).unwrap();
        let _ = world.race(|w| w.trim().unwrap(), |w| w.take(PAGE, w.a));
        if world.device().calls(Call::Allocate) == 0 { "reused" } else { "taken anew" }
    });
}

#[test]
fn a_host_wait_at_the_limit_may_end_only_after_another_threads_miss() {
    let model = Model { pages: 3, settings: "cross_stream:never", ..MODEL };
    model.check(&["the miss came during the wait", "the miss came first"], |world| {
        world.free(world.take(2 * PAGE, world.c)).unwrap();
        world.platform().doorway.hold_host_waits(true);
        let (_, waiting) = world.race(
            |w| w.take(2 * PAGE, w.a),
            |w| {
                let waiting = w.stats().num_alloc_retries > 0;
                let _launched = w.take(PAGE, w.b);
                w.platform().doorway.hold_host_waits(false);
                waiting
            },
        );
        if waiting { "the miss came during the wait" } else { "the miss came first" }
    });
}

#[test]
fn a_reclaim_hook_frees_while_another_thread_takes_what_it_freed() {
    Model { pages: 2, ..MODEL }.check(&["one eviction", "the first eviction was taken"], |world| {
        let cache = [(); 2].map(|()| world.take(PAGE, world.a));
        world.platform().evictable.lock().unwrap().extend(cache);
        let (_, hit) = world.race(|w| w.take(PAGE, w.b), |w| w.take_cached(PAGE, w.a));
        let left = world.platform().evictable.lock().unwrap().len();
        assert_eq!(left, usize::from(hit.is_err()));
        if hit.is_ok() { "the first eviction was taken" } else { "one eviction" }
    });
}
