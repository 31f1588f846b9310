//! Pausing and resuming a pool.

use crate::graphs::{capture_step, replay};
use crate::rig::*;

/// A pool with a small block, a large one, and idle pages between them.
fn stocked(profile: Profile) -> (Rig, PoolId, [Filled; 2]) {
    let rig = Rig::new(profile, "");
    let ([stream], pool) = (rig.streams(), rig.pool());
    let [small, idle, large] = [KIB, PAGE, 3 * PAGE].map(|bytes| rig.take_in(pool, bytes, stream));
    rig.give(idle);
    (rig, pool, [small, large])
}

/// The pages under its live blocks.
const STOCK: u64 = 3 * PAGE + 2 * MIB;

#[test]
fn a_pause_gives_every_page_to_the_device_and_a_resume_restores_saved_contents() {
    for profile in releasing() {
        let (rig, pool, blocks) = stocked(profile);
        let addresses = rig.mock.books().address_space_bytes;
        rig.pause(pool, Contents::Save).unwrap();
        let books = rig.mock.books();
        assert_eq!((books.reserved_bytes, books.address_space_bytes), (0, addresses));
        rig.churn(GIB, blocks[0].stream);
        rig.resume(pool).unwrap();
        assert!(!rig.pool_stats(pool).unwrap().paused);
        rig.give_all(blocks);
        rig.trim().unwrap();
        assert_eq!(rig.mock.books().host_bytes, 0);
    }
}

#[test]
fn a_graph_replays_after_a_pause_that_dropped_its_contents() {
    for profile in releasing() {
        let rig = Rig::new(profile, "");
        let ([stream], pool) = (rig.streams(), rig.pool());
        let (graph, output) = capture_step(&rig, pool, stream);
        replay(&rig, graph, &output);
        rig.pause(pool, Contents::Discard).unwrap();
        assert_eq!((rig.mock.reserved_bytes(), rig.mock.calls(Call::AllocateHost)), (0, 0));
        rig.resume(pool).unwrap();
        replay(&rig, graph, &output);
        rig.mock.release_graph(graph).unwrap();
    }
}

#[test]
fn a_block_can_be_freed_while_its_pool_is_paused_but_none_allocated() {
    for profile in releasing() {
        let (rig, pool, [small, large]) = stocked(profile);
        let stream = small.stream;
        let route = rig.begin_route(pool, None).unwrap();
        rig.churn(KIB, stream);
        rig.pause(pool, Contents::Save).unwrap();
        rig.free(small.block).unwrap();
        rig.settle();
        rig.refuses(Error::PoolPaused, || rig.allocate(KIB, stream));
        rig.refuses(Error::PoolPaused, || rig.begin_capture(pool));
        rig.trim().unwrap();
        rig.resume(pool).unwrap();
        rig.churn(KIB, stream);
        rig.end_route(route).unwrap();
        rig.give(large);
    }
}

#[test]
fn pausing_or_resuming_twice_does_nothing_more() {
    for profile in releasing() {
        let (rig, pool, blocks) = stocked(profile);
        rig.pause(pool, Contents::Save).unwrap();
        let released = rig.mock.calls(Call::ReleasePage);
        rig.pause(pool, Contents::Discard).unwrap();
        assert_eq!(rig.mock.calls(Call::ReleasePage), released);
        (0..2).for_each(|_| rig.resume(pool).unwrap());
        assert_eq!(rig.mock.reserved_bytes(), STOCK);
        rig.give_all(blocks);
    }
}

#[test]
fn resuming_with_too_little_memory_is_all_or_nothing_and_can_be_retried() {
    for profile in releasing() {
        let (rig, pool, blocks) = stocked(profile);
        rig.pause(pool, Contents::Save).unwrap();
        let refused = |device_full, held| {
            assert_eq!(out_of_memory(rig.resume(pool)).device_full, device_full);
            assert!(rig.pool_stats(pool).unwrap().paused);
            assert_eq!(rig.mock.reserved_bytes(), held);
        };
        rig.mock.take_memory(GIB - 2 * PAGE);
        refused(true, 0);
        rig.mock.return_memory(u64::MAX);
        let hog = rig.take(GIB - 2 * PAGE, blocks[0].stream);
        refused(false, GIB - 2 * PAGE);
        rig.give(hog);
        rig.resume(pool).unwrap();
        rig.give_all(blocks);
    }
}

#[test]
fn any_one_driver_call_of_a_pause_and_resume_may_fail_and_no_contents_are_lost() {
    for profile in releasing() {
        for k in 1.. {
            let (rig, pool, blocks) = stocked(profile);
            rig.mock.inject(Fault::nth(k).with(ErrorKind::Other));
            rig.pause(pool, Contents::Save).or_else(|_| rig.pause(pool, Contents::Save)).unwrap();
            assert_eq!(rig.mock.reserved_bytes(), 0, "call {k}");
            rig.resume(pool).or_else(|_| rig.resume(pool)).unwrap();
            rig.mock.clear_faults();
            rig.give_all(blocks);
            if rig.mock.faults_fired() == 0 {
                assert!(k > 20);
                break;
            }
        }
    }
}

