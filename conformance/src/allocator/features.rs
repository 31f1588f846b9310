//! Pools, graphs, pausing and growable buffers.

use super::bench::{Bench, Filled, LIMIT};
use crate::step::{OTHER_WORD, Step, WORD, beside, memory_comes_and_goes, past};
use pagequilt::hal::{GraphHandle, Quirks};
use pagequilt::{Contents, Error, GrowableOptions, MIB, PoolId, Request};

fn take_from(bench: &Bench<'_>, pool: PoolId, bytes: u64) -> Step<Filled> {
    let [stream, _] = bench.streams;
    bench.fill(bench.allocator.allocate_with(Request::new(bytes, stream).in_pool(pool))?, stream)
}

pub(super) fn a_block_outlives_its_pool(bench: &Bench<'_>) -> Step {
    let (allocator, [stream, _]) = (&bench.allocator, bench.streams);
    let pool = allocator.create_pool(bench.pool_options().limit(LIMIT / 4))?;
    let survivor = take_from(bench, pool, LIMIT / 8)?;
    let too_large = allocator.allocate_with(Request::new(LIMIT / 4, stream).in_pool(pool));
    ensure!(matches!(too_large, Err(Error::OutOfMemory(_))), "over its limit: {too_large:?}");
    allocator.release_pool(pool)?;
    bench.churn(&bench.streams, 20)?;
    allocator.trim()?;
    bench.free([survivor])?;
    // This fits only if the released pool's memory has come back.
    bench.free([bench.take(LIMIT - LIMIT / 16, stream)?])
}

/// A graph that puts its word in `output` by way of a block that was freed during the capture.
struct Captured {
    pool: PoolId,
    graph: GraphHandle,
    output: Filled,
}

impl Captured {
    /// Another thread allocates, frees and misses all through the capture.
    fn new(bench: &Bench<'_>) -> Step<Self> {
        let (rig, allocator, [stream, other]) = (bench.rig, &bench.allocator, bench.streams);
        rig.graphs()?;
        let (pool, handle) = (allocator.create_pool(bench.pool_options())?, bench.handle(stream)?);
        let output = take_from(bench, pool, 3 * MIB)?;
        let capture = allocator.begin_capture(pool)?;
        let route = allocator.begin_route(pool, Some(stream))?;
        let record = || {
            let scratch = allocator.allocate(24 * MIB, stream)?;
            let (to, bytes) = (output.block.address(), output.block.size());
            rig.transfer()?.fill(handle, scratch.address(), scratch.size(), output.word)?;
            rig.transfer()?.copy(handle, scratch.address(), to, bytes)?;
            Ok(allocator.free(scratch)?)
        };
        let graph = rig.capture(handle, || beside(|| bench.churn(&[other], 20), record))?;
        allocator.end_route(route)?;
        allocator.end_capture(capture)?;
        allocator.release_pool(pool)?;
        Ok(Self { pool, graph, output })
    }

    /// Replays while the default pool's blocks are live, and releases the pool under the replay.
    fn replay_and_release(self, bench: &Bench<'_>) -> Step {
        let Filled { block, stream, .. } = &self.output;
        let (handle, bystander) = (bench.handle(*stream)?, bench.take(LIMIT / 2, *stream)?);
        bench.rig.transfer()?.fill(handle, block.address(), block.size(), OTHER_WORD)?;
        bench.lag(*stream)?;
        bench.rig.graphs()?.launch(self.graph, handle)?;
        bench.free([self.output, bystander])?;
        bench.allocator.release_pool(self.pool)?;
        bench.allocator.poll()?;
        Ok(())
    }
}

pub(super) fn a_graph_replays_after_churn_and_a_trim(bench: &Bench<'_>) -> Step {
    let captured = Captured::new(bench)?;
    bench.churn(&bench.streams, 50)?;
    bench.allocator.trim()?;
    captured.replay_and_release(bench)
}

/// Whether the driver cannot free pages and keep their addresses. If so, a pause must say that.
fn pause_is_refused(bench: &Bench<'_>, pool: PoolId) -> Step<bool> {
    let mut keeps_pages = Quirks::RELEASE_LEAKS;
    keeps_pages.set(Quirks::RELEASE_NEEDS_UNRESERVE, !bench.rig.virtual_memory()?.can_reserve_at());
    if !bench.rig.device.quirks().intersects(keeps_pages) {
        return Ok(false);
    }
    let paused = bench.allocator.pause(pool, Contents::Discard);
    ensure!(matches!(paused, Err(Error::Unsupported(_))), "pausing gave {paused:?}");
    Ok(true)
}

pub(super) fn a_pause_returns_the_memory_or_is_unsupported(bench: &Bench<'_>) -> Step {
    let allocator = &bench.allocator;
    if pause_is_refused(bench, allocator.default_pool())? {
        return Ok(());
    }
    let take = |bytes| {
        let pool = allocator.create_pool(bench.pool_options())?;
        Ok((pool, take_from(bench, pool, bytes)?))
    };
    memory_comes_and_goes(bench.rig, take, |(pool, filled), _| {
        allocator.pause(pool, Contents::Discard)?;
        ensure!(bench.reserved() == 0, "{} bytes are reserved in a pause", bench.reserved());
        allocator.free(filled.block)?;
        Ok(allocator.release_pool(pool)?)
    })
}

pub(super) fn contents_and_graphs_survive_a_pause_or_its_refusal(bench: &Bench<'_>) -> Step {
    bench.rig.host_memory()?;
    let captured = Captured::new(bench)?;
    let [stream, _] = bench.streams;
    bench.lag(stream)?;
    bench.check_on(stream, &captured.output)?;
    if !pause_is_refused(bench, captured.pool)? {
        bench.allocator.pause(captured.pool, Contents::Save)?;
        bench.free([bench.take(LIMIT, stream)?])?;
        bench.allocator.resume(captured.pool)?;
    }
    bench.check_on(stream, &captured.output)?;
    captured.replay_and_release(bench)
}

pub(super) fn a_buffer_grows_and_shrinks_in_place(bench: &Bench<'_>) -> Step {
    const PART: u64 = 5 * MIB;
    let (allocator, [stream, other]) = (&bench.allocator, bench.streams);
    let (transfer, probe) = (bench.rig.transfer()?, bench.rig.probe()?);
    let handle = bench.handle(stream)?;
    let buffer = allocator.create_growable(GrowableOptions::new(4 * LIMIT, stream))?;
    let base = allocator.growable_span(buffer)?.address();
    for parts in 1..=4 {
        allocator.grow(&[(buffer, parts * PART)])?;
        transfer.fill(handle, past(base, (parts - 1) * PART), PART, WORD)?;
    }
    let too_large = allocator.grow(&[(buffer, 2 * LIMIT)]);
    ensure!(matches!(too_large, Err(Error::OutOfMemory(_))), "over the limit: {too_large:?}");
    let span = allocator.growable_span(buffer)?;
    ensure!((span.address(), span.size()) == (base, 4 * PART), "the buffer is now {span:?}");

    bench.lag(stream)?;
    probe.check(handle, base, 4 * PART, WORD)?;
    allocator.shrink(buffer, PART)?;
    // Small blocks use the buffer's page size, so these may take the pages that it gave up.
    let successors: Step<Vec<_>> = (0..16).map(|_| bench.take(MIB, other)).collect();
    bench.free(successors?)?;
    probe.check(handle, base, PART, WORD)?;
    Ok(allocator.free_growable(buffer)?)
}
