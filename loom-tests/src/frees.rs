//! Two routes to one free.

use crate::model::{MODEL, PAGE};
use pagequilt::Error;

#[test]
fn of_two_frees_of_one_address_exactly_one_succeeds() {
    MODEL.check(&["left", "right"], |world| {
        let at = world.take(PAGE, world.a).address();
        match world.race(|w| w.free_address(at), move |w| w.free_address(at)) {
            (Ok(()), Err(Error::AlreadyFree(_))) => "left",
            (Err(Error::AlreadyFree(_)), Ok(())) => "right",
            other => panic!("{other:?}"),
        }
    });
}

#[test]
fn a_late_free_by_handle_never_frees_the_block_that_reused_its_address() {
    MODEL.check(&["in time", "before the reuse", "after the reuse"], |world| {
        let old = world.take(PAGE, world.a);
        let at = old.address();
        let ((by_handle, live), (by_address, new)) = world.race(
            |w| (w.free(old), w.stats().allocation.all.current),
            move |w| (w.free_address(at), w.take(PAGE / 2, w.a)),
        );
        assert_ne!(by_handle.is_ok(), by_address.is_ok());
        assert_eq!((new.address(), world.stats().allocated_bytes.all.current), (at, PAGE / 2));
        world.free(new).unwrap();
        match (by_handle, live) {
            (Ok(()), _) => "in time",
            (Err(_), 0) => "before the reuse",
            (Err(_), _) => "after the reuse",
        }
    });
}
