//! A key-value cache of 4,096 buffers that grow at fixed addresses, with a thread that grows them
//! ahead of the decoder. Growth is timed beside the bare driver calls.

mod support;

use anyhow::{Result, ensure};
use clap::Parser;
use pagequilt_hal_support::{CallMode, Driver, Raw};
use pagequilt_runtime::config::Limit;
use pagequilt_runtime::hal::{self, DeviceSet, PageFlags};
use pagequilt_runtime::{Allocator, Bytes, Device, Error, GrowableId, GrowableOptions, MIB, Span};
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;
use support::rig::{Lane, Rig};
use support::{Report, timed};

const PAGE: u64 = 2 * MIB;
const MAX_BYTES: u64 = 64 * MIB;

/// What one step of decoding appends to each buffer.
const STEP: u64 = 3 * MIB / 4;
const STEPS: u64 = 4;

/// A sequence's buffers, a key and a value one for each layer, grow together.
const GROUP: usize = 64;
const ROUNDS: usize = 3;

/// Grows and shrinks thousands of buffers in place.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    common: support::Common,
    /// How many buffers. Each takes up to 4 MiB
    #[arg(long, default_value_t = 4096, value_parser = clap::value_parser!(u16).range(2..))]
    buffers: u16,
}

fn main() -> Result<ExitCode> {
    let Arguments { common, buffers } = Arguments::parse();
    support::run(common, |rig, report| {
        report.part("decoding", |report| decode(rig, report, buffers.into()));
        match &rig.device {
            Device::Cuda(cuda) => time_growth(rig, report, cuda.driver(), buffers.into()),
            Device::Hip(hip) => time_growth(rig, report, hip.driver(), buffers.into()),
            _ => Ok(()),
        }
    })
}

struct Cache {
    allocator: Allocator,
    lane: Lane,
    buffers: Vec<GrowableId>,
}

impl Cache {
    fn new(rig: &Rig, count: usize) -> Result<Self> {
        let allocator = rig.allocator("")?;
        let lane = Lane::new(&allocator)?;
        let options = GrowableOptions::new(MAX_BYTES, lane.id).page_size(PAGE);
        let buffers = (0..count).map(|_| allocator.create_growable(options));
        Ok(Self { buffers: buffers.collect::<Result<_, _>>()?, allocator, lane })
    }

    fn grow(&self, buffers: &[GrowableId], len: u64) -> Result<(), Error> {
        self.allocator.grow(&buffers.iter().map(|&buffer| (buffer, len)).collect::<Vec<_>>())
    }

    fn grow_all(&self, len: u64) -> Result<(), Error> {
        self.buffers.chunks(GROUP).try_for_each(|sequence| self.grow(sequence, len))
    }

    fn spans(&self) -> Result<Vec<Span>, Error> {
        self.buffers.iter().map(|&buffer| self.allocator.growable_span(buffer)).collect()
    }

    /// Calls `work` with each buffer's part for a step, and a seed that no other part has.
    fn each_part(&self, step: u64, work: impl Fn(Span, u32) -> Result<()>) -> Result<()> {
        let mut parts = self.spans()?.into_iter().zip((step as u32) << 16..);
        parts.try_for_each(|(span, seed)| work(span.range(step * STEP, STEP)?, seed))
    }
}

fn decode(rig: &Rig, report: &mut Report, count: usize) -> Result<()> {
    let cache = &Cache::new(rig, count)?;
    let (allocator, lane) = (&cache.allocator, cache.lane);
    let check = |step| cache.each_part(step, |part, seed| rig.check(lane, part, seed));
    let addresses = || cache.spans().map(|all| all.iter().map(Span::address).collect::<Vec<_>>());
    let first_addresses = addresses()?;

    // The decoder never calls the driver for memory: the next step's pages are mapped meanwhile.
    std::thread::scope(|scope| {
        let (grown, ready) = mpsc::sync_channel(0);
        scope.spawn(move || {
            (0..STEPS)
                .try_for_each(|step| grown.send(cache.grow_all((step + 1) * STEP).map(|()| step)))
        });
        ready
            .into_iter()
            .try_for_each(|step| cache.each_part(step?, |part, seed| rig.write(lane, part, seed)))
    })?;
    (0..STEPS).try_for_each(check)?;
    let held = allocator.stats().reserved_bytes.all.current;
    report
        .expect_contents(format_args!("{count} buffers kept their contents, in {}", Bytes(held)))?;
    report.expect(addresses()? == first_addresses, "no buffer moved");

    // One page more than the limit allows is enough to fail a whole group.
    allocator.set_limit(Limit::Bytes(held + PAGE))?;
    let before = cache.spans()?;
    let refused = matches!(cache.grow(&cache.buffers[..2], 3 * PAGE), Err(Error::OutOfMemory(_)));
    report
        .expect(refused && cache.spans()? == before, "a group that does not fit changes no length");
    allocator.set_limit(Limit::Fraction(1.0))?;

    // Half of the sequences are cut short under queued checks, and the others take their pages.
    check(STEPS - 1)?;
    let (short, long) = cache.buffers.split_at(count.div_ceil(2));
    short.iter().try_for_each(|&buffer| allocator.shrink(buffer, STEP))?;
    let created = allocator.stats().num_device_alloc;
    cache.grow(long, 3 * PAGE)?;
    let created = allocator.stats().num_device_alloc - created;
    report.expect(created == 0, format_args!("growth after a shrink created {created} pages"));
    for &buffer in long {
        rig.write(lane, allocator.growable_span(buffer)?.range(2 * PAGE, PAGE)?, u32::MAX)?;
    }
    check(0)?;
    report.expect_contents("what was kept is intact")?;

    cache.buffers.iter().try_for_each(|&buffer| allocator.free_growable(buffer))?;
    allocator.trim()?;
    let left = allocator.stats().reserved_bytes.all.current;
    report.expect(left == 0, format_args!("freeing and trimming leave {}", Bytes(left)));
    Ok(allocator.check()?)
}

