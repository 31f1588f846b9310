//! A small inference server: four threads, each with a stream, take requests of changing length
//! through a gated MLP, and allocate every tensor as they go.
//!
//! On CUDA it runs kernels and cuBLAS, checks every score against the host, and compares pagequilt's
//! buffers with cudarc's own allocation: `server/memory.rs` is all that differs between them, and
//! `server/worker.rs` is the model. Elsewhere it makes the same allocations, with fills and copies.

mod server;
mod support;

use anyhow::Result;
use clap::Parser;
use pagequilt_runtime::{Allocator, Block, Device};
use server::load::{self, Summary, WORKERS};
use server::model::{HIDDEN, LAYERS, WIDTH};
use std::process::ExitCode;
use std::sync::atomic::{AtomicU32, Ordering};
use support::churn::lanes;
use support::rig::{Lane, Rig};

/// Serves a model, and reports peak memory, throughput and latency.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    common: support::Common,
    /// How many timed requests each thread answers in a round
    #[arg(long, default_value_t = 150, value_parser = clap::value_parser!(u16).range(1..))]
    requests: u16,
    /// How many rounds each allocator runs, on CUDA
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    rounds: u64,
}

fn main() -> Result<ExitCode> {
    let Arguments { common, requests, rounds } = Arguments::parse();
    support::run(common, |rig, report| {
        if let Device::Cuda(cuda) = &rig.device {
            return server::compare::compare(rig, cuda, report, rounds, requests.into());
        }
        let allocator = rig.allocator("")?;
        let serve = |&lane: &Lane, tokens: &[f32]| imitate(rig, &allocator, lane, tokens.len());
        let mut round =
            load::run(&lanes(&allocator, WORKERS)?, (0, requests.into()), serve, |_, ()| Ok(()))?;
        round.peak_bytes = rig.peak_bytes()?;
        println!("{}\n{}", Summary::HEADING, Summary::of(&[round]));
        report.expect_contents("every tensor held what was written to it")?;
        Ok(allocator.check()?)
    })
}

/// A request's tensors, each checked just before it is freed.
fn imitate(rig: &Rig, allocator: &Allocator, lane: Lane, rows: usize) -> Result<()> {
    static SEEDS: AtomicU32 = AtomicU32::new(0);
    let tensor = |width: usize| allocator.allocate((4 * rows * width) as u64, lane.id);
    let written = |width| -> Result<_> {
        let (block, seed) = (tensor(width)?, SEEDS.fetch_add(1, Ordering::Relaxed));
        rig.write(lane, &block, seed).map(|()| (block, seed))
    };
    let computed = |(from, seed): &(Block, u32), width| -> Result<_> {
        let block = tensor(width)?;
        rig.compute(lane, from, &block).map(|added| (block, seed + added))
    };
    let done = |(block, seed): (Block, u32)| -> Result<()> {
        rig.check(lane, &block, seed)?;
        Ok(allocator.free(block)?)
    };
    let mut state = written(WIDTH)?;
    for _ in 0..LAYERS {
        let (gates, values) = (written(HIDDEN)?, written(HIDDEN)?);
        let hidden = computed(&gates, HIDDEN)?;
        [gates, values].into_iter().try_for_each(done)?;
        let (change, sum) = (written(WIDTH)?, computed(&state, WIDTH)?);
        [hidden, change, std::mem::replace(&mut state, sum)].into_iter().try_for_each(done)?;
    }
    done(state)?;
    Ok(rig.device.streams().synchronize_stream(lane.handle)?)
}
