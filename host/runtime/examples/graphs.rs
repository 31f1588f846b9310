//! Captures a graph while other threads allocate, then replays it after churn, after a trim, and
//! after its pool was paused and resumed.

mod support;

use anyhow::{Context, Result};
use clap::Parser;
use pagequilt_runtime::config::Limit;
use pagequilt_runtime::hal::{GraphHandle, Graphs};
use pagequilt_runtime::{Allocator, Block, Bytes, Contents, MIB, PoolId, PoolOptions, Request};
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use support::churn::{Churn, lanes};
use support::rig::{Lane, Rig};

const BYTES: u64 = 24 * MIB;
const STEPS: usize = 6;

/// Shows that a captured graph keeps giving the right result.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    common: support::Common,
}

fn main() -> Result<ExitCode> {
    support::run(Arguments::parse().common, |rig, report| {
        let graphs = rig.device.graphs().context("the device has no graphs")?;
        let allocator = rig.allocator("")?;
        let (others, churn) = (lanes(&allocator, 4)?, Churn::new(rig, &allocator, 128 * MIB));
        let churn_a_while = || churn.run(&others, |done| done < 50);
        // Loading the device's own kernels is no part of what a capture must survive.
        rig.probe()?.delay(others[0].handle, Duration::ZERO)?;

        let pool = allocator.create_pool(PoolOptions::default())?;
        let mut graph = Graph::capture(rig, graphs, &allocator, pool, churn_a_while)?;
        let stats = allocator.stats();
        report.expect(
            stats.misses > 0,
            format_args!(
                "captured while other threads used {} blocks, with {} misses and {} page moves",
                churn.blocks.load(Relaxed),
                stats.misses,
                stats.page_moves
            ),
        );
        graph.replay()?;
        report.expect_contents("the right result after the capture")?;

        report.part("churn", |report| {
            // Short of memory, the other threads would take the graph's idle pages if they could.
            let limit = allocator.pool_stats(pool)?.reserved_bytes + 384 * MIB;
            allocator.trim()?;
            allocator.set_limit(Limit::Bytes(limit))?;
            for _ in 0..10 {
                graph.replay()?;
                churn_a_while()?;
            }
            graph.replay()?;
            allocator.set_limit(Limit::Fraction(1.0))?;
            let moves = allocator.stats().page_moves;
            report.expect_contents(format_args!("the right result through churn ({moves} moves)"))
        });
        report.part("trim", |report| {
            let trimmed = Bytes(allocator.trim()?);
            graph.replay()?;
            report.expect_contents(format_args!("the right result after a trim of {trimmed}"))
        });
        for contents in [Contents::Save, Contents::Discard] {
            report.part("pause", |report| {
                allocator.pause(pool, contents)?;
                churn_a_while()?;
                allocator.resume(pool)?;
                if contents == Contents::Save {
                    graph.check()?;
                }
                graph.replay()?;
                report
                    .expect_contents(format_args!("the right result after a pause ({contents:?})"))
            });
        }

        graphs.release_graph(graph.handle)?;
        allocator.free(graph.input)?;
        allocator.free(graph.output)?;
        // One reference is the graph's, and one is from creating the pool.
        allocator.release_pool(pool)?;
        allocator.release_pool(pool)?;
        allocator.trim()?;
        let left = allocator.stats().reserved_bytes.all.current;
        report.expect(left == 0, format_args!("releasing the pool leaves {}", Bytes(left)));
        Ok(allocator.check()?)
    })
}

struct Graph<'a> {
    rig: &'a Rig,
    graphs: &'a dyn Graphs,
    handle: GraphHandle,
    lane: Lane,
    input: Block,
    output: Block,
    /// The input's seed, and what the graph adds to it.
    seed: u32,
    added: u32,
}

impl<'a> Graph<'a> {
    /// Captures a chain of steps, each into a new block, and calls `meanwhile` after each.
    fn capture(
        rig: &'a Rig,
        graphs: &'a dyn Graphs,
        allocator: &Allocator,
        pool: PoolId,
        meanwhile: impl Fn() -> Result<()>,
    ) -> Result<Self> {
        let lane = Lane::new(allocator)?;
        let input = allocator.allocate_with(Request::new(BYTES, lane.id).in_pool(pool))?;
        let capture = allocator.scoped_capture(pool)?;
        let route = allocator.scoped_route(pool, Some(lane.id))?;
        graphs.begin_capture(lane.handle)?;
        let steps = || -> Result<_> {
            let mut last = allocator.allocate(BYTES, lane.id)?;
            let mut added = rig.compute(lane, &input, &last)?;
            for _ in 1..STEPS {
                meanwhile()?;
                let next = allocator.allocate(BYTES, lane.id)?;
                added += rig.compute(lane, &last, &next)?;
                // The graph still uses this address, so the pool keeps its pages.
                allocator.free(std::mem::replace(&mut last, next))?;
            }
            Ok((last, added))
        };
        let (steps, handle) = (steps(), graphs.end_capture(lane.handle));
        drop(route);
        let ((output, added), handle) = (steps?, handle.context("the capture broke")?);
        capture.finish()?;
        Ok(Self { rig, graphs, handle, lane, input, output, seed: 0, added })
    }

    /// Each replay has a new input, so an old output cannot pass for its result.
    fn replay(&mut self) -> Result<()> {
        self.seed += 1000;
        self.rig.write(self.lane, &self.input, self.seed)?;
        self.graphs.launch(self.handle, self.lane.handle)?;
        self.check()
    }

    fn check(&self) -> Result<()> {
        self.rig.check(self.lane, &self.output, self.seed + self.added)
    }
}
