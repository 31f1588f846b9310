//! The core alone, with its tables in a `static`: the allocator takes nothing from the heap. It is
//! used from one thread, so it takes no lock either.

mod support;

use anyhow::{Result, ensure};
use clap::Parser;
use pagequilt::platform::{Borrowed, Local};
use pagequilt::{Allocator, Bytes, Capacity, Config, Error, MIB};
use std::process::ExitCode;
use std::sync::Mutex;
use support::rig::Lane;

const BUDGET: u64 = 256 * MIB;
const LIVE_BLOCKS: u32 = 64;
const CAPACITY: Capacity = Capacity::for_budget(BUDGET, LIVE_BLOCKS, 1);

/// The mutex only turns the `static` into a `&mut`.
static TABLES: Mutex<[u8; CAPACITY.metadata_bytes()]> = Mutex::new([0; CAPACITY.metadata_bytes()]);

/// Runs the allocator on tables whose size is fixed at compile time.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    common: support::Common,
}

fn main() -> Result<ExitCode> {
    support::run(Arguments::parse().common, |rig, report| {
        let mut tables = TABLES.lock().expect("nothing else takes this lock");
        let mut config = Config::default();
        config.limit = pagequilt::config::Limit::Bytes(BUDGET);
        let platform = Local::new(&rig.device);
        let mut allocator = Allocator::new(platform, &config, &CAPACITY, Borrowed(&mut *tables))?;
        println!("{} of tables", Bytes(CAPACITY.metadata_bytes() as u64));
        let id = allocator.create_stream()?;
        let lane = Lane { id, handle: allocator.stream_handle(id)? };

        // Each place holds blocks of changing size in turn, and the last round empties them all.
        let mut places = [const { None }; LIVE_BLOCKS as usize];
        for round in 0..=20 {
            for (place, seed) in places.iter_mut().zip(round * LIVE_BLOCKS..) {
                if let Some((block, seed)) = place.take() {
                    rig.check(lane, &block, seed)?;
                    allocator.free_mut(block)?;
                }
                if round < 20 {
                    let bytes = 4 * (1 + u64::from(seed).pow(3) % (3 * MIB / 4));
                    let block = allocator.allocate_mut(bytes, id)?;
                    rig.write(lane, &block, seed)?;
                    *place = Some((block, seed));
                }
            }
        }
        report.expect_contents("every block kept its contents")?;

        let refused = matches!(allocator.allocate_mut(BUDGET + 1, id), Err(Error::OutOfMemory(_)));
        report.expect(refused, "a request over the budget is refused");
        let peak = rig.peak_bytes()?;
        report.expect(peak <= BUDGET, format_args!("the device held at most {}", Bytes(peak)));
        ensure!(allocator.stats().allocation.all.current == 0, "blocks are still live");
        Ok(allocator.check()?)
    })
}
