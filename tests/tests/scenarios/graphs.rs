//! Graph capture, replay and checkpoints.

use crate::rig::*;
use std::thread;

/// A graph that uses a scratch block and writes an output, which stays live.
pub(crate) fn capture_step(rig: &Rig, pool: PoolId, stream: StreamId) -> (GraphHandle, Filled) {
    rig.capture(pool, stream, || {
        let (scratch, output) = (rig.take(2 * PAGE, stream), rig.take(PAGE, stream));
        rig.give(scratch);
        output
    })
}

pub(crate) fn replay(rig: &Rig, graph: GraphHandle, output: &Filled) {
    let stream = rig.raw(output.stream);
    rig.mock.fill(stream, output.address(), output.size(), 0).unwrap();
    rig.mock.launch(graph, stream).unwrap();
    rig.verify(output);
}

#[test]
fn a_capture_stays_intact_while_another_thread_allocates_frees_misses_and_trims() {
    for profile in allocating() {
        let rig = Rig::new(profile, "");
        let ([a, b], pool) = (rig.streams(), rig.pool());
        rig.churn(4 * PAGE, a);
        let (graph, output) = rig.capture(pool, a, || {
            let output = rig.take(PAGE, a);
            thread::scope(|scope| {
                scope.spawn(|| {
                    for pages in [1, 3, 8, 20] {
                        rig.churn(pages * PAGE, b);
                    }
                    out_of_memory(rig.allocate(GIB, b));
                    rig.poll().and(rig.trim()).unwrap();
                    assert_eq!(rig.synchronize(), Err(Error::Capturing));
                });
            });
            output
        });
        replay(&rig, graph, &output);
        rig.mock.release_graph(graph).unwrap();
    }
}

#[test]
fn a_capture_that_fails_half_way_leaves_a_pool_that_can_be_released() {
    for profile in allocating() {
        let rig = Rig::new(profile, "");
        let ([stream], pool) = (rig.streams(), rig.pool());
        let capture = rig.begin_capture(pool).unwrap();
        rig.mock.begin_capture(rig.raw(stream)).unwrap();
        let block = rig.take_in(pool, PAGE, stream);
        rig.mock.break_capture(rig.raw(stream));
        rig.free(block.block).unwrap();
        rig.free(rig.allocate_with(Request::new(4 * PAGE, stream).in_pool(pool)).unwrap()).unwrap();
        rig.mock.end_capture(rig.raw(stream)).unwrap_err();
        assert_eq!(rig.mock.calls(Call::RecordFence), 0);
        rig.abort_capture(capture).unwrap();
        rig.release_pool(pool).unwrap();
        rig.trim().unwrap();
        assert_eq!(rig.reserved(), 0);
    }
}

#[test]
fn no_fence_is_recorded_into_a_capture_that_was_never_declared() {
    for profile in allocating() {
        let rig = Rig::new(profile, "");
        let ([capturing, other], pool) = (rig.streams(), rig.pool());
        rig.churn(256 * MIB, capturing);
        rig.mock.begin_capture(rig.raw(capturing)).unwrap();
        rig.give(rig.take_in(pool, PAGE, capturing));
        out_of_memory(rig.allocate(GIB, other));
        rig.release_pool(pool).unwrap();
        rig.trim().unwrap();
        rig.refuses(Error::Capturing, || rig.retire_stream(capturing));
        rig.refuses(Error::Capturing, || rig.synchronize());
        assert_eq!(rig.mock.calls(Call::RecordFence), 0);
        rig.mock.release_graph(rig.mock.end_capture(rig.raw(capturing)).unwrap()).unwrap();
        rig.trim().unwrap();
        assert!(rig.listing().iter().all(|block| block.pool != pool));
    }
}

