//! The same requests on pagequilt and on cudarc's own allocation, by turns.

use super::load::{self, Round, Summary, WORKERS};
use super::memory::Memory;
use super::model::Model;
use super::worker::{Kernels, Worker};
use crate::support::{Report, rig::Rig};
use anyhow::{Result, ensure};
use cudarc::cublas::CudaBlas;
use cudarc::driver::result::{device, mem_pool};
use cudarc::driver::sys::CUmemPool_attribute::{
    CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH,
};
use cudarc::driver::{CudaContext, CudaStream};
use pagequilt_runtime::buffer::Stream;
use pagequilt_runtime::cuda::CudaDevice;
use std::sync::Arc;

const SIDES: [&str; 3] = ["pagequilt", "cudarc", "cudarc, pool never shrinks"];

/// What the program has before it allocates. Every side uses these very streams and handles.
struct Server<'a> {
    rig: &'a Rig,
    context: &'a Arc<CudaContext>,
    model: Model,
    kernels: Kernels,
    /// The workers', and then one that uploads the weights.
    streams: Vec<Arc<CudaStream>>,
    blas: Vec<CudaBlas>,
}

pub fn compare(
    rig: &Rig,
    cuda: &CudaDevice,
    report: &mut Report,
    rounds: u64,
    requests: usize,
) -> Result<()> {
    let context = cuda.context();
    ensure!(context.has_async_alloc(), "the driver has no pool to read cudarc's peak from");
    let streams = (0..=WORKERS).map(|_| context.new_stream()).collect::<Result<Vec<_>, _>>()?;
    let blas = streams[..WORKERS].iter().cloned().map(CudaBlas::new).collect::<Result<_, _>>()?;
    let server =
        Server { rig, context, model: Model::new(), kernels: Kernels::new(cuda)?, streams, blas };

    // cuBLAS loads its kernels on first use, which neither side should pay for.
    server.on_cudarc((0, requests), u64::MAX)?;
    let mut results = SIDES.map(|_| Vec::new());
    println!("{:37}{}", "", Summary::HEADING);
    for round in 0..rounds {
        for side in (0..SIDES.len()).map(|turn| (turn + round as usize) % SIDES.len()) {
            let (load, name) = ((round, requests), SIDES[side]);
            report.part(name, |_| {
                let (result, note) = match side {
                    0 => server.on_pagequilt(load)?,
                    1 => (server.on_cudarc(load, 0)?, String::new()),
                    _ => (server.on_cudarc(load, u64::MAX)?, String::new()),
                };
                println!(
                    "round {round:<3} {name:27}{}{note}",
                    Summary::of(std::slice::from_ref(&result))
                );
                results[side].push(result);
                Ok(())
            });
        }
    }
    ensure!(results.iter().all(|side| side.len() as u64 == rounds), "not every round ended");
    let summaries = results.each_ref().map(|rounds| Summary::of(rounds));
    SIDES.iter().zip(&summaries).for_each(|(name, all)| println!("all       {name:27}{all}"));

    let [ours, theirs, _] = summaries;
    report.expect(true, "every score is the host's");
    report.expect(ours.peak_bytes <= theirs.peak_bytes, "no more memory than cudarc");
    report.expect(ours.requests_a_second >= theirs.requests_a_second, "no less throughput");
    report.expect(ours.p99 <= theirs.p99, "no more latency at the 99th percentile");
    Ok(())
}

impl Server<'_> {
    fn run<M: Memory>(&self, memories: &[M], load: (u64, usize)) -> Result<Round> {
        let weights = &memories[WORKERS].upload(&self.model.weights)?;
        let worker = |(memory, blas)| Worker { memory, blas, kernels: &self.kernels, weights };
        let workers: Vec<_> = memories.iter().zip(&self.blas).map(worker).collect();
        load::run(&workers, load, Worker::serve, |tokens, scores| {
            let wrong = self.model.wrong(tokens, &scores);
            ensure!(wrong == 0, "{wrong} of a request's {} scores are wrong", tokens.len());
            Ok(())
        })
    }

    /// The peak is what the driver says that a trim gave back, plus any fall before that.
    fn on_pagequilt(&self, load: (u64, usize)) -> Result<(Round, String)> {
        let allocator = Arc::new(self.rig.allocator("")?);
        let streams = self.streams.iter().map(|stream| Stream::adopt(&allocator, stream.clone()));
        let streams = streams.collect::<Result<Vec<_>, _>>()?;
        let mut round = self.run(&streams, load)?;

        let (stats, free) = (allocator.stats(), self.rig.device.free_bytes()?);
        allocator.trim()?;
        let (returned, held) =
            (self.rig.device.free_bytes()?.saturating_sub(free), stats.reserved_bytes.all);
        round.peak_bytes = returned.max(held.current) + held.peak - held.current;
        let used = stats.allocated_bytes.all.peak >> 20;
        Ok((
            round,
            format!("  ({used} MiB in use, {} misses, {} moves)", stats.misses, stats.page_moves),
        ))
    }

    /// cudarc allocates from the device's default pool, and leaves its release threshold at 0. The
    /// peak is that pool's high-water mark.
    fn on_cudarc(&self, load: (u64, usize), release_threshold: u64) -> Result<Round> {
        self.context.synchronize()?;
        // SAFETY: the device is the context's, and both attributes are 64-bit integers.
        unsafe {
            let pool = device::get_mem_pool(self.context.cu_device())?;
            let set = |attribute, mut value: u64| {
                mem_pool::set_attribute(pool, attribute, (&raw mut value).cast())
            };
            set(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, release_threshold)?;
            mem_pool::trim_to(pool, 0)?;
            set(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0)?;
            let mut round = self.run(&self.streams, load)?;
            let peak = (&raw mut round.peak_bytes).cast();
            mem_pool::get_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, peak)?;
            self.context.synchronize()?;
            mem_pool::trim_to(pool, 0)?;
            Ok(round)
        }
    }
}
