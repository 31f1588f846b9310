//! An allocator on the device under test, and blocks whose contents are checked.

use crate::rig::Rig;
use crate::step::{Step, Stop, WORD, skip_if};
use pagequilt::config::{Backing, CrossStream, Limit};
use pagequilt::hal::{self, Device, DriverError, ErrorKind, Quirks, StreamHandle};
use pagequilt::platform::{Borrowed, Relax, SpinLock};
use pagequilt::{
    Address, Allocator, Block, Capacity, Config, MIB, Platform, PoolOptions, StreamId,
};
use std::sync::atomic::{AtomicU32, Ordering};

/// The most that an allocator under test may hold.
pub(super) const LIMIT: u64 = 256 * MIB;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Paged,
    Plain,
    Ordered,
    Dedicated,
    Custom,
    Arena,
    Guarded,
}

pub(super) struct Yield;

impl Relax for Yield {
    fn relax() {
        std::thread::yield_now();
    }
}

/// Its custom backing is the device's plain allocation.
pub(super) struct Host<'a>(&'a (dyn Device + Send + Sync));

impl<'a> Platform for Host<'a> {
    type Device = &'a (dyn Device + Send + Sync);
    type Storage = Borrowed<'a>;
    type FastLock<T> = SpinLock<T, Yield>;
    type SlowLock<T> = SpinLock<T, Yield>;

    fn device(&self) -> &Self::Device {
        &self.0
    }

    fn allocate_custom(&self, _: u64, bytes: u64, _: Option<StreamHandle>) -> hal::Result<Address> {
        let missing = DriverError::new(ErrorKind::Unsupported, "allocate", 0);
        self.0.plain_memory().ok_or(missing)?.allocate(bytes)
    }

    fn free_custom(&self, _: u64, at: Address, bytes: u64) {
        // A failure shows as memory that did not return.
        _ = self.0.plain_memory().map(|plain| plain.free(at, bytes));
    }
}

/// A live block, and the word that was queued to fill it.
pub(super) struct Filled {
    pub(super) block: Block,
    pub(super) stream: StreamId,
    pub(super) word: u32,
}

pub(super) struct Bench<'a> {
    pub(super) rig: &'a Rig,
    pub(super) allocator: Allocator<Host<'a>>,
    pub(super) streams: [StreamId; 2],
    pub(super) kind: Kind,
    next_word: AtomicU32,
}

