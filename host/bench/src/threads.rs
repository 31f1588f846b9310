//! Several threads on one allocator, each on a stream of its own.

use pagequilt_bench::Result;
use pagequilt_runtime::{Allocator, Block, Config, Device, GIB, StreamId};
use std::thread;
use std::time::Instant;

/// The pattern of `peers/threads_torch.cpp`.
const ROUNDS: usize = 4000;
const BATCH: usize = 64;

pub(crate) fn percentile(times: &mut [u128], share: f64) -> u128 {
    times.sort_unstable();
    times.get((times.len() as f64 * share) as usize).copied().unwrap_or(0)
}

fn churn(allocator: &Allocator) -> Result<()> {
    let stream = allocator.create_stream()?;
    let mut blocks: [Option<Block>; BATCH] = std::array::from_fn(|_| None);
    for _ in 0..ROUNDS {
        for (at, block) in blocks.iter_mut().enumerate() {
            *block = Some(allocator.allocate(512 << (at % 16), stream)?);
        }
        for at in 0..BATCH {
            allocator.free(blocks[at * 37 % BATCH].take().ok_or("no block")?)?;
        }
    }
    Ok(allocator.retire_stream(stream)?)
}

pub(crate) fn report_rates(device: &Device, config: &Config) -> Result<()> {
    let allocator = Allocator::builder().config(config.clone()).build(device.clone())?;
    // The first entry warms up, as the peer's does.
    for threads in [1, 1, 2, 4, 8, 32] {
        let start = Instant::now();
        thread::scope(|scope| {
            let workers: Vec<_> = (0..threads).map(|_| scope.spawn(|| churn(&allocator))).collect();
            workers
                .into_iter()
                .try_for_each(|worker| worker.join().map_err(|_| "a thread panicked")?)
        })?;
        let rate = (threads * ROUNDS * BATCH) as f64 / start.elapsed().as_secs_f64();
        println!("threads={threads} Mpairs_s={:.2}", rate / 1e6);
    }
    Ok(())
}

fn map_gigabytes(allocator: &Allocator) -> Result<()> {
    let stream = allocator.create_stream()?;
    for _ in 0..8 {
        let blocks = (0..8).map(|_| Ok(allocator.allocate(GIB, stream)?));
        let blocks: Vec<_> = blocks.collect::<Result<_>>()?;
        blocks.into_iter().try_for_each(|block| allocator.free(block))?;
        allocator.trim()?;
    }
    Ok(())
}

fn time_hit(allocator: &Allocator, stream: StreamId, times: &mut Vec<u128>) -> Result<()> {
    let start = Instant::now();
    let block = allocator.allocate(4096, stream)?;
    times.push(start.elapsed().as_nanos());
    Ok(allocator.free(block)?)
}

pub(crate) fn report_latency(device: &Device, config: &Config) -> Result<()> {
    let allocator = Allocator::builder().config(config.clone()).build(device.clone())?;
    let stream = allocator.create_stream()?;
    // Keeps this thread's page from being trimmed, so that all its requests are hits.
    let anchor = allocator.allocate(512, stream)?;
    let mut times = Vec::new();
    thread::scope(|scope| {
        let mapper = scope.spawn(|| map_gigabytes(&allocator));
        while !mapper.is_finished() {
            time_hit(&allocator, stream, &mut times)?;
        }
        mapper.join().map_err(|_| "a thread panicked")?
    })?;
    let [median, tail, far] = [0.5, 0.999, 0.9999].map(|share| percentile(&mut times, share));
    println!("hits={} p50_ns={median} p999_ns={tail} p9999_ns={far}", times.len());
    Ok(allocator.free(anchor)?)
}
