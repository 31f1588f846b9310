//! Leases, which keep a freed block for a peer.

use crate::model::{MODEL, Model, PAGE};
use pagequilt::{Contents, Error, Request, Wait};
use std::os::fd::{FromRawFd, OwnedFd};

#[test]
fn a_lease_beside_a_free_and_a_trim_keeps_the_page_or_is_refused() {
    MODEL.check(&["leased", "refused"], |world| {
        let block = world.take(PAGE, world.a);
        let same = world.block_at(block.address()).unwrap();
        let (lease, trimmed) =
            world.race(|w| w.lease(&same), |w| w.free(block).and_then(|()| w.trim()).unwrap());
        match (lease, trimmed) {
            (Ok(lease), 0) => {
                world.end_lease(lease).unwrap();
                assert_eq!(world.trim(), Ok(PAGE));
                "leased"
            }
            (Err(Error::StaleHandle(_)), PAGE) => "refused",
            other => panic!("{other:?}"),
        }
    });
}

#[test]
fn a_lease_that_ends_beside_the_free_leaves_the_block_behind_its_own_work() {
    Model { pages: 1, ..MODEL }.check(&["ended first", "freed first"], |world| {
        let block = world.take(PAGE, world.a);
        let lease = world.lease(&block).unwrap();
        let (live, ()) = world.race(
            |w| w.end_lease(lease).map(|()| w.stats().allocation.all.current).unwrap(),
            |w| {
                w.read(&block, w.a);
                w.free(block).unwrap();
            },
        );
        // The device has one page, and the mock sees a race if this does not follow the read.
        let _ = world.take(PAGE, world.b);
        if live == 1 { "ended first" } else { "freed first" }
    });
}

#[test]
fn a_request_gets_a_leased_block_only_after_one_of_two_calls_has_ended_the_lease() {
    Model { pages: 1, ..MODEL }.check(&["served", "refused"], |world| {
        let block = world.take(PAGE, world.a);
        let lease = world.lease(&block).unwrap();
        world.free(block).unwrap();
        world.settle();
        let (other, (served, own)) = world.race(
            |w| w.end_lease(lease),
            move |w| {
                let request = Request::new(PAGE, w.b).waiting(Wait::NoHostWait);
                (w.try_take(request, w.b), w.end_lease(lease))
            },
        );
        match (served, own, other) {
            (Ok(_), Err(Error::UnknownLease), Ok(())) => "served",
            (Err(Error::WouldBlock), own, other) if own.is_ok() != other.is_ok() => "refused",
            other => panic!("{other:?}"),
        }
    });
}

#[test]
fn of_a_lease_and_a_pause_exactly_one_succeeds() {
    MODEL.check(&["leased", "paused"], |world| {
        let (block, pool) = (world.take(PAGE, world.a), world.default_pool());
        let raced = world.race(|w| w.lease(&block), move |w| w.pause(pool, Contents::Discard));
        match (raced, world.reserved_pages()) {
            ((Ok(_), Err(Error::PoolBusy)), 1) => "leased",
            ((Err(Error::PoolPaused), Ok(())), 0) => "paused",
            other => panic!("{other:?}"),
        }
    });
}

#[test]
fn no_page_is_released_in_the_middle_of_its_export() {
    Model { settings: "shareable:True", ..MODEL }.check(&["exported", "too late"], |world| {
        let block = world.take(PAGE, world.a);
        let lease = world.export(&block).unwrap().lease;
        world.free(block).unwrap();
        let (exported, trimmed) = world.race(
            |w| w.export_page(lease, 0),
            move |w| w.end_lease(lease).and_then(|()| w.trim()).unwrap(),
        );
        assert_eq!(trimmed, PAGE);
        match exported {
            Ok(descriptor) => {
                // SAFETY: `export_page` opened it for its caller, and nothing else names it.
                drop(unsafe { OwnedFd::from_raw_fd(descriptor.0) });
                "exported"
            }
            Err(Error::UnknownLease) => "too late",
            Err(other) => panic!("{other}"),
        }
    });
}