/// Gives each buffer a new page through the allocator, and as many ranges one through the driver
/// alone. A driver's speed drifts, so the two take turns every few milliseconds.
fn time_growth(rig: &Rig, report: &mut Report, driver: &impl Driver, count: usize) -> Result<()> {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let cache = Cache::new(rig, count)?;
        let mut bare = Bare::new(driver, DeviceSet::only(rig.device.ordinal()), count)?;
        let mut times = [Duration::ZERO; 2];
        for (turn, sequence) in cache.buffers.chunks(GROUP).enumerate() {
            for side in [turn % 2, 1 - turn % 2] {
                times[side] += match side {
                    0 => timed(|| cache.grow(sequence, PAGE))?,
                    _ => timed(|| bare.grow(sequence.len()))?,
                };
            }
        }
        ensure!(cache.allocator.stats().num_device_alloc == count as u64, "pages were not new");
        bare.free()?;
        rounds.push(times);
    }
    let per_page =
        |side: usize| rounds.iter().map(|it| it[side]).sum::<Duration>() / (ROUNDS * count) as u32;
    let (ours, bare) = (per_page(0), per_page(1));
    let ratio = ours.div_duration_f64(bare);
    report.expect(
        ratio <= 1.2,
        format_args!(
            "growing takes {ours:.1?} a page, {ratio:.2} times the bare calls' {bare:.1?}"
        ),
    );
    println!("       every round, as [growing, bare calls]: {rounds:.0?}");
    Ok(())
}

/// Ranges like the buffers', whose first pages are mapped with create, map and set access.
struct Bare<'a, D> {
    driver: &'a D,
    device: DeviceSet,
    ranges: Vec<u64>,
    pages: Vec<Raw>,
}

impl<'a, D: Driver> Bare<'a, D> {
    fn new(driver: &'a D, device: DeviceSet, count: usize) -> hal::Result<Self> {
        // SAFETY: the driver is entered, and the call takes no handle.
        let reserve = || (0..count).map(|_| unsafe { driver.reserve(MAX_BYTES, PAGE) }).collect();
        let ranges = driver.enter(CallMode::Direct, reserve)?;
        Ok(Self { driver, device, ranges, pages: Vec::with_capacity(count) })
    }

    fn grow(&mut self, count: usize) -> hal::Result<()> {
        let mut unmapped = self.ranges[self.pages.len()..].iter().take(count);
        // SAFETY: the driver is entered, and each range is ours and has no page yet.
        let map = |&at| unsafe {
            let page = self.driver.create_page(PAGE, PageFlags::empty())?;
            self.driver.map(at, PAGE, page)?;
            self.pages.push(page);
            self.driver.set_access(at, PAGE, self.device, true)
        };
        self.driver.enter(CallMode::Direct, || unmapped.try_for_each(map))
    }

    fn free(self) -> hal::Result<()> {
        // SAFETY: the driver is entered. No work has used the pages, and each goes back once.
        self.driver.enter(CallMode::Direct, || unsafe {
            for (&at, &page) in self.ranges.iter().zip(&self.pages) {
                self.driver.unmap(at, PAGE)?;
                self.driver.release_page(page)?;
            }
            self.ranges.iter().try_for_each(|&at| self.driver.unreserve(at, MAX_BYTES))
        })
    }
}
