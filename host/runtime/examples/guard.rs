//! Makes the same mistakes with and without guard mode. A fault ends a process's use of the GPU, so
//! each is made in a child process.

mod support;

use anyhow::{Context, Result, bail};
use clap::{Parser, ValueEnum};
use pagequilt_runtime::hal::{DriverError, ErrorKind};
use pagequilt_runtime::{Address, Device, Error, KIB, Request, Tag};
use std::process::{Command, ExitCode};
use support::rig::{Lane, Rig, Words};

const TAG: Tag = Tag::new("scores");

/// Shows what guard mode catches.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    common: support::Common,
    /// Make this one mistake here, and print what came of it
    #[arg(long)]
    mistake: Option<Mistake>,
    /// Make it in guard mode
    #[arg(long, requires = "mistake")]
    guard: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mistake {
    /// Stay inside the block
    None,
    /// Write just past the block's end
    Overrun,
    /// Write one word past a block whose size is not a multiple of the quantum
    SmallOverrun,
    /// Write to the block after its free
    UseAfterFree,
}

fn main() -> Result<ExitCode> {
    let Arguments { common, mistake, guard } = Arguments::parse();
    if let Some(mistake) = mistake {
        println!("{}", make(&Rig::new(Device::open(common.device)?)?, mistake, guard)?);
        return Ok(ExitCode::SUCCESS);
    }
    let fault = format!("fault beside {TAG}");
    let cases = [
        (Mistake::None, true, "silent"),
        (Mistake::Overrun, false, "silent"),
        (Mistake::Overrun, true, &fault),
        (Mistake::SmallOverrun, true, "found at the free"),
        (Mistake::UseAfterFree, false, "silent"),
        (Mistake::UseAfterFree, true, &fault),
    ];
    support::run(common, |_, report| {
        for (mistake, guard, expected) in cases {
            let name = mistake.to_possible_value().context("an unnamed mistake")?;
            let child = Command::new(std::env::current_exe()?)
                .args(std::env::args_os().skip(1))
                .args(["--mistake", name.get_name()])
                .args(guard.then_some("--guard"))
                .output()?;
            let said =
                String::from_utf8_lossy(&child.stdout) + String::from_utf8_lossy(&child.stderr);
            report.expect(
                child.status.success() && said.starts_with(expected),
                format_args!("mistake {}, guard {guard}: {}", name.get_name(), said.trim()),
            );
        }
        Ok(())
    })
}

fn make(rig: &Rig, mistake: Mistake, guard: bool) -> Result<String> {
    let allocator = rig.allocator(if guard { "guard:True" } else { "guard:False" })?;
    let lane = Lane::new(&allocator)?;
    let size = if mistake == Mistake::SmallOverrun { 1000 } else { 64 * KIB };
    let block = allocator.allocate_with(Request::new(size, lane.id).tagged(TAG))?;
    let start = block.address();
    let wait = || anyhow::Ok(rig.device.streams().synchronize_stream(lane.handle)?);
    rig.write(lane, &block, 1)?;
    wait()?;

    let mut block = Some(block);
    let stray = match mistake {
        Mistake::None => start,
        Mistake::Overrun | Mistake::SmallOverrun => Address(start.0 + size),
        Mistake::UseAfterFree => {
            block.take().map(|block| allocator.free(block)).transpose()?;
            start
        }
    };
    if let Err(error) = rig.write(lane, Words(stray, 4), 2).and_then(|()| wait()) {
        // A kernel's fault loses the device. A HAL refuses to fill what is not mapped.
        let kind = error.downcast_ref().map(DriverError::kind);
        if !matches!(kind, Some(ErrorKind::DeviceLost | ErrorKind::InvalidArgument)) {
            return Err(error);
        }
        return match allocator.lookup(stray) {
            Some(culprit) if culprit.address == start => Ok(format!(
                "fault beside {} ({:?}, {} bytes at {start}), at {stray}: {error}",
                culprit.tag, culprit.state, culprit.size
            )),
            other => bail!("{error}, but looking up {stray} gives {other:?}"),
        };
    }
    match block.map(|block| allocator.free(block)) {
        Some(Err(error @ Error::Overrun { .. })) => Ok(format!("found at the free: {error}")),
        freed => Ok(freed.transpose().map(|_| "silent".to_owned())?),
    }
}
