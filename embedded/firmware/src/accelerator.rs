//! A stand-in for a small accelerator: some memory, one queue that runs in order, and no allocator.
//! A real one's HAL would read and write registers where this one has fields.

use crate::Masking;
use core::cell::RefCell;
use critical_section::Mutex;
use heapless::Deque;
use pagequilt::hal::{Device, FenceHandle, Result, StreamHandle, Streams};
use pagequilt::platform::Lock;
use pagequilt::{Address, Block};

/// Past 4 GiB, since a device's addresses need not fit the host's pointers.
pub(crate) const ARENA_BASE: Address = Address(0x1_0000_0000);
pub(crate) const ARENA_BYTES: u64 = 4096;

#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Write,
    /// Counts a mismatch unless every byte has the value.
    Expect,
}

struct Command {
    operation: Operation,
    offset: usize,
    len: usize,
    value: u8,
}

struct Engine {
    memory: [u8; ARENA_BYTES as usize],
    queue: Deque<Command, 16>,
    completed: u64,
    mismatches: u32,
}

impl Engine {
    /// A fence is the number of the next command, from 1.
    fn next_fence(&self) -> u64 {
        self.completed + self.queue.len() as u64 + 1
    }

    fn run_until(&mut self, fence: u64) {
        while self.completed + 1 < fence
            && let Some(command) = self.queue.pop_front()
        {
            let bytes = &mut self.memory[command.offset..][..command.len];
            match command.operation {
                Operation::Write => bytes.fill(command.value),
                Operation::Expect if bytes.iter().all(|&byte| byte == command.value) => {}
                Operation::Expect => self.mismatches += 1,
            }
            self.completed += 1;
        }
    }
}

/// The accelerator. Its commands run only when the queue is full or the host waits.
pub struct Accelerator(Masking<Engine>);

impl Accelerator {
    pub(crate) const fn new() -> Self {
        let memory = [0; ARENA_BYTES as usize];
        let engine = Engine { memory, queue: Deque::new(), completed: 0, mismatches: 0 };
        Self(Masking(Mutex::new(RefCell::new(engine))))
    }

    pub(crate) fn submit(&self, operation: Operation, block: &Block, value: u8) {
        let (offset, len) = ((block.address().0 - ARENA_BASE.0) as usize, block.size() as usize);
        let mut command = Command { operation, offset, len, value };
        self.0.with(|engine| {
            while let Err(refused) = engine.queue.push_back(command) {
                engine.run_until(engine.completed + 2);
                command = refused;
            }
        });
    }

    pub(crate) fn mismatches(&self) -> u32 {
        self.0.with(|engine| engine.mismatches)
    }
}

impl Device for Accelerator {
    fn ordinal(&self) -> u8 {
        0
    }

    fn total_bytes(&self) -> u64 {
        ARENA_BYTES
    }

    fn free_bytes(&self) -> Result<u64> {
        Ok(0)
    }

    fn streams(&self) -> &dyn Streams {
        self
    }
}

/// Every stream is the one queue, so no stream ever needs to wait for another.
impl Streams for Accelerator {
    fn create_stream(&self) -> Result<StreamHandle> {
        Ok(StreamHandle(1))
    }

    fn release_stream(&self, _: StreamHandle) -> Result<()> {
        Ok(())
    }

    fn is_capturing(&self, _: StreamHandle) -> Result<bool> {
        Ok(false)
    }

    fn record_fence(&self, _: StreamHandle) -> Result<FenceHandle> {
        Ok(FenceHandle(self.0.with(|engine| engine.next_fence())))
    }

    fn fence_passed(&self, fence: FenceHandle) -> Result<bool> {
        Ok(self.0.with(|engine| engine.completed + 1 >= fence.0))
    }

    fn wait_on_device(&self, _: StreamHandle, _: FenceHandle) -> Result<()> {
        Ok(())
    }

    fn wait_on_host(&self, fence: FenceHandle) -> Result<()> {
        self.0.with(|engine| engine.run_until(fence.0));
        Ok(())
    }

    fn release_fence(&self, _: FenceHandle) {}

    fn synchronize_stream(&self, stream: StreamHandle) -> Result<()> {
        self.wait_on_host(self.record_fence(stream)?)
    }

    fn synchronize_device(&self) -> Result<()> {
        self.synchronize_stream(StreamHandle(1))
    }
}
