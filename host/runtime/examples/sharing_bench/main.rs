//! What sharing costs, and that it leaves nothing behind.
//!
//! ```text
//! cargo run --release -p pagequilt-runtime --example sharing_bench -- lend --device cuda
//! cargo run --release -p pagequilt-runtime --example sharing_bench -- meet --device cuda --ranks 4
//! ```

mod lend;
mod meet;
#[path = "../ranks/mod.rs"]
mod ranks;

use clap::{Parser, ValueEnum};
use pagequilt_runtime::Bytes;
use ranks::{Launch, Result};
use std::process::ExitCode;
use std::time::Duration;

/// Measures sharing between processes.
#[derive(Debug, Parser)]
struct Options {
    what: What,
    #[command(flatten)]
    launch: Launch,
    /// How many rounds: by default 1,000 to lend, and 100 to meet.
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// The size of each block or buffer.
    #[arg(long, default_value = "1MiB")]
    size: Bytes,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum What {
    /// Rank 0 exports a new block, and the others import and release it. Fails if descriptors or
    /// device memory do not end where they began.
    Lend,
    /// Times the meeting for symmetric memory beside its bare driver calls.
    Meet,
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times.get(times.len() / 2).copied().unwrap_or_default()
}

fn run(options: &Options) -> Result {
    options.launch.run(|rank| match options.what {
        What::Lend => lend::run(rank, options.size.0, options.rounds.unwrap_or(1000)),
        What::Meet => meet::run(rank, options.size.0, options.rounds.unwrap_or(100)),
    })
}

fn main() -> ExitCode {
    ranks::exit_code(run(&Options::parse()))
}

/// One test, since it counts the process's descriptors.
#[test]
fn both_measurements_run_on_the_mock() {
    for what in ["lend", "meet"] {
        run(&Options::parse_from(["bench", what, "--device=mock", "--ranks=3", "--rounds=20"]))
            .unwrap();
    }
}
