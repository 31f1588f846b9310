//! Allocating, freeing and trimming.

use super::bench::{Bench, Filled, Kind, LIMIT};
use crate::step::{Step, memory_comes_and_goes, past, skip_if};
use pagequilt::{Error, KIB, MIB, Request};

pub(super) fn blocks_keep_their_contents(bench: &Bench<'_>) -> Step {
    bench.churn(&bench.streams, 200)
}

pub(super) fn blocks_are_aligned_on_request(bench: &Bench<'_>) -> Step {
    let [stream, _] = bench.streams;
    let mut live = Vec::new();
    for alignment in [1, 4 * KIB, MIB, 8 * MIB] {
        for bytes in [1, 3 * MIB + 1] {
            let request = Request::new(bytes, stream).aligned(alignment);
            let block = bench.allocator.allocate_with(request)?;
            let (at, promised) = (block.address(), alignment.max(bench.allocator.config().quantum));
            ensure!(at.0 % promised == 0, "{at} is not aligned to {promised}");
            live.push(bench.fill(block, stream)?);
        }
    }
    bench.free(live)
}

/// A block that has its contents, on a stream that is idle.
fn settled(bench: &Bench<'_>, bytes: u64) -> Step<Filled> {
    let filled = bench.take(bytes, bench.streams[0])?;
    bench.rig.streams().synchronize_stream(bench.handle(filled.stream)?)?;
    Ok(filled)
}

pub(super) fn a_freed_block_waits_for_its_own_stream(bench: &Bench<'_>) -> Step {
    let [slow, fast] = bench.streams;
    for bytes in [MIB, 32 * MIB] {
        let busy = settled(bench, bytes)?;
        bench.lag(slow)?;
        bench.free([busy])?;
        bench.free([bench.take(bytes, fast)?, bench.take(bytes, fast)?])?;
    }
    Ok(())
}

pub(super) fn a_freed_block_waits_for_a_recorded_stream(bench: &Bench<'_>) -> Step {
    let [owner, slow] = bench.streams;
    for bytes in [MIB, 32 * MIB] {
        let shared = settled(bench, bytes)?;
        bench.lag(slow)?;
        bench.check_on(slow, &shared)?;
        bench.allocator.record_stream(&shared.block, slow)?;
        bench.free([shared])?;
        bench.free([bench.take(bytes, owner)?, bench.take(bytes, owner)?])?;
    }
    Ok(())
}

pub(super) fn the_limit_holds_and_a_busy_block_is_waited_for(bench: &Bench<'_>) -> Step {
    const BYTES: u64 = LIMIT / 8;
    let [slow, fast] = bench.streams;
    let mut live = Vec::new();
    loop {
        match bench.allocator.allocate(BYTES, slow) {
            Err(Error::OutOfMemory(_)) => break,
            block => live.push(bench.fill(block?, slow)?),
        }
        ensure!(live.len() <= 8, "the limit was passed");
    }
    // A backing that is aligned to less than the quantum loses a few bytes to padding.
    ensure!(live.len() >= 7, "only {} eighths of the limit could be had", live.len());
    bench.lag(slow)?;
    bench.free(live.pop())?;
    live.push(bench.take(BYTES, fast)?);
    // The driver decides how much its stream-ordered pool holds, so there only blocks are bounded.
    let stats = bench.allocator.stats();
    let bounded =
        if bench.kind == Kind::Ordered { stats.active_bytes } else { stats.reserved_bytes };
    let peak = bounded.all.peak;
    ensure!(peak <= LIMIT, "{peak} bytes were held under a limit of {LIMIT}");
    bench.free(live)
}

pub(super) fn trimming_returns_the_memory(bench: &Bench<'_>) -> Step {
    skip_if(bench.driver_keeps_memory(), "the driver keeps released pages")?;
    let [first, second] = bench.streams;
    let take = |bytes| Ok([bench.take(bytes, first)?, bench.take(100, second)?]);
    memory_comes_and_goes(bench.rig, take, |blocks, _| {
        bench.lag(first)?;
        bench.free(blocks)?;
        bench.allocator.trim()?;
        ensure!(bench.reserved() == 0, "{} bytes are reserved after a trim", bench.reserved());
        Ok(())
    })
}

pub(super) fn idle_pages_move_under_queued_work(bench: &Bench<'_>) -> Step {
    let [stream, _] = bench.streams;
    let (mut kept, mut freed) = (Vec::new(), Vec::new());
    for _ in 0..4 {
        freed.push(bench.take(LIMIT / 8, stream)?);
        kept.push(bench.take(LIMIT / 8, stream)?);
    }
    bench.lag(stream)?;
    bench.free(freed)?;
    kept.push(bench.take(LIMIT / 2, stream)?);
    ensure!(bench.allocator.stats().page_moves > 0, "no page moved");
    bench.free(kept)
}

pub(super) fn guard_mode_notices_an_overrun(bench: &Bench<'_>) -> Step {
    // The byte after an odd size is padding: it is mapped, so writing it cannot fault.
    let Filled { block, stream, word } = bench.take(1001, bench.streams[0])?;
    bench.rig.transfer()?.fill(bench.handle(stream)?, past(block.address(), 1001), 1, word)?;
    let freed = bench.allocator.free(block);
    ensure!(matches!(freed, Err(Error::Overrun { .. })), "the free gave {freed:?}");
    Ok(())
}

/// The reader is a stream that the allocator has never heard of.
pub(super) fn memory_waits_for_an_undeclared_reader(bench: &Bench<'_>) -> Step {
    let (rig, [owner, other]) = (bench.rig, bench.streams);
    let reader = rig.stream()?;
    for trims in [false, true] {
        let Filled { block, word, .. } = bench.take(LIMIT / 2, owner)?;
        rig.streams().wait_on_device(reader, rig.fence(bench.handle(owner)?)?)?;
        rig.lag(reader)?;
        rig.probe()?.check(reader, block.address(), block.size(), word)?;
        bench.allocator.free(block)?;
        if trims {
            bench.allocator.trim()?;
        }
        // This fits only in the memory that is still being read.
        bench.free([bench.take(LIMIT - LIMIT / 4, other)?])?;
    }
    Ok(())
}