/// Runs a case, which is to free its blocks, and then checks contents and the allocator's books.
pub(super) fn run(rig: &Rig, kind: Kind, case: fn(&Bench<'_>) -> Step) -> Step {
    run_with(rig, kind, Config::default(), case)
}

/// The same, under the contract of PyTorch and CuPy.
pub(super) fn run_all_finished(rig: &Rig, kind: Kind, case: fn(&Bench<'_>) -> Step) -> Step {
    let mut config = Config::default();
    config.cross_stream = CrossStream::AllFinished;
    run_with(rig, kind, config, case)
}

fn run_with(rig: &Rig, kind: Kind, mut config: Config, case: fn(&Bench<'_>) -> Step) -> Step {
    let probe = rig.clean_probe()?;
    skip_if(rig.device.free_bytes()? < 2 * LIMIT, "too little memory is free")?;
    config.backing = backing(rig, kind)?;
    config.limit = Limit::Bytes(LIMIT);
    config.guard = kind == Kind::Guarded;
    let mut capacity = Capacity::for_budget(4 * LIMIT, 256, 4);
    capacity.pools = 3;
    capacity.free_lists *= 3;
    let mut tables = vec![0; capacity.metadata_bytes()];
    let allocator = Allocator::new(Host(&*rig.device), &config, &capacity, Borrowed(&mut tables))?;
    let streams = [allocator.create_stream()?, allocator.create_stream()?];
    let bench = Bench { rig, allocator, streams, kind, next_word: AtomicU32::new(WORD) };

    case(&bench)?;
    ensure!(probe.mismatches()? == 0, "a block did not keep its contents");
    bench.allocator.check().map_err(Stop::fail)?;
    let live = bench.allocator.stats().allocated_bytes.all.current;
    ensure!(live == 0, "{live} bytes count as allocated after every block was freed");
    Ok(())
}

fn backing(rig: &Rig, kind: Kind) -> Step<Backing> {
    match kind {
        Kind::Paged | Kind::Guarded => rig.virtual_memory().map(|_| Backing::Paged),
        Kind::Dedicated => rig.virtual_memory().map(|_| Backing::Dedicated),
        Kind::Plain => rig.plain_memory().map(|_| Backing::Plain),
        Kind::Custom => rig.plain_memory().map(|_| Backing::Custom(1)),
        Kind::Ordered => rig.ordered_memory().map(|_| Backing::Ordered),
        Kind::Arena => rig.buffer(LIMIT).map(|base| Backing::Arena { base, bytes: LIMIT }),
    }
}

impl Bench<'_> {
    pub(super) fn handle(&self, stream: StreamId) -> Step<StreamHandle> {
        Ok(self.allocator.stream_handle(stream)?)
    }

    pub(super) fn lag(&self, stream: StreamId) -> Step {
        self.rig.lag(self.handle(stream)?)
    }

    /// Pages are named, since a pool does not get them by default where mappings lose writes.
    pub(super) fn pool_options(&self) -> PoolOptions {
        let backing = if self.kind == Kind::Paged { Backing::Paged } else { Backing::Auto };
        PoolOptions::default().backing(backing)
    }

    pub(super) fn reserved(&self) -> u64 {
        self.allocator.stats().reserved_bytes.all.current
    }

    /// Whether memory that the allocator gives back stays with the driver.
    pub(super) fn driver_keeps_memory(&self) -> bool {
        matches!(self.kind, Kind::Paged | Kind::Dedicated)
            && self.rig.device.quirks().contains(Quirks::RELEASE_LEAKS)
    }

    /// Queues a fill with a word that no other block has.
    pub(super) fn fill(&self, block: Block, stream: StreamId) -> Step<Filled> {
        let word = self.next_word.fetch_add(0x0101_0101, Ordering::Relaxed);
        self.rig.transfer()?.fill(self.handle(stream)?, block.address(), block.size(), word)?;
        Ok(Filled { block, stream, word })
    }

    #[track_caller]
    pub(super) fn take(&self, bytes: u64, stream: StreamId) -> Step<Filled> {
        self.fill(self.allocator.allocate(bytes, stream)?, stream)
    }

    pub(super) fn check_on(&self, stream: StreamId, Filled { block, word, .. }: &Filled) -> Step {
        Ok(self.rig.probe()?.check(self.handle(stream)?, block.address(), block.size(), *word)?)
    }

    /// Queues a check of each block, and frees it without waiting.
    pub(super) fn free(&self, blocks: impl IntoIterator<Item = Filled>) -> Step {
        for filled in blocks {
            self.check_on(filled.stream, &filled)?;
            self.allocator.free(filled.block)?;
        }
        Ok(())
    }

    /// Takes and frees blocks of 1 B to 12 MiB, with up to eight live, on streams that lag.
    pub(super) fn churn(&self, streams: &[StreamId], requests: usize) -> Step {
        let mut random = fastrand::Rng::with_seed(requests as u64);
        let mut live = Vec::new();
        for request in 0..requests {
            let stream = streams[random.usize(..streams.len())];
            if request % 50 == 0 {
                self.lag(stream)?;
            }
            if live.len() == 8 {
                self.free([live.swap_remove(random.usize(..8))])?;
            }
            let most = [600, MIB / 8, 2 * MIB, 12 * MIB][random.usize(..4)];
            live.push(self.take(random.u64(1..=most), stream)?);
        }
        self.free(live)
    }
}