#[test]
fn a_graphs_pool_that_is_released_under_a_queued_replay_unmaps_nothing_until_it_ends() {
    for profile in allocating() {
        let rig = Rig::new(profile, "");
        let ([stream], pool) = (rig.streams(), rig.pool());
        let (graph, output) = capture_step(&rig, pool, stream);
        let unseen = rig.mock.create_stream().unwrap();
        let gate = rig.mock.gate(unseen);
        rig.mock.launch(graph, unseen).and(rig.mock.release_graph(graph)).unwrap();
        rig.free(output.block).unwrap();
        (0..2).for_each(|_| rig.release_pool(pool).unwrap());
        rig.settle();
        rig.churn(3 * PAGE, stream);
        thread::scope(|scope| {
            let trimmer = scope.spawn(|| rig.trim());
            rig.await_blocked(&trimmer);
            assert_eq!(rig.mock.calls(Call::Unmap) + rig.mock.calls(Call::Free), 0);
            gate.open();
        });
        assert!(rig.listing().iter().all(|block| block.pool != pool));
        rig.mock.release_stream(unseen).unwrap();
    }
}

#[test]
fn the_released_pools_of_graphs_do_not_fill_the_table() {
    for profile in allocating() {
        let rig = Rig::new(profile, "");
        let [stream] = rig.streams();
        for _ in 0..50 {
            let pool = rig.pool();
            rig.abort_capture(rig.begin_capture(pool).unwrap()).unwrap();
            rig.give(rig.take_in(pool, KIB, stream));
            rig.release_pool(pool).unwrap();
        }
        rig.trim().unwrap();
        assert_eq!(rig.reserved(), 0);
    }
}

#[test]
fn a_graph_replays_after_heavy_churn_running_out_of_memory_and_trimming() {
    for profile in allocating() {
        let rig = Rig::new(profile, "");
        let ([stream, other], pool) = (rig.streams(), rig.pool());
        rig.churn(8 * PAGE, stream);
        let (graph, output) = capture_step(&rig, pool, stream);
        let mut random = Random(5);
        for _ in 0..20 {
            let blocks = [stream, other].map(|on| rig.take(4 * MIB + random.size(28), on));
            replay(&rig, graph, &output);
            rig.give_all(blocks);
        }
        out_of_memory(rig.allocate(GIB - 2 * PAGE, other));
        rig.trim().unwrap();
        assert_eq!(rig.pool_stats(pool).unwrap().reserved_bytes, 3 * PAGE);
        replay(&rig, graph, &output);
        rig.mock.release_graph(graph).unwrap();
    }
}

#[test]
fn graphs_that_share_a_pool_share_their_scratch_memory() {
    for profile in allocating() {
        let rig = Rig::new(profile, "");
        let ([stream], pool) = (rig.streams(), rig.pool());
        let step = || {
            rig.capture(pool, stream, || {
                rig.churn(4 * PAGE, stream);
                rig.take(KIB, stream)
            })
        };
        let graphs = [step(), step()];
        let stats = rig.pool_stats(pool).unwrap();
        assert_eq!((stats.reserved_bytes, stats.references), (4 * PAGE + 2 * MIB, 3));
        for (graph, output) in graphs {
            replay(&rig, graph, &output);
            rig.mock.release_graph(graph).unwrap();
        }
    }
}

#[test]
fn ending_a_capture_twice_is_an_error_that_changes_nothing() {
    let rig = Rig::new(Profile::Cuda, "");
    let pool = rig.pool();
    let capture = rig.begin_capture(pool).unwrap();
    rig.end_capture(capture).unwrap();
    rig.refuses(Error::UnknownCapture, || rig.end_capture(capture));
    rig.refuses(Error::UnknownCapture, || rig.abort_capture(capture));
    assert_eq!(rig.pool_stats(pool).unwrap().references, 2);
}

fn checkpoint(rig: &Rig, pool: PoolId) -> Vec<BlockInfo> {
    let mut blocks = Vec::new();
    rig.checkpoint(pool, &mut blocks).unwrap();
    blocks
}

