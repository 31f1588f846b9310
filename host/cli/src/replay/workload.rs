//! The device work that stands in for the job's kernels.
//!
//! It orders streams no more than the trace does: a `use` waits for a fence that was recorded right
//! after its block's fill, not for whatever else that stream has queued since. Any further order
//! could hide a race that the allocator lets through.

use pagequilt::Address;
use pagequilt::hal::{
    self, Device, DriverError, ErrorKind, FenceHandle, Probe, StreamHandle, Transfer,
};
use pagequilt_files::Trace;
use pagequilt_files::trace::Event;
use std::time::Duration;

/// A stream stalls before one check in this many. A prime, so that it keeps no step with the job.
const CHECKS_A_DELAY: u32 = 101;
/// Long enough for the host to queue hundreds of later requests on other streams.
const DELAY: Duration = Duration::from_millis(2);

/// Queues the waits of `use` rows and, to verify, a fill and checks of each block.
pub(super) struct Workload<'a> {
    device: &'a dyn Device,
    contents: Option<(&'a dyn Transfer, &'a dyn Probe)>,
    /// For each event, whether it allocates or frees a block that has a `use`, or is that `use`.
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
        let contents = verify.then(|| device.transfer().zip(device.probe()).ok_or(unsupported));
        Ok(Self {
            device,
            contents: contents.transpose()?,
            shared: shared_events(trace),
            blocks: vec![None; trace.slots()],
            fills: 0,
            checks: 0,
        })
    }

    /// Whether the event at `index` brings any work.
    pub(super) fn attends(&self, index: usize) -> bool {
        self.contents.is_some() || self.shared[index]
    }

    pub(super) fn after_alloc(
        &mut self,
        index: usize,
        slot: usize,
        (at, bytes): (Address, u64),
        stream: StreamHandle,
    ) -> hal::Result<()> {
        self.fills = self.fills.wrapping_add(1);
        // An odd multiplier gives each block another word, and varies all four of its bytes.
        let word = self.fills.wrapping_mul(0x9e37_79b1);
        if let Some((transfer, _)) = self.contents.filter(|_| bytes > 0) {
            transfer.fill(stream, at, bytes, word)?;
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
        let Some((_, probe)) = self.contents.filter(|_| block.bytes > 0) else { return Ok(()) };
        self.checks = (self.checks + 1) % CHECKS_A_DELAY;
        // A late check is what catches memory that went to another stream too early.
        if self.checks == 0 {
            probe.delay(stream, DELAY)?;
        }
        probe.check(stream, block.at, block.bytes, block.word)
    }
}

impl Drop for Workload<'_> {
    fn drop(&mut self) {
        for ready in self.blocks.iter().flatten().filter_map(|block| block.ready) {
            self.device.streams().release_fence(ready);
        }
    }
}

fn shared_events(trace: &Trace) -> Vec<bool> {
    let mut shared = vec![false; trace.events().len()];
    let mut allocated_at = vec![0; trace.slots()];
    for (index, event) in trace.events().iter().enumerate() {
        match *event {
            Event::Alloc { slot, .. } => allocated_at[slot as usize] = index,
            Event::Use { slot, .. } => {
                shared[allocated_at[slot as usize]] = true;
                shared[index] = true;
            }
            Event::Free { slot } => shared[index] = shared[allocated_at[slot as usize]],
            Event::Sync { .. } | Event::Step => {}
        }
    }
    shared
}
