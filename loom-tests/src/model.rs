//! Running a model: a tiny allocator, made afresh for each schedule.

use crate::platform::{Boxes, Loom};
use loom::thread::{self, JoinHandle};
use pagequilt::hal::{Probe, StreamHandle, Streams, Transfer};
use pagequilt::{Allocator, Block, Capacity, Config, KIB, MIB, Request, Result, StreamId, Wait};
use pagequilt_hal_mock::{Lag, MockDevice, Profile};
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

pub(crate) const PAGE: u64 = 4 * KIB;

const PREEMPTIONS: usize = 3;

/// In words. Loom's default is too small for the allocator.
const STACK: usize = 32 * 1024;

#[derive(Clone, Copy)]
pub(crate) struct Model {
    pub(crate) profile: Profile,
    /// The size of the device.
    pub(crate) pages: u64,
    pub(crate) settings: &'static str,
    pub(crate) block_slots: u32,
}

pub(crate) const MODEL: Model =
    Model { profile: Profile::Cuda, pages: 8, settings: "", block_slots: 48 };

impl Model {
    /// `body` returns what came of its schedule. Each of `outcomes` must come of some schedule.
    pub(crate) fn check(
        self,
        outcomes: &[&str],
        body: impl Fn(&World) -> &'static str + Copy + Send + Sync + 'static,
    ) {
        let mut loom = loom::model::Builder::new();
        loom.preemption_bound = loom.preemption_bound.max(Some(PREEMPTIONS));
        loom.max_branches = 10_000;
        let mut config: Config = self.settings.parse().unwrap();
        (config.small_page_size, config.large_page_size, config.quantum) = (PAGE, PAGE, 16);
        let seen = Arc::new(Mutex::new(BTreeMap::<&str, u64>::new()));
        let tally = seen.clone();
        loom.check(move || {
            let config = config.clone();
            let schedule = spawn(move || {
                let world = self.world(&config);
                let outcome = body(&world);
                world.end();
                outcome
            });
            let outcome = schedule.join().unwrap();
            *tally.lock().unwrap().entry(outcome).or_default() += 1;
        });
        let seen = seen.lock().unwrap();
        println!("schedules: {seen:?}");
        assert!(
            outcomes.iter().all(|outcome| seen.contains_key(outcome)),
            "not all of {outcomes:?}"
        );
    }

    fn world(self, config: &Config) -> World {
        let device = MockDevice::builder(self.profile).granularity(PAGE).lag(Lag::Manual);
        let device = device.total_bytes(self.pages * PAGE).build();
        let mut capacity = Capacity::for_budget(0, 4, 3);
        (capacity.blocks, capacity.mappings, capacity.pools) = (self.block_slots, 16, 2);
        (capacity.free_lists, capacity.largest_bytes) = (10, 2 * MIB);
        let allocator = Allocator::new(Loom::new(device), config, &capacity, Boxes).unwrap();
        let streams = [(); 3].map(|()| allocator.create_stream().unwrap());
        let handles = streams.map(|stream| (stream, allocator.stream_handle(stream).unwrap()));
        let [a, b, c] = streams;
        World { allocator: Arc::new(ManuallyDrop::new(allocator)), handles, a, b, c }
    }
}

fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(STACK).spawn(body).unwrap()
}

/// An allocator with three streams.
#[derive(Clone)]
pub(crate) struct World {
    /// Not dropped by a panic, since that would take loom's locks after loom has given up.
    allocator: Arc<ManuallyDrop<Allocator<Loom>>>,
    /// Asking the allocator would add points of preemption that test nothing.
    handles: [(StreamId, StreamHandle); 3],
    pub(crate) a: StreamId,
    pub(crate) b: StreamId,
    pub(crate) c: StreamId,
}

impl World {
    /// Runs the two on a thread each. The mock's counts of calls start from zero.
    pub(crate) fn race<L, R: Send + 'static>(
        &self,
        left: impl FnOnce(&Self) -> L,
        right: impl FnOnce(&Self) -> R + Send + 'static,
    ) -> (L, R) {
        self.device().reset_calls();
        let world = self.clone();
        let right = spawn(move || right(&world));
        (left(self), right.join().unwrap())
    }

    pub(crate) fn raw(&self, stream: StreamId) -> StreamHandle {
        self.handles.iter().find(|(id, _)| *id == stream).unwrap().1
    }

    /// Queues a write of a word that follows from the block's address and size.
    pub(crate) fn write(&self, block: &Block, stream: StreamId) {
        self.device().fill(self.raw(stream), block.address(), block.size(), word(block)).unwrap();
    }

    /// Queues a check of what was written.
    pub(crate) fn read(&self, block: &Block, stream: StreamId) {
        self.device().check(self.raw(stream), block.address(), block.size(), word(block)).unwrap();
    }

    pub(crate) fn order(&self, first: StreamId, then: StreamId) {
        let fence = self.device().record_fence(self.raw(first)).unwrap();
        self.device().wait_on_device(self.raw(then), fence).unwrap();
        self.device().release_fence(fence);
    }

    pub(crate) fn try_take(&self, request: Request, stream: StreamId) -> Result<Block> {
        self.allocate_with(request).inspect(|block| self.write(block, stream))
    }

    pub(crate) fn take(&self, bytes: u64, stream: StreamId) -> Block {
        self.try_take(Request::new(bytes, stream), stream).unwrap()
    }

    pub(crate) fn take_cached(&self, bytes: u64, stream: StreamId) -> Result<Block> {
        self.try_take(Request::new(bytes, stream).waiting(Wait::CachedOnly), stream)
    }

    /// Leaves a freed page with queued work on `a`, between two live ones, so that a larger request
    /// can use it only by moving it.
    pub(crate) fn idle_page_between_live_ones(&self) -> [Block; 2] {
        let [before, idle, after] = [(); 3].map(|()| self.take(PAGE, self.a));
        self.free(idle).unwrap();
        [before, after]
    }

    /// Lets all queued work run, and the allocator see that.
    pub(crate) fn settle(&self) {
        self.poll().unwrap();
        self.device().finish_all();
        self.poll().unwrap();
    }

    pub(crate) fn reserved_pages(&self) -> u64 {
        self.device().reserved_bytes() / PAGE
    }

    fn end(self) {
        self.check().unwrap();
        let device = self.device().clone();
        assert_eq!(self.stats().reserved_bytes.all.current, device.reserved_bytes());
        device.clear_hook();
        drop(ManuallyDrop::into_inner(Arc::into_inner(self.allocator).unwrap()));
        device.assert_clean();
    }
}

fn word(block: &Block) -> u32 {
    (block.address().0 ^ block.size() << 16) as u32
}

impl Deref for World {
    type Target = Allocator<Loom>;

    fn deref(&self) -> &Self::Target {
        &self.allocator
    }
}
