//! Clients that send requests back to back, and what is measured of them.

use super::model;
use crate::support::{in_parallel, percentile};
use anyhow::Result;
use pagequilt_runtime::MIB;
use std::fmt;
use std::time::{Duration, Instant};

pub const WORKERS: usize = 4;

#[derive(Default)]
pub struct Round {
    pub peak_bytes: u64,
    time: Duration,
    latencies: Vec<Duration>,
}

/// Has each worker answer `count` requests, after a quarter as many to warm up, and checks every
/// answer once the clock has stopped. The same seed gives the same requests.
pub fn run<W: Sync, A: Send>(
    workers: &[W],
    (seed, count): (u64, usize),
    serve: impl Fn(&W, &[f32]) -> Result<A> + Sync,
    check: impl Fn(&[f32], A) -> Result<()>,
) -> Result<Round> {
    let mut round = Round::default();
    for (phase, count) in [(0, count / 4), (1, count)] {
        let seeds = (2 * seed + phase) * WORKERS as u64..;
        let clients: Vec<_> =
            seeds.take(WORKERS).map(|seed| model::requests(seed, count)).collect();
        let start = Instant::now();
        let answers = in_parallel(workers.iter().zip(&clients), |(worker, requests)| {
            let answer = |tokens: &Vec<f32>| {
                let start = Instant::now();
                Ok((serve(worker, tokens)?, start.elapsed()))
            };
            requests.iter().map(answer).collect::<Result<Vec<_>>>()
        })?;
        round = Round { time: start.elapsed(), ..Round::default() };
        for (tokens, (answer, latency)) in
            clients.iter().flatten().zip(answers.into_iter().flatten())
        {
            check(tokens, answer)?;
            round.latencies.push(latency);
        }
    }
    Ok(round)
}

/// The highest peak of some rounds, and the speed of all their requests together.
pub struct Summary {
    pub peak_bytes: u64,
    pub requests_a_second: f64,
    pub p99: Duration,
    median: Duration,
}

impl Summary {
    pub const HEADING: &str = "peak MiB  requests/s     median        p99";

    pub fn of(rounds: &[Round]) -> Self {
        let latencies = || rounds.iter().flat_map(|round| round.latencies.iter().copied());
        let time: Duration = rounds.iter().map(|round| round.time).sum();
        Self {
            peak_bytes: rounds.iter().map(|round| round.peak_bytes).max().unwrap_or(0),
            requests_a_second: latencies().count() as f64 / time.as_secs_f64(),
            p99: percentile(latencies(), 99),
            median: percentile(latencies(), 50),
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { peak_bytes, requests_a_second: rate, p99, median } = self;
        write!(f, "{:8} {rate:11.0} {median:10.2?} {p99:10.2?}", peak_bytes.div_ceil(MIB))
    }
}
