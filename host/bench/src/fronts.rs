//! The ways to allocate and free that are timed, behind one trait so that one loop serves them all.

use pagequilt_bench::Result;
use pagequilt_runtime::{Address, Allocator, Block, StreamId};

pub(crate) trait Front {
    type Held;
    fn allocate(&mut self, bytes: u64, stream: usize) -> Result<Self::Held>;
    fn free(&mut self, held: Self::Held) -> Result<()>;
    fn record(&mut self, held: &Self::Held, stream: usize) -> Result<()>;
}

pub(crate) struct Opened {
    pub(crate) allocator: Allocator,
    pub(crate) streams: Vec<StreamId>,
}

/// The thread-safe front, by handle.
impl Front for Opened {
    type Held = Block;

    #[inline(always)]
    fn allocate(&mut self, bytes: u64, stream: usize) -> Result<Block> {
        Ok(self.allocator.allocate(bytes, self.streams[stream])?)
    }

    #[inline(always)]
    fn free(&mut self, held: Block) -> Result<()> {
        Ok(self.allocator.free(held)?)
    }

    fn record(&mut self, held: &Block, stream: usize) -> Result<()> {
        Ok(self.allocator.record_stream(held, self.streams[stream])?)
    }
}

pub(crate) struct ByAddress(pub(crate) Opened);

impl Front for ByAddress {
    type Held = Address;

    #[inline(always)]
    fn allocate(&mut self, bytes: u64, stream: usize) -> Result<Address> {
        Ok(self.0.allocate(bytes, stream)?.address())
    }

    #[inline(always)]
    fn free(&mut self, held: Address) -> Result<()> {
        Ok(self.0.allocator.free_address(held)?)
    }

    fn record(&mut self, held: &Address, stream: usize) -> Result<()> {
        let block = self.0.allocator.block_at(*held)?;
        self.0.record(&block, stream)
    }
}

pub(crate) struct Exclusive(pub(crate) Opened);

impl Front for Exclusive {
    type Held = Block;

    #[inline(always)]
    fn allocate(&mut self, bytes: u64, stream: usize) -> Result<Block> {
        Ok(self.0.allocator.allocate_mut(bytes, self.0.streams[stream])?)
    }

    #[inline(always)]
    fn free(&mut self, held: Block) -> Result<()> {
        Ok(self.0.allocator.free_mut(held)?)
    }

    fn record(&mut self, held: &Block, stream: usize) -> Result<()> {
        self.0.record(held, stream)
    }
}

/// The floor: offsets in units of 512 bytes, with no streams, lock, statistics or checks.
impl Front for offset_allocator::Allocator {
    type Held = offset_allocator::Allocation;

    #[inline(always)]
    fn allocate(&mut self, bytes: u64, _: usize) -> Result<Self::Held> {
        Ok(Self::allocate(self, bytes.div_ceil(512).max(1) as u32).ok_or("the floor is full")?)
    }

    #[inline(always)]
    fn free(&mut self, held: Self::Held) -> Result<()> {
        Self::free(self, held);
        Ok(())
    }

    fn record(&mut self, _: &Self::Held, _: usize) -> Result<()> {
        Ok(())
    }
}
