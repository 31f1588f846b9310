//! Runs any bytes as a program on pinned buffers, over lagging streams and a failing driver.
//!
//! The mock reads and writes a buffer's real bytes only when a copy runs. So a buffer that is reused
//! or touched too early shows as a wrong value, here or on the device.

use pagequilt_runtime::hal::ErrorKind;
use pagequilt_runtime::inspect::Gauge;
use pagequilt_runtime::mock::{Call, Fault, Lag, MockDevice, Profile};
use pagequilt_runtime::pinned::{PinnedAllocator, PinnedBuffer};
use pagequilt_runtime::typed::{Buffer, Stream};
use pagequilt_runtime::{Address, Allocator, Config, Error, KIB, MIB, Result};
use std::sync::Arc;

const LIMIT: u64 = 8 * MIB;
/// Copies move this many values, at either end of a buffer.
const EDGE: usize = 4;
const FAILING: [Call; 11] = [
    Call::CreateHostPage,
    Call::GrantHostAccess,
    Call::ReserveForHost,
    Call::AllocatePinned,
    Call::Map,
    Call::GrantAccess,
    Call::Unmap,
    Call::Copy,
    Call::RecordFence,
    Call::FencePassed,
    Call::WaitOnHost,
];

/// What a program got to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reach {
    /// Buffers that were dropped with a copy queued.
    pub busy_drops: u64,
    /// Calls that an injected fault failed.
    pub failures: u64,
    /// Requests that did not fit.
    pub refusals: u64,
    /// Pages that moved.
    pub moves: u64,
    /// Requests that got the buffer which was dropped last, with no look at the statistics between.
    pub reuses: u64,
}

/// A buffer, and the value at each of its ends. `None` after a failed copy, which may have run.
struct Staged(PinnedBuffer<u32>, [Option<u32>; 2]);

struct Program {
    gpu: MockDevice,
    streams: [Stream; 3],
    pinned: PinnedAllocator,
    staged: Vec<Staged>,
    /// Each with the value that it is to hold. They are read only at the end, as reading waits.
    uploads: Vec<(Buffer<u32>, u32)>,
    last_value: u32,
    /// Reading the statistics empties the shelf, so some programs do it only at their end.
    watches_stats: bool,
    /// What the statistics must say.
    requested: Gauge,
    /// The address and the length of the buffer that was dropped last.
    dropped: Option<(Address, usize)>,
    reach: Reach,
}

fn start_of(buffer: &PinnedBuffer<u32>, end: usize) -> usize {
    end * (buffer.len() - EDGE)
}

fn bytes_of(buffer: &PinnedBuffer<u32>) -> u64 {
    (buffer.len() * size_of::<u32>()) as u64
}

impl Program {
    fn step(&mut self, [code, first, second]: [u8; 3]) -> Result<()> {
        let (stream, end) = (&self.streams[usize::from(second) % 3], usize::from(second >> 7));
        let index = usize::from(first).checked_rem(self.staged.len());
        match (code % 16, index) {
            (0..3, _) | (_, None) => {
                let len = match self.dropped {
                    Some((_, len)) if code >= 128 => len,
                    _ => 2 * EDGE + ((usize::from(first) + 1) << (second % 12)),
                };
                self.allocate(len)?;
                self.write(self.staged.len() - 1)?;
            }
            (3, Some(index)) => self.write(index)?,
            (4..7, Some(index)) => {
                let Staged(buffer, values) = &self.staged[index];
                let mut target = stream.alloc(EDGE)?;
                buffer.copy_to(start_of(buffer, end), &mut target.slice_mut(..)?)?;
                self.uploads.extend(values[end].map(|value| (target, value)));
            }
            (7 | 8, Some(index)) if !self.uploads.is_empty() => {
                let (source, value) = &self.uploads[usize::from(second) % self.uploads.len()];
                let Staged(buffer, values) = &mut self.staged[index];
                values[end] = None;
                buffer.copy_from(start_of(buffer, end), &source.on(stream)?)?;
                values[end] = Some(*value);
            }
            (9, Some(index)) => self.read(index)?,
            (10..13, Some(index)) => {
                let before = self.pending_bytes();
                self.drop_buffer(index);
                self.reach.busy_drops += u64::from(self.pending_bytes() > before);
            }
            (13, _) => self.gpu.advance(stream.handle(), usize::from(first % 8)),
            (14, _) if first < 64 => drop(self.pinned.trim()?),
            (15, _) if first < 128 => {
                let kind = [ErrorKind::OutOfMemory, ErrorKind::Other][end];
                let call = FAILING[usize::from(second) % FAILING.len()];
                self.gpu.inject(Fault::nth(1 + u64::from(first % 3)).of(call).with(kind));
            }
            _ => self.pinned.poll()?,
        }
        Ok(())
    }

