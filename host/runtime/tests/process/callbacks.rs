//! Hooks and custom backings that call their allocator.

use crate::open;
use pagequilt_runtime::hal::StreamHandle;
use pagequilt_runtime::{Address, Allocator, CustomBacking, Error, MIB, PoolOptions, StreamId};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Weak};

/// An allocator that has no room for another 40 MiB.
fn full() -> (Arc<Allocator>, StreamId) {
    let (allocator, stream, _) = open("limit:64MiB");
    let _kept = allocator.allocate(40 * MIB, stream).unwrap();
    (Arc::new(allocator), stream)
}

fn is_refused(allocator: &Allocator, stream: StreamId) -> bool {
    matches!(allocator.allocate(40 * MIB, stream), Err(Error::OutOfMemory(_)))
}

#[test]
fn hooks_that_ask_each_others_full_allocators_run_once_each() {
    let (pair, calls) = ([full(), full()], Arc::new(AtomicU32::new(0)));
    for (own, other) in [(0, 1), (1, 0)] {
        let (other, stream, calls) = (Arc::downgrade(&pair[other].0), pair[other].1, calls.clone());
        pair[own].0.set_reclaim_hook(move |_, _| {
            calls.fetch_add(1, Relaxed);
            !is_refused(&other.upgrade().unwrap(), stream)
        });
    }
    assert!(is_refused(&pair[0].0, pair[0].1));
    assert_eq!(calls.load(Relaxed), 2);
}

#[test]
fn one_thread_in_the_hook_does_not_keep_another_out() {
    let ((allocator, stream), calls) = (full(), Arc::new(AtomicU32::new(0)));
    let (counted, both) = (calls.clone(), Arc::new(Barrier::new(2)));
    let inside = both.clone();
    allocator.set_reclaim_hook(move |allocator, _| {
        assert!(allocator.is_in_callback());
        if counted.fetch_add(1, Relaxed) == 0 {
            inside.wait();
            inside.wait();
        }
        false
    });
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(is_refused(&allocator, stream)));
        both.wait();
        let outcome = (allocator.is_in_callback(), is_refused(&allocator, stream));
        both.wait();
        assert_eq!((outcome, calls.load(Relaxed)), ((false, true), 2));
    });
}

#[test]
fn a_hook_that_panicked_is_called_again() {
    let (allocator, stream) = full();
    allocator.set_reclaim_hook(|_, _| panic!("on purpose"));
    for _ in 0..2 {
        assert!(catch_unwind(AssertUnwindSafe(|| is_refused(&allocator, stream))).is_err());
    }
}

/// Asks its allocator for each segment, which a route sends back to its own pool.
struct Circular(Weak<Allocator>, StreamId);

impl CustomBacking for Circular {
    fn allocate(&self, bytes: u64, _: Option<StreamHandle>) -> Option<Address> {
        let error = self.0.upgrade()?.allocate(bytes, self.1).unwrap_err();
        assert!(error.to_string().contains("its own pool"), "{error}");
        None
    }

    fn free(&self, _: Address, _: u64) {}
}

#[test]
fn a_backing_that_asks_its_own_pool_gets_an_error() {
    let (allocator, stream) = full();
    let backing = Circular(Arc::downgrade(&allocator), stream);
    let pool = allocator.create_custom_pool(backing, PoolOptions::default()).unwrap();
    allocator.begin_route(pool, None).unwrap();
    assert!(matches!(allocator.allocate(MIB, stream), Err(Error::OutOfMemory(_))));
}
