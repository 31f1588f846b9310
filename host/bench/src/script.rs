//! Writing a synthetic workload.

use crate::workloads::Workload;
use pagequilt_files::trace::Event;
use std::ops::RangeInclusive;

/// A live block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Live {
    slot: u32,
    pub(crate) bytes: u64,
}

pub(crate) struct Script {
    workload: Workload,
    pub(crate) random: fastrand::Rng,
    stream: u16,
}

impl Script {
    pub(crate) fn new(seed: u64) -> Self {
        let workload = Workload { streams: 1, ..Workload::default() };
        Self { workload, random: fastrand::Rng::with_seed(seed), stream: 0 }
    }

    /// Later requests are on this stream.
    pub(crate) fn switch_to(&mut self, stream: u16) {
        self.stream = stream;
        self.workload.streams = self.workload.streams.max(usize::from(stream) + 1);
    }

    pub(crate) fn allocate(&mut self, sizes: RangeInclusive<u64>) -> Live {
        let (slot, bytes) = (self.workload.slots as u32, self.random.u64(sizes));
        self.workload.slots += 1;
        self.workload.events.push(Event::Alloc { slot, bytes, stream: self.stream });
        Live { slot, bytes }
    }

    /// Allocates until it has `total` bytes or more.
    pub(crate) fn fill(&mut self, total: u64, sizes: RangeInclusive<u64>) -> Vec<Live> {
        let (mut blocks, mut taken) = (Vec::new(), 0);
        while taken < total {
            let block = self.allocate(sizes.clone());
            taken += block.bytes;
            blocks.push(block);
        }
        blocks
    }

    pub(crate) fn free(&mut self, blocks: impl IntoIterator<Item = Live>) {
        self.workload.events.extend(blocks.into_iter().map(|it| Event::Free { slot: it.slot }));
    }

    /// The host waits for the device.
    pub(crate) fn step(&mut self) {
        self.workload.events.push(Event::Step);
    }

    pub(crate) fn finish(self) -> Workload {
        self.workload
    }
}
