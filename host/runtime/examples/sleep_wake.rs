//! Puts a model's weights to sleep: their pages go back to the device, their contents wait in pinned
//! host memory, and their addresses stay. Saving and restoring are timed beside one plain copy.

mod support;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use pagequilt_runtime::hal::HostHandle;
use pagequilt_runtime::{Address, Bytes, Contents, Error, GIB, PoolOptions, Request};
use std::process::ExitCode;
use std::time::Duration;
use support::rig::{Lane, Rig};
use support::{percentile, timed};

const TENSORS: u64 = 32;
const ROUNDS: usize = 3;

/// Pauses and resumes a pool, and times it.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    common: support::Common,
    /// The size of the weights. Twice as much is needed, on the device and on the host
    #[arg(long, default_value = "8GiB")]
    size: Bytes,
}

fn main() -> Result<ExitCode> {
    let Arguments { common, size } = Arguments::parse();
    support::run(common, |rig, report| {
        ensure!(size.0 >= 4 * TENSORS, "--size must be at least {} bytes", 4 * TENSORS);
        let allocator = rig.allocator("")?;
        let (lane, pool) = (Lane::new(&allocator)?, allocator.create_pool(PoolOptions::default())?);
        let request = Request::new(size.0 / TENSORS / 4 * 4, lane.id).in_pool(pool);
        let weights: Vec<_> =
            (0..TENSORS).map(|_| allocator.allocate_with(request)).collect::<Result<_, _>>()?;
        let tensors = |round: usize| weights.iter().zip(1000 * round as u32..);
        let write = |round| tensors(round).try_for_each(|(it, seed)| rig.write(lane, it, seed));
        let check = |round| tensors(round).try_for_each(|(it, seed)| rig.check(lane, it, seed));
        let bytes = allocator.pool_stats(pool)?.reserved_bytes;

        write(0)?;
        allocator.synchronize()?;
        let awake = rig.device.free_bytes()?;
        let first_pause = timed(|| allocator.pause(pool, Contents::Save))?;
        let share = rig.device.free_bytes()?.saturating_sub(awake) as f64 / bytes as f64;
        report.expect(
            share >= 0.99,
            format_args!(
                "{:.2}% of the pool's {} went back to the device",
                100.0 * share,
                Bytes(bytes)
            ),
        );
        let refused = allocator.allocate_with(request) == Err(Error::PoolPaused);
        report.expect(refused, "the paused pool refuses requests");

        // The driver's own allocation takes the memory that the weights left, and overwrites it.
        let plain = PlainCopy::new(rig, lane, bytes)?;
        allocator.resume(pool)?;
        check(0)?;
        report.expect_contents("the weights are back at their addresses")?;

        let mut rounds = Vec::new();
        for round in 1..=ROUNDS {
            write(round)?;
            allocator.synchronize()?;
            let (out, pause) =
                (plain.time(true)?, timed(|| allocator.pause(pool, Contents::Save))?);
            let (back, resume) = (plain.time(false)?, timed(|| allocator.resume(pool))?);
            check(round)?;
            rounds.push([pause, out, resume, back]);
        }
        report
            .expect_contents(format_args!("and after {ROUNDS} more pauses, with new contents"))?;
        plain.free()?;

        if !rig.is_mock() {
            let [pause, out, resume, back] =
                [0, 1, 2, 3].map(|column| percentile(rounds.iter().map(|round| round[column]), 50));
            println!(
                "       the first pause, which pins the host buffer, took {first_pause:.0?}; later ones {pause:.0?}"
            );
            let speed = |time: Duration| bytes as f64 / GIB as f64 / time.as_secs_f64();
            for (name, ours, copy) in [("saving", pause, out), ("restoring", resume, back)] {
                let (ours, copy) = (speed(ours), speed(copy));
                report.expect(
                    ours >= 0.8 * copy,
                    format_args!(
                        "{name} runs at {ours:.1} GiB/s, {:.0}% of one pinned copy's {copy:.1} GiB/s",
                        100.0 * ours / copy
                    ),
                );
            }
        }
        Ok(allocator.check()?)
    })
}

/// One allocation of the driver's and one pinned buffer, with no allocator between them.
struct PlainCopy<'a> {
    rig: &'a Rig,
    lane: Lane,
    device: Address,
    host: HostHandle,
    bytes: u64,
}

impl<'a> PlainCopy<'a> {
    fn new(rig: &'a Rig, lane: Lane, bytes: u64) -> Result<Self> {
        let device = rig.device.plain_memory().context("no plain memory")?.allocate(bytes)?;
        let host = rig.device.host_memory().context("no pinned memory")?.allocate_host(bytes)?;
        rig.write(lane, support::rig::Words(device, bytes), u32::MAX)?;
        Ok(Self { rig, lane, device, host, bytes })
    }

    fn time(&self, to_host: bool) -> Result<Duration> {
        let copies = self.rig.device.host_memory().context("no pinned memory")?;
        timed(|| {
            match to_host {
                true => copies.save(self.lane.handle, self.device, self.host, 0, self.bytes)?,
                false => copies.restore(self.lane.handle, self.host, 0, self.device, self.bytes)?,
            }
            self.rig.device.streams().synchronize_stream(self.lane.handle)
        })
    }

    fn free(self) -> Result<()> {
        self.rig.device.host_memory().context("no pinned memory")?.free_host(self.host)?;
        Ok(self
            .rig
            .device
            .plain_memory()
            .context("no plain memory")?
            .free(self.device, self.bytes)?)
    }
}
