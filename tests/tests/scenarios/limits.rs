//! A limit that is lowered, the collection threshold, and a hook that frees a little at a time.

use crate::rig::*;
use std::sync::{Arc, Mutex};

#[test]
fn a_lowered_limit_holds_for_cached_memory_too() {
    for settings in ["", "expandable_segments:False", "cross_stream:all_finished"] {
        let rig = Rig::new(Profile::Cuda, settings);
        let [stream] = rig.streams();
        let blocks = rig.take_many(16, 64 * MIB, stream);
        rig.set_limit(Limit::Bytes(256 * MIB)).unwrap();
        rig.give_all(blocks);
        let blocks = rig.take_many(4, 64 * MIB, stream);
        let cached = Request::new(64 * MIB, stream).waiting(Wait::CachedOnly);
        assert_eq!(rig.allocate_with(cached), Err(Error::WouldBlock));
        out_of_memory(rig.allocate(64 * MIB, stream));
        assert_eq!(rig.mock.reserved_bytes(), 256 * MIB);
        rig.give_all(blocks);
        let misses = rig.stats().misses;
        rig.churn(64 * MIB, stream);
        assert_eq!(rig.stats().misses, misses);
    }
}

#[test]
fn collection_releases_what_was_freed_longest_ago() {
    for settings in ["", "expandable_segments:False"] {
        for order in [[0, 1, 2], [2, 0, 1], [1, 2, 0]] {
            let rig =
                Rig::new(Profile::Cuda, &format!("garbage_collection_threshold:0.5,{settings}"));
            let [stream] = rig.streams();
            let (mut idle, walls): (Vec<_>, Vec<_>) = [4, 2, 3]
                .map(|pages| (Some(rig.take(pages * PAGE, stream)), rig.take(PAGE, stream)))
                .into_iter()
                .unzip();
            let freed = order.map(|nth| rig.give(idle[nth].take().unwrap()));
            rig.settle();
            // One page over the threshold, from a pool that takes no other's pages.
            let pool = rig.create_pool(PoolOptions::default().shareable()).unwrap();
            let before = freed.map(|at| rig.lookup(at).unwrap());
            rig.give(rig.take_in(pool, 21 * PAGE, stream));
            let kept = [0, 1, 2].map(|nth| {
                let last = Address(before[nth].address.0 + before[nth].size - 1);
                rig.lookup(last).is_some_and(|it| it.state == BlockState::Free && it.pool != pool)
            });
            assert_eq!(kept, [false, true, true], "{order:?}");
            rig.give_all(walls);
        }
    }
}

#[test]
fn the_hook_is_called_for_as_long_as_it_frees_something() {
    let mut capacity = Capacity::for_budget(GIB, 4096, 1);
    capacity.regions = 64;
    let rig = Rig::with(mock(Profile::Cuda).build(), "", capacity);
    let [stream] = rig.streams();
    let entries: Vec<_> = (0..4096).map(|_| rig.allocate(GIB / 4096, stream).unwrap()).collect();
    let entries = Arc::new(Mutex::new(entries));
    let cache = entries.clone();
    rig.set_reclaim_hook(move |allocator, _| {
        cache.lock().unwrap().pop().is_some_and(|entry| allocator.free(entry).is_ok())
    });
    rig.churn(GIB / 2, stream);
    assert_eq!(entries.lock().unwrap().len(), 2048);
}

#[test]
fn a_hook_that_only_takes_back_what_it_gave_does_not_hang_the_request() {
    let rig = Rig::new(Profile::Cuda, "");
    let [stream] = rig.streams();
    let (_full, toy) = (rig.take(GIB - PAGE, stream), Mutex::new(None));
    rig.set_reclaim_hook(move |allocator, _| {
        let mut toy = toy.lock().unwrap();
        match toy.take() {
            Some(block) => allocator.free(block).unwrap(),
            None => *toy = Some(allocator.allocate(KIB, stream).unwrap()),
        }
        true
    });
    out_of_memory(rig.allocate(2 * PAGE, stream));
}
