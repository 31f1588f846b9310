//! One device's history, as a trace that can be replayed.

use super::pools::PoolFinder;
use super::{Action, Entry, Gap, PrivatePool, Segment, Snapshot, Stack, State};
use crate::trace::{RowProblem, TraceBuilder};
use crate::{Error, Trace};
use foldhash::HashSet;

/// What a job asked of one device, and what its allocator made of that.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Job {
    /// The blocks that were live when the history starts, then the history's requests and frees.
    pub trace: Trace,
    /// How many blocks were live when the history starts.
    pub initial_blocks: usize,
    /// Where each block was allocated: a stack for each request of the trace, in order.
    pub stacks: Vec<Stack>,
    /// The bytes that the allocator held, each with the index of the first event it applies to.
    pub reserved: Vec<(usize, u64)>,
    /// The requests that ran out of memory. The trace leaves them out.
    pub failures: Vec<Failure>,
    /// The private pools that some of the trace's requests went to.
    pub pools: Vec<PrivatePool>,
    /// Set if the trace's peak is not the job's, so that it must not be held against `reserved`.
    pub gap: Option<Gap>,
}

/// A request that ran out of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// The size asked for.
    pub bytes: u64,
    /// The requested bytes that were live then.
    pub live_bytes: u64,
    /// The bytes that the allocator held then.
    pub reserved_bytes: u64,
}

impl Job {
    /// The most that the allocator held.
    pub fn peak_reserved_bytes(&self) -> u64 {
        self.reserved.iter().map(|&(_, bytes)| bytes).max().unwrap_or(0)
    }
}

impl Snapshot {
    /// The devices that have a segment or a history, in order.
    pub fn devices(&self) -> Vec<usize> {
        let recorded = (0..self.histories.len()).filter(|&device| !self.history(device).is_empty());
        let mut devices: Vec<_> = self.segments.iter().map(|s| s.device).chain(recorded).collect();
        devices.sort_unstable();
        devices.dedup();
        devices
    }

    /// The device with the longest history or, without histories, the most memory.
    pub fn busiest_device(&self) -> usize {
        let mut held = foldhash::HashMap::<usize, u128>::default();
        for segment in &self.segments {
            *held.entry(segment.device).or_default() += u128::from(segment.bytes);
        }
        let load = |device: &usize| (self.history(*device).len(), held.get(device).copied());
        self.devices().into_iter().rev().max_by_key(load).unwrap_or(0)
    }

    /// One device's history, which is empty if none was recorded.
    pub fn history(&self, device: usize) -> &[Entry] {
        self.histories.get(device).map_or(&[], Vec::as_slice)
    }

    /// One device's segments.
    pub fn segments_on(&self, device: usize) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(move |segment| segment.device == device)
    }

    /// Turns one device's history into a trace. Without a history, the trace allocates the blocks
    /// of the final state.
    ///
    /// A block is freed when its free completed, since a snapshot does not say which other stream
    /// was using it until then.
    pub fn job(&self, device: usize) -> Result<Job, Error> {
        self.convert(device).map_err(|problem| Error::History { device, problem })
    }

    fn convert(&self, device: usize) -> Result<Job, RowProblem> {
        let history = self.history(device);
        let has_completions = history.iter().any(|entry| entry.action == Action::FreeCompleted);
        let free = if has_completions { Action::FreeCompleted } else { Action::FreeRequested };
        let initial = self.live_at_start(device, free);

        let held_at_end: i128 = self.segments_on(device).map(|s| i128::from(s.bytes)).sum();
        let mut held = held_at_end - history.iter().map(growth).sum::<i128>();
        let clamp = |bytes: i128| bytes.clamp(0, u64::MAX.into()) as u64;
        let mut job = Job { initial_blocks: initial.len(), ..Job::default() };
        job.reserved.push((0, clamp(held)));

        let mut trace = TraceBuilder::default();
        let mut pools = PoolFinder::new(self, device);
        for (index, entry) in initial.iter().chain(history).enumerate() {
            let is_live = || trace.stream_of(entry.address).is_some();
            // An address that is handed out again was freed, even if the history omits that.
            if (entry.action == free || entry.action == Action::Alloc) && is_live() {
                trace.free(entry.address)?;
            }
            match entry.action {
                Action::Alloc => {
                    trace.alloc(entry.address, entry.bytes, entry.stream)?;
                    job.stacks.push(entry.frames.clone());
                }
                Action::OutOfMemory => job.failures.push(Failure {
                    bytes: entry.bytes,
                    live_bytes: trace.live_bytes(),
                    reserved_bytes: clamp(held),
                }),
                _ if growth(entry) != 0 => {
                    held += growth(entry);
                    job.reserved.push((trace.events(), clamp(held)));
                }
                _ => {}
            }
            pools.note(entry, index.checked_sub(initial.len()), trace.events());
        }
        (job.trace, job.pools) = (trace.finish(), pools.finish());
        let live_at_start = initial.iter().map(|entry| entry.bytes).fold(0, u64::saturating_add);
        job.gap = Gap::find(history, &job, live_at_start);
        Ok(job)
    }

    /// Requests for the blocks that the history frees, or ends with, without having allocated them.
    fn live_at_start(&self, device: usize, free: Action) -> Vec<Entry> {
        let (mut seen, mut initial) = (HashSet::default(), Vec::new());
        for entry in self.history(device) {
            if entry.action == Action::Alloc {
                seen.insert(entry.address);
            } else if entry.action == free && seen.insert(entry.address) {
                // Without the entry's frames, which say where the block was freed.
                let request = Entry::new(Action::Alloc, entry.address, entry.bytes, entry.stream);
                initial.push(Entry { pool: entry.pool, ..request });
            }
        }
        for segment in self.segments_on(device) {
            for block in &segment.blocks {
                if block.state != State::Free && seen.insert(block.address) {
                    let (address, bytes) = (block.address, block.requested_bytes);
                    let entry = Entry::new(Action::Alloc, address, bytes, segment.stream);
                    let (frames, pool) = (block.frames.clone(), Some(segment.pool));
                    initial.push(Entry { frames, pool, ..entry });
                }
            }
        }
        initial.sort_by_key(|entry| entry.address);
        initial
    }
}

/// What an entry adds to the bytes held.
fn growth(entry: &Entry) -> i128 {
    match entry.action {
        Action::SegmentAlloc | Action::SegmentMap => entry.bytes.into(),
        Action::SegmentFree | Action::SegmentUnmap => -i128::from(entry.bytes),
        _ => 0,
    }
}
