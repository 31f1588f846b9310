//! Threads that allocate, write, pass on, check and free blocks of random sizes.

use super::rig::{Lane, Rig};
use anyhow::Result;
use pagequilt_runtime::hal::{Device as _, FenceHandle};
use pagequilt_runtime::{Allocator, Block, Error};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub struct Churn<'a> {
    rig: &'a Rig,
    allocator: &'a Allocator,
    /// The most that one thread keeps allocated. A block takes up to half of it.
    share: u64,
    /// A block on its way to another stream, and the fence after its writing.
    parcel: Mutex<Option<(Written, FenceHandle)>>,
    pub blocks: AtomicU64,
    pub bytes: AtomicU64,
    pub refusals: AtomicU64,
}

struct Written {
    block: Block,
    seed: u32,
}

impl<'a> Churn<'a> {
    pub fn new(rig: &'a Rig, allocator: &'a Allocator, share: u64) -> Self {
        let [blocks, bytes, refusals] = [0; 3].map(AtomicU64::new);
        Self { rig, allocator, share, parcel: Mutex::new(None), blocks, bytes, refusals }
    }

    /// Runs a thread for each lane, while `go_on` says so of the blocks that it has allocated.
    pub fn run(&self, lanes: &[Lane], go_on: impl Fn(u64) -> bool + Sync) -> Result<()> {
        let first_seed = self.blocks.load(Relaxed);
        super::in_parallel(lanes.iter().zip(first_seed..), |(&lane, seed)| {
            self.churn(lane, fastrand::Rng::with_seed(seed), &go_on)
        })?;
        self.receive(lanes[0], self.parcel.lock().take())
    }

    fn churn(&self, lane: Lane, mut rng: fastrand::Rng, go_on: impl Fn(u64) -> bool) -> Result<()> {
        let mut live: Vec<Written> = Vec::new();
        for _ in (0..).take_while(|&done| go_on(done)) {
            // Half are of any magnitude, and half large enough to need whole pages.
            let most = (self.share / 2) >> if rng.bool() { rng.u32(0..16) } else { 0 };
            let size = rng.u64(1..=most.max(1)).next_multiple_of(4);
            while size + live.iter().map(|it| it.block.size()).sum::<u64>() > self.share {
                self.retire(lane, live.swap_remove(rng.usize(..live.len())))?;
            }
            let written = match self.allocator.allocate(size, lane.id) {
                Err(Error::OutOfMemory(_)) => {
                    self.refusals.fetch_add(1, Relaxed);
                    live.drain(..).try_for_each(|written| self.retire(lane, written))?;
                    continue;
                }
                block => Written { block: block?, seed: rng.u32(..) },
            };
            // A stream that lags behind its thread is what exposes a block reused too early.
            if rng.u32(..16) == 0 {
                self.rig.probe()?.delay(lane.handle, Duration::from_micros(rng.u64(..2000)))?;
            }
            self.rig.write(lane, &written.block, written.seed)?;
            if rng.u32(..8) == 0 {
                let fence = self.rig.device.streams().record_fence(lane.handle)?;
                let parcel = self.parcel.lock().replace((written, fence));
                self.receive(lane, parcel)?;
            } else {
                live.push(written);
            }
        }
        live.into_iter().try_for_each(|written| self.retire(lane, written))
    }

    fn receive(&self, lane: Lane, parcel: Option<(Written, FenceHandle)>) -> Result<()> {
        let Some((written, fence)) = parcel else { return Ok(()) };
        let streams = self.rig.device.streams();
        streams.wait_on_device(lane.handle, fence)?;
        streams.release_fence(fence);
        self.allocator.record_stream(&written.block, lane.id)?;
        self.retire(lane, written)
    }

    /// Frees the block while its check is still queued.
    fn retire(&self, lane: Lane, Written { block, seed }: Written) -> Result<()> {
        self.rig.check(lane, &block, seed)?;
        self.blocks.fetch_add(1, Relaxed);
        self.bytes.fetch_add(block.size(), Relaxed);
        Ok(self.allocator.free(block)?)
    }
}

pub fn lanes(allocator: &Allocator, count: usize) -> Result<Vec<Lane>> {
    (0..count).map(|_| Lane::new(allocator)).collect()
}
