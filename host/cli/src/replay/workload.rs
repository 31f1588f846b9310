//! The device work that stands in for the job's kernels.
//!
//! It orders streams no more than the trace does: a `use` waits for a fence that was recorded right
//! after its block's fill, not for whatever else that stream has queued since. Any further order
//! could hide a race that the allocator lets through.

use pagequilt::hal::{
    self, Device, DriverError, ErrorKind, FenceHandle, Probe, StreamHandle, Transfer,
};
use pagequilt::{Address, Block};
use pagequilt_files::Trace;
use pagequilt_files::trace::Event;
use std::time::Duration;

/// A stream stalls before one check in this many. A prime, so that it keeps no step with the job.
const CHECKS_A_DELAY: u32 = 101;
/// Long enough for the host to queue hundreds of later requests on other streams.
const DELAY: Duration = Duration::from_millis(2);

/// Queues a fill and checks of each block, and the waits of `use` rows.
///
/// Without `verify`, empty work takes the place of each fill and check. Lagging streams are then
/// busy at the same times, and so the memory figures are the same.
pub(super) struct Workload<'a> {
    device: &'a dyn Device,
    transfer: &'a dyn Transfer,
    probe: &'a dyn Probe,
    verify: bool,
    /// For each event, whether it allocates a block that has a `use`.
    shared: Vec<bool>,
    blocks: Vec<Option<Filled>>,
    fills: u32,
    checks: u32,
}

#[derive(Clone, Copy)]
struct Filled {
    at: Address,
    bytes: u64,
    stream: StreamHandle,
    word: u32,
    ready: Option<FenceHandle>,
}

impl<'a> Workload<'a> {
    pub(super) fn new(device: &'a dyn Device, trace: &Trace, verify: bool) -> hal::Result<Self> {
        let unsupported = DriverError::new(ErrorKind::Unsupported, "--verify", 0);
        let (transfer, probe) = device.transfer().zip(device.probe()).ok_or(unsupported)?;
        let (shared, blocks) = (shared_blocks(trace), vec![None; trace.slots()]);
        Ok(Self { device, transfer, probe, verify, shared, blocks, fills: 0, checks: 0 })
    }

    /// `index` is the event's.
    pub(super) fn after_alloc(
        &mut self,
        index: usize,
        slot: usize,
        block: &Block,
        stream: StreamHandle,
    ) -> hal::Result<()> {
        self.fills = self.fills.wrapping_add(1);
        // An odd multiplier gives each block another word, and varies all four of its bytes.
        let (at, bytes, word) =
            (block.address(), block.size(), self.fills.wrapping_mul(0x9e37_79b1));
        if self.verify && bytes > 0 {
            self.transfer.fill(stream, at, bytes, word)?;
        } else {
            self.probe.delay(stream, Duration::ZERO)?;
        }
        let ready = self.shared[index].then(|| self.device.streams().record_fence(stream));
        self.blocks[slot] = Some(Filled { at, bytes, stream, word, ready: ready.transpose()? });
        Ok(())
    }

    pub(super) fn before_use(&mut self, slot: usize, stream: StreamHandle) -> hal::Result<()> {
        let Some(block @ Filled { ready: Some(ready), .. }) = self.blocks[slot] else {
            return Ok(());
        };
        self.device.streams().wait_on_device(stream, ready)?;
        self.check(block, stream)
    }

    pub(super) fn before_free(&mut self, slot: usize) -> hal::Result<()> {
        let Some(block) = self.blocks[slot].take() else { return Ok(()) };
        if let Some(ready) = block.ready {
            self.device.streams().release_fence(ready);
        }
        self.check(block, block.stream)
    }

    fn check(&mut self, block: Filled, stream: StreamHandle) -> hal::Result<()> {
        if !self.verify || block.bytes == 0 {
            return self.probe.delay(stream, Duration::ZERO);
        }
        self.checks = (self.checks + 1) % CHECKS_A_DELAY;
        // A late check is what catches memory that went to another stream too early.
        if self.checks == 0 {
            self.probe.delay(stream, DELAY)?;
        }
        self.probe.check(stream, block.at, block.bytes, block.word)
    }
}

impl Drop for Workload<'_> {
    fn drop(&mut self) {
        for ready in self.blocks.iter().flatten().filter_map(|block| block.ready) {
            self.device.streams().release_fence(ready);
        }
    }
}

fn shared_blocks(trace: &Trace) -> Vec<bool> {
    let mut shared = vec![false; trace.events().len()];
    let mut allocated_at = vec![0; trace.slots()];
    for (index, event) in trace.events().iter().enumerate() {
        match *event {
            Event::Alloc { slot, .. } => allocated_at[slot as usize] = index,
            Event::Use { slot, .. } => shared[allocated_at[slot as usize]] = true,
            _ => {}
        }
    }
    shared
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::args::Lag;
    use pagequilt_files::trace::TraceBuilder;
    use pagequilt_runtime::Allocator;

    /// Plays a faulty allocator that gives one stream's freed block to another at once. The other
    /// has waited for the first before, but only for an earlier block.
    #[test]
    fn memory_that_changes_streams_too_early_is_caught() {
        let mut trace = TraceBuilder::default();
        (0..2).for_each(|id| trace.alloc(id, 512, 0).unwrap());
        trace
            .free(1)
            .and_then(|()| trace.use_on(0, 1))
            .and_then(|()| trace.alloc(2, 512, 1))
            .unwrap();

        let trace = trace.finish();
        for (lag, reuses) in [(Lag::Idle, true), (Lag::Step, true), (Lag::Step, false)] {
            let device = crate::device::mock(lag, 0);
            let allocator =
                Allocator::builder().config(Default::default()).build(device.clone()).unwrap();
            let ids = [(); 2].map(|()| allocator.create_stream().unwrap());
            let [first, second] = ids.map(|id| allocator.stream_handle(id).unwrap());
            let blocks = [(); 3].map(|()| allocator.allocate(512, ids[0]).unwrap());

            let mut work = Workload::new(&device, &trace, true).unwrap();
            work.after_alloc(0, 0, &blocks[0], first).unwrap();
            work.after_alloc(1, 1, &blocks[1], first).unwrap();
            work.before_free(1).unwrap();
            work.before_use(0, second).unwrap();
            work.after_alloc(4, 1, &blocks[if reuses { 1 } else { 2 }], second).unwrap();
            drop((work, allocator));
            let violations = crate::device::violations(&device, true);
            assert_eq!(violations.iter().any(|found| found.starts_with("Race")), reuses);
            assert_eq!(violations.is_empty(), !reuses, "{violations:?}");
        }
    }
}