    fn allocate(&mut self, len: usize) -> Result<()> {
        let (buffer, gauge) = (self.pinned.alloc(len)?, &mut self.requested);
        gauge.current += bytes_of(&buffer);
        gauge.allocated += bytes_of(&buffer);
        gauge.peak = gauge.peak.max(gauge.current);
        let is_reused = self.dropped == Some((buffer.address(), len)) && !self.watches_stats;
        self.reach.reuses += u64::from(is_reused);
        self.staged.push(Staged(buffer, [None; 2]));
        Ok(())
    }

    fn drop_buffer(&mut self, index: usize) {
        let Staged(buffer, _) = self.staged.swap_remove(index);
        self.requested.current -= bytes_of(&buffer);
        self.requested.freed += bytes_of(&buffer);
        self.dropped = Some((buffer.address(), buffer.len()));
    }

    fn pending_bytes(&self) -> Option<u64> {
        self.watches_stats.then(|| self.pinned.stats().pending_bytes)
    }

    fn write(&mut self, index: usize) -> Result<()> {
        let Staged(buffer, values) = &mut self.staged[index];
        for (end, value) in values.iter_mut().enumerate() {
            let start = start_of(buffer, end);
            self.last_value += 1;
            buffer.as_mut_slice()?[start..][..EDGE].fill(self.last_value);
            *value = Some(self.last_value);
        }
        Ok(())
    }

    fn read(&self, index: usize) -> Result<()> {
        let Staged(buffer, values) = &self.staged[index];
        for (end, value) in values.iter().enumerate() {
            let found = &buffer.as_slice()?[start_of(buffer, end)..][..EDGE];
            assert!(value.is_none_or(|value| found == [value; EDGE]), "{found:?}, not {value:?}");
        }
        Ok(())
    }

    fn judge(&mut self, outcome: Result<()>, faults_before: u64) {
        match outcome {
            Ok(()) => {}
            Err(Error::OutOfMemory(_)) => self.reach.refusals += 1,
            Err(_) if self.gpu.faults_fired() > faults_before => self.reach.failures += 1,
            Err(error) => panic!("with no fault: {error}"),
        }
        if self.watches_stats {
            self.check_stats();
        }
    }

    fn check_stats(&self) {
        let (books, stats) = (self.gpu.books(), self.pinned.stats());
        assert_eq!(books.host_page_bytes + books.host_bytes, stats.reserved_bytes.all.current);
        assert!(stats.reserved_bytes.all.peak <= LIMIT);
        assert_eq!(stats.requested_bytes.all, self.requested);
    }

    fn finish(mut self) -> Reach {
        self.gpu.clear_faults();
        self.check_stats();
        (0..self.staged.len()).try_for_each(|index| self.read(index)).unwrap();
        self.staged.clear();
        for (buffer, value) in &self.uploads {
            assert_eq!(buffer.to_vec().unwrap(), [*value; EDGE]);
        }
        self.pinned.trim().unwrap();
        assert_eq!(self.pinned.stats().reserved_bytes.all.current, 0);
        let reach = Reach { moves: self.pinned.stats().page_moves, ..self.reach };
        drop((self.uploads, self.streams, self.pinned));
        self.gpu.assert_clean();
        reach
    }
}

/// Panics if a value is wrong, an error has no cause, or the mock sees a fault.
pub fn run(bytes: &[u8]) -> Reach {
    let Some((&setup, steps)) = bytes.split_first() else { return Reach::default() };
    let profiles = [Profile::Cuda, Profile::Cuda, Profile::NoDoubleMap, Profile::NoVirtualMemory];
    let gpu = MockDevice::builder(profiles[usize::from(setup % 4)]).granularity(64 * KIB);
    let host_bytes = if setup & 4 == 0 { LIMIT } else { LIMIT / 2 };
    let gpu = gpu.lag(Lag::Manual).host_bytes(host_bytes).build();
    let device = Allocator::builder().config(Config::default()).build(gpu.clone());
    let device = Arc::new(device.unwrap());
    let settings = format!("limit:{LIMIT},small_page_size:64KiB,large_page_size:256KiB");
    let mut program = Program {
        streams: [(); 3].map(|()| Stream::new(&device).unwrap()),
        pinned: PinnedAllocator::new(device.device(), settings.parse().unwrap()).unwrap(),
        gpu,
        staged: Vec::new(),
        uploads: Vec::new(),
        last_value: 0,
        watches_stats: setup & 8 == 0,
        requested: Gauge::default(),
        dropped: None,
        reach: Reach::default(),
    };
    drop(device);
    for &step in steps.as_chunks().0 {
        let faults = program.gpu.faults_fired();
        let outcome = program.step(step);
        program.judge(outcome, faults);
    }
    program.finish()
}
