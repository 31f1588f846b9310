//! What a snapshot itself says of one device.

mod notes;

use crate::origin::origin;
use crate::text::{table, tame};
use pagequilt::Bytes;
use pagequilt_files::Snapshot;
use pagequilt_files::snapshot::{Action, Block, Job, Segment, State};
use serde::Serialize;
use std::cmp::Reverse;

/// One device of a snapshot.
pub(crate) struct Recorded {
    pub(crate) job: Job,
    pub(crate) facts: Facts,
    devices: Vec<usize>,
    largest: Vec<Block>,
    host_events: usize,
}

/// What a snapshot says, with nothing simulated.
#[derive(Serialize)]
pub(crate) struct Facts {
    device: usize,
    history_events: usize,
    pub(crate) conf: String,
    pub(crate) peak_reserved_bytes: u64,
    failed_requests: usize,
    devices_out_of_memory: Vec<usize>,
    private_pools: usize,
    host_reserved_bytes: u64,
    final_state: FinalState,
}

/// Where the memory is. The last five add up to the first.
#[derive(Default, Serialize)]
struct FinalState {
    reserved_bytes: u64,
    requested_bytes: u64,
    rounding_bytes: u64,
    pending_bytes: u64,
    fragmented_bytes: u64,
    idle_segment_bytes: u64,
}

impl Recorded {
    pub(crate) fn new(snapshot: &Snapshot, device: usize) -> Result<Self, pagequilt_files::Error> {
        let job = snapshot.job(device)?;
        let blocks = snapshot.segments_on(device).flat_map(|segment| &segment.blocks);
        let mut live: Vec<_> = blocks.filter(|block| block.state == State::Live).collect();
        live.sort_by_key(|block| Reverse(block.requested_bytes));
        let devices = snapshot.devices();
        let ran_out = |&device: &usize| {
            snapshot.history(device).iter().any(|entry| entry.action == Action::OutOfMemory)
        };
        let facts = Facts {
            device,
            history_events: snapshot.history(device).len(),
            conf: tame(&snapshot.settings),
            peak_reserved_bytes: job.peak_reserved_bytes(),
            failed_requests: job.failures.len(),
            devices_out_of_memory: devices.iter().copied().filter(ran_out).collect(),
            private_pools: job.pools.len(),
            host_reserved_bytes: snapshot.host.reserved_bytes,
            final_state: FinalState::of(snapshot.segments_on(device)),
        };
        let largest = live.into_iter().take(5).cloned().collect();
        Ok(Self { job, facts, devices, largest, host_events: snapshot.host.history_events })
    }

    /// Where the memory was when the snapshot was taken.
    pub(crate) fn explain(&self) -> String {
        let state = &self.facts.final_state;
        let parts = [
            ("in use", state.requested_bytes),
            ("lost to rounding", state.rounding_bytes),
            ("freed, but awaiting another stream", state.pending_bytes),
            ("free in segments that are partly in use", state.fragmented_bytes),
            ("free in idle segments", state.idle_segment_bytes),
        ];
        let parts = parts.map(|(label, bytes)| [label.to_owned(), Bytes(bytes).to_string()]);
        let reserved = Bytes(state.reserved_bytes);
        let mut text = format!("When the snapshot was taken, {reserved} was reserved:\n");
        text += &table(&parts, 1);
        if !self.largest.is_empty() {
            let row = |block: &Block| {
                [
                    Bytes(block.requested_bytes).to_string(),
                    origin(&block.frames).unwrap_or_default(),
                ]
            };
            text += "\nThe largest blocks in use then:\n";
            text += &table(&self.largest.iter().map(row).collect::<Vec<_>>(), 2);
        }
        text
    }
}

impl FinalState {
    fn of<'a>(segments: impl Iterator<Item = &'a Segment>) -> Self {
        let add = |total: &mut u64, bytes: u64| *total = total.saturating_add(bytes);
        let mut state = Self::default();
        for segment in segments {
            add(&mut state.reserved_bytes, segment.bytes);
            let is_idle = segment.blocks.iter().all(|block| block.state == State::Free);
            for block in &segment.blocks {
                match block.state {
                    State::Free if is_idle => add(&mut state.idle_segment_bytes, block.bytes),
                    State::Free => add(&mut state.fragmented_bytes, block.bytes),
                    State::Pending => add(&mut state.pending_bytes, block.bytes),
                    _ => {
                        let requested = block.requested_bytes.min(block.bytes);
                        add(&mut state.requested_bytes, requested);
                        add(&mut state.rounding_bytes, block.bytes - requested);
                    }
                }
            }
        }
        state
    }
}
