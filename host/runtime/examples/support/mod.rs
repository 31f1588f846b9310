//! What the examples share: the command line, checkable work, and the verdict.
#![allow(dead_code, unreachable_pub, reason = "each example uses a part of this")]

pub mod churn;
pub mod rig;

use anyhow::Result;
use pagequilt_runtime::{Device, DeviceChoice};
use rig::Rig;
use std::fmt::Display;
use std::process::ExitCode;
use std::time::{Duration, Instant};

/// The arguments that every example takes.
#[derive(clap::Args, Clone, Copy)]
pub struct Common {
    /// auto, mock, cuda[:N] or hip[:N]
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,
}

/// Prints each claim with its outcome. A failure does not stop the example.
pub struct Report<'a> {
    rig: &'a Rig,
    failures: u32,
    mismatches: u64,
}

impl Report<'_> {
    pub fn expect(&mut self, holds: bool, claim: impl Display) {
        println!("{} {claim}", if holds { "ok    " } else { "FAILED" });
        self.failures += u32::from(!holds);
    }

    /// Waits for the device, and expects every check since the last call to have passed.
    pub fn expect_contents(&mut self, claim: impl Display) -> Result<()> {
        let before = std::mem::replace(&mut self.mismatches, self.rig.mismatches()?);
        match self.mismatches - before {
            0 => self.expect(true, claim),
            wrong => self.expect(false, format_args!("{claim}: {wrong} mismatches")),
        }
        Ok(())
    }

    /// Runs a part whose error should not keep the others from running.
    pub fn part(&mut self, name: &str, part: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = part(self) {
            self.expect(false, format_args!("{name}: {error:#}"));
        }
    }
}

/// Runs an example on the chosen device. On the mock it must also leave no violation and no leak.
pub fn run(
    common: Common,
    example: impl FnOnce(&Rig, &mut Report) -> Result<()>,
) -> Result<ExitCode> {
    let rig = Rig::new(Device::open(common.device)?)?;
    println!("on {}", rig.device);
    let mut report = Report { rig: &rig, failures: 0, mismatches: 0 };
    report.part("stopped early", |report| example(&rig, report));
    if let Device::Mock(mock) = &rig.device {
        let verdict = mock.verdict();
        verdict.iter().take(10).for_each(|violation| println!("       {violation}"));
        report.expect(verdict.is_empty(), "the mock saw no violation and no leak");
    }
    Ok(if report.failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs `work` on a thread for each item, and gives all the results or the first error.
pub fn in_parallel<I: Send, R: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> =
            items.into_iter().map(|item| scope.spawn(move || work(item))).collect();
        let join = |thread: std::thread::ScopedJoinHandle<_>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(join).collect()
    })
}

pub fn timed<E: Into<anyhow::Error>>(work: impl FnOnce() -> Result<(), E>) -> Result<Duration> {
    let start = Instant::now();
    work().map(|()| start.elapsed()).map_err(Into::into)
}

/// The sample that `percent` of them do not exceed.
pub fn percentile<T: Ord + Copy + Default>(
    samples: impl IntoIterator<Item = T>,
    percent: usize,
) -> T {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_unstable();
    let rank = (samples.len() * percent).div_ceil(100).max(1);
    samples.get(rank - 1).copied().unwrap_or_default()
}
