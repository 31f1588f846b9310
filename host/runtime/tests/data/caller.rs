//! Calls most of an allocator, for `.ci/steps/compiled-once.sh` to weigh.

use pagequilt_runtime::config::Limit;
use pagequilt_runtime::{Allocator, Contents, GrowableOptions, MIB, PoolOptions, Result};

pub fn call_everything(allocator: Allocator, bytes: u64) -> Result<u64> {
    let (stream, other) = (allocator.create_stream()?, allocator.create_stream()?);
    let block = allocator.allocate(bytes, stream)?;
    allocator.record_stream(&block, other)?;
    allocator.end_lease(allocator.lease(&block)?)?;
    allocator.free(block)?;
    allocator.free_address(allocator.allocate(MIB, stream)?.address())?;

    let pool = allocator.create_pool(PoolOptions::default())?;
    let capture = allocator.scoped_capture(pool)?;
    drop(allocator.scoped_route(pool, Some(stream))?);
    capture.finish()?;
    allocator.pause(pool, Contents::Save)?;
    allocator.resume(pool)?;
    allocator.release_pool(pool)?;

    let buffer = allocator.create_growable(GrowableOptions::new(bytes, stream))?;
    allocator.grow(&[(buffer, bytes)])?;
    allocator.free_growable(buffer)?;

    allocator.prewarm(bytes)?;
    allocator.set_limit(Limit::Bytes(bytes))?;
    allocator.retire_stream(other)?;
    allocator.poll()?;
    allocator.synchronize()?;
    Ok(allocator.trim()? + allocator.stats().limit)
}
