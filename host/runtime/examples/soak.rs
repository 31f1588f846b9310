//! Eight threads on eight streams allocate random sizes under a tight limit. Every word of every
//! block is written and checked on the device.

mod support;

use anyhow::Result;
use clap::Parser;
use pagequilt_runtime::{Bytes, MIB};
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use support::churn::{Churn, lanes};
use support::{Report, rig::Rig};

const THREADS: usize = 8;
const SHARE: u64 = 256 * MIB;

/// About what the threads keep live on average, so that many requests meet it and some are refused.
const LIMIT: u64 = THREADS as u64 * SHARE * 13 / 16;

/// A driver keeps a few page tables of its own.
const DRIVER_KEEPS: u64 = 4 * MIB;

/// Soaks the allocator with threads, streams and a tight limit.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    common: support::Common,
    /// How long to run [default: 120 on a GPU, 2 on the mock]
    #[arg(long)]
    seconds: Option<u32>,
}

fn main() -> Result<ExitCode> {
    let Arguments { common, seconds } = Arguments::parse();
    support::run(common, |rig, report| {
        // The driver takes memory for good when a kernel or a stream is first used.
        println!("warming up");
        soak(rig, report, Duration::from_millis(500))?;
        let before = rig.device.free_bytes()?;

        let seconds = seconds.unwrap_or(if rig.is_mock() { 2 } else { 120 });
        println!("{THREADS} threads for {seconds} s under a limit of {}", Bytes(LIMIT));
        report.part("the soak", |report| soak(rig, report, Duration::from_secs(seconds.into())));
        let after = rig.device.free_bytes()?;
        report.expect(
            before.saturating_sub(after) <= if rig.is_mock() { 0 } else { DRIVER_KEEPS },
            format_args!("free device memory is back: {before} bytes before, {after} after"),
        );
        Ok(())
    })
}

fn soak(rig: &Rig, report: &mut Report, duration: Duration) -> Result<()> {
    let allocator = rig.allocator(&format!("limit:{LIMIT}B"))?;
    let (churn, end) = (Churn::new(rig, &allocator, SHARE), Instant::now() + duration);
    churn.run(&lanes(&allocator, THREADS)?, |done| done < 32 || Instant::now() < end)?;
    let (blocks, bytes) = (churn.blocks.load(Relaxed), Bytes(churn.bytes.load(Relaxed)));
    report.expect_contents(format_args!("no wrong word in {blocks} blocks, {bytes} in all"))?;

    let stats = allocator.stats();
    println!(
        "       {} misses, {} at the limit, {} refused; {} page moves, {} device waits, {} host waits",
        stats.misses,
        stats.num_alloc_retries,
        churn.refusals.load(Relaxed),
        stats.page_moves,
        stats.device_waits,
        stats.host_waits,
    );
    let held = rig.peak_bytes()?;
    report.expect(held <= LIMIT, format_args!("it held at most {}", Bytes(held)));
    allocator.check()?;
    allocator.trim()?;
    let left = allocator.stats().reserved_bytes.all.current;
    report.expect(left == 0, format_args!("a trim leaves {}", Bytes(left)));
    Ok(())
}