#[test]
fn restoring_a_checkpoint_brings_back_the_same_blocks_at_the_same_addresses() {
    for profile in allocating() {
        let rig = Rig::new(profile, "");
        let ([stream, other], pool) = (rig.streams(), rig.pool());
        let (graph, [kept, freed, pending]) =
            rig.capture(pool, stream, || [KIB, 3 * MIB, 20 * MIB].map(|n| rig.take(n, stream)));
        let saved = checkpoint(&rig, pool);
        assert_eq!(saved.len(), 3);
        let addresses = [freed.address(), pending.address()];
        rig.record_stream(&pending, other).unwrap();
        [freed, pending].into_iter().for_each(|block| rig.free(block.block).unwrap());
        let intruder = rig.take_in(pool, 2 * MIB, stream);

        rig.restore(pool, &mut saved.clone()).unwrap();
        assert_eq!(checkpoint(&rig, pool), saved);
        assert!(matches!(rig.free(intruder.block), Err(Error::StaleHandle(_))));
        replay(&rig, graph, &kept);
        rig.give(kept);
        addresses.into_iter().for_each(|address| rig.free_address(address).unwrap());
        assert_eq!(rig.live(), 0);
        rig.mock.release_graph(graph).unwrap();
    }
}

#[test]
fn a_checkpoint_that_does_not_fit_the_pool_changes_nothing() {
    let rig = Rig::new(Profile::Cuda, "");
    let ([stream], pool, plain_pool) = (rig.streams(), rig.pool(), rig.pool());
    let (graph, _output) = capture_step(&rig, pool, stream);
    let good = checkpoint(&rig, pool)[0];
    let stranger = rig.lookup(rig.take_in(plain_pool, KIB, stream).address()).unwrap();
    let (mut too_long, mut wrapping) = (good, good);
    (too_long.size, wrapping.size) = (2 * PAGE, u64::MAX);
    for mut bad in [vec![good, good], vec![good, stranger], vec![too_long], vec![wrapping]] {
        let culprit = bad.last().unwrap().address;
        rig.refuses(Error::BadCheckpoint(culprit), || rig.restore(pool, &mut bad));
    }
    rig.refuses(Error::Unsupported(Feature::Graphs), || rig.restore(plain_pool, &mut []));
    rig.mock.release_graph(graph).unwrap();
}

#[test]
fn a_capture_gets_the_memory_of_a_pool_that_was_just_released() {
    for settings in ["", "expandable_segments:False", "cross_stream:all_finished"] {
        let rig = Rig::new(Profile::Cuda, settings);
        let [stream] = rig.streams();
        for aborts in [true, false, true] {
            let pool = rig.pool();
            let capture = rig.begin_capture(pool).unwrap();
            rig.free(rig.allocate_with(Request::new(600 * MIB, stream).in_pool(pool)).unwrap())
                .unwrap();
            if aborts {
                rig.abort_capture(capture).unwrap();
            } else {
                rig.end_capture(capture).unwrap();
                rig.release_pool(pool).unwrap();
            }
            rig.release_pool(pool).unwrap();
        }
    }
}

#[test]
fn guards_end_a_capture_and_a_route_on_an_early_return() {
    let rig = Rig::new(Profile::Cuda, "");
    let ([stream], pool) = (rig.streams(), rig.pool());
    let capture = |bytes| {
        let capture = rig.scoped_capture(pool)?;
        let _route = rig.scoped_route(pool, Some(stream))?;
        rig.free(rig.allocate(bytes, stream)?)?;
        capture.finish()
    };
    out_of_memory(capture(2 * GIB));
    assert_eq!(rig.pool_stats(pool).unwrap().references, 1);
    rig.synchronize().unwrap();
    assert_eq!(rig.lookup(rig.churn(KIB, stream)).unwrap().pool, rig.default_pool());
    capture(KIB).unwrap();
    assert_eq!(rig.pool_stats(pool).unwrap().references, 2);
}