#[test]
fn pages_go_and_come_back_while_others_are_still_being_copied() {
    let (rig, pool, blocks) = stocked(Profile::Cuda);
    let calls = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let log = calls.clone();
    rig.mock.set_hook(move |call| log.lock().unwrap().push(call));
    let some_come_before = |early: Call, late: Call| {
        let calls = std::mem::take(&mut *calls.lock().unwrap());
        calls.into_iter().skip_while(|&call| call != early).any(|call| call == late)
    };
    rig.pause(pool, Contents::Save).unwrap();
    assert!(some_come_before(Call::ReleasePage, Call::WaitOnHost));
    rig.resume(pool).unwrap();
    assert!(some_come_before(Call::Restore, Call::CreatePage));
    rig.give_all(blocks);
}

#[test]
fn a_paused_pool_can_be_released() {
    for profile in releasing() {
        let (rig, pool, blocks) = stocked(profile);
        rig.pause(pool, Contents::Save).unwrap();
        rig.release_pool(pool).unwrap();
        blocks.into_iter().for_each(|block| rig.free(block.block).unwrap());
        rig.settle();
        let books = rig.mock.books();
        assert_eq!((books.address_space_bytes, books.host_bytes), (0, 0));
    }
}

#[test]
fn pausing_is_unsupported_where_pages_cannot_go_while_addresses_stay() {
    let cannot = |profile: &Profile| {
        let quirks = Quirks::RELEASE_LEAKS | Quirks::MAPPINGS_LOSE_WRITES;
        !profile.has_virtual_memory() || profile.quirks().intersects(quirks)
    };
    for profile in allocating().filter(cannot) {
        let (rig, pool, blocks) = stocked(profile);
        rig.refuses(Error::Unsupported(Feature::Pause), || rig.pause(pool, Contents::Save));
        rig.give_all(blocks);
    }
}

#[test]
fn pausing_is_refused_during_a_capture() {
    let (rig, pool, blocks) = stocked(Profile::Cuda);
    let capture = rig.begin_capture(rig.pool()).unwrap();
    rig.refuses(Error::Capturing, || rig.pause(pool, Contents::Save));
    rig.abort_capture(capture).unwrap();
    rig.give_all(blocks);
}

#[test]
fn only_the_pages_under_live_blocks_are_saved_and_come_back() {
    for frees_during_the_pause in [false, true] {
        let rig = Rig::new(Profile::Cuda, "");
        let ([stream], pool) = (rig.streams(), rig.pool());
        let (kept, freed): (Vec<_>, Vec<_>) = (0..6)
            .map(|_| (rig.take_in(pool, PAGE, stream), rig.take_in(pool, 8 * PAGE, stream)))
            .unzip();
        let pause = || rig.pause(pool, Contents::Save).unwrap();
        if frees_during_the_pause {
            pause();
        }
        freed.into_iter().for_each(|block| rig.free(block.block).unwrap());
        pause();
        assert_eq!(rig.mock.books().host_bytes, if frees_during_the_pause { 54 } else { 6 } * PAGE);
        let other = rig.take(GIB - 6 * PAGE, stream);
        rig.resume(pool).unwrap();
        assert_eq!(rig.pool_stats(pool).unwrap().reserved_bytes, 6 * PAGE);
        rig.give_all(kept.into_iter().chain([other]));
    }
}

#[test]
fn a_driver_that_frees_pages_only_with_their_addresses_can_pause() {
    let (rig, pool, blocks) = stocked(Profile::Hip72);
    rig.pause(pool, Contents::Save).unwrap();
    assert_eq!(rig.mock.reserved_bytes(), 0);
    rig.resume(pool).unwrap();
    blocks.iter().for_each(|block| rig.verify(block));

    rig.mock.contest_addresses();
    assert!(matches!(rig.pause(pool, Contents::Save), Err(Error::AddressesTaken(_))));
    assert!(matches!(rig.resume(pool), Err(Error::AddressesTaken(_))));
    rig.mock.return_addresses();
    rig.resume(pool).unwrap();
    rig.give_all(blocks);
}

#[test]
fn a_resume_calls_the_reclaim_hook_before_it_fails() {
    let rig = Rig::new(Profile::Cuda, "limit:128MiB");
    let ([stream], pool) = (rig.streams(), rig.pool());
    let weights = rig.take_in(pool, 4 * PAGE, stream);
    rig.pause(pool, Contents::Save).unwrap();
    let cache = std::sync::Mutex::new(rig.take_many(8, PAGE, stream));
    rig.set_reclaim_hook(move |allocator, _| {
        let evicted = cache.lock().unwrap().pop();
        evicted.is_some_and(|evicted| allocator.free(evicted.block).is_ok())
    });
    rig.resume(pool).unwrap();
    assert_eq!((rig.live(), rig.stats().num_ooms), (8 * PAGE, 0));
    rig.give(weights);
}

#[test]
fn a_trim_during_a_capture_leaves_the_host_buffer() {
    let (rig, pool, blocks) = stocked(Profile::Cuda);
    rig.pause(pool, Contents::Save).unwrap();
    rig.resume(pool).unwrap();
    let capture = rig.declare_capture().unwrap();
    rig.trim().unwrap();
    assert_eq!(rig.mock.calls(Call::FreeHost), 0);
    rig.end_capture(capture).unwrap();
    rig.trim().unwrap();
    assert_eq!(rig.mock.calls(Call::FreeHost), 1);
    rig.give_all(blocks);
}
