//! The driver's stream-ordered pool: each block is taken from it, and given back, on a stream.

use super::{Attempt, Growth, Work, is_out_of_memory};
use crate::books::{BlockIx, Need, RegionIx, StreamIx};
use crate::hal::{Device, OrderedMemory};
use crate::platform::Platform;
use crate::{Address, Error, Feature, Result};

/// What the driver's pool promises.
const ALIGNMENT: u64 = 256;

impl<'a, P: Platform> Work<'a, P> {
    fn ordered(&self) -> Result<&'a dyn OrderedMemory> {
        self.device.ordered_memory().ok_or(Error::Unsupported(Feature::OrderedMemory))
    }

    pub(crate) fn grow_ordered(&mut self, need: &Need, attempt: &mut Attempt) -> Result<Growth> {
        let pool = self.ordered()?;
        let room = self.heap(|heap| {
            heap.need_blocks(1)?;
            let idle = heap.tally.ordered_reserved.saturating_sub(heap.in_ordered_blocks());
            let room = attempt.room(heap, need).saturating_add(idle).min(heap.pool_room(need.pool));
            Ok::<_, Error>(if attempt.device_refused() { 0 } else { room })
        })?;
        let padding = if attempt.misaligned { need.alignment.saturating_sub(ALIGNMENT) } else { 0 };
        let bytes = need.size + padding;
        if bytes > room {
            return Ok(Growth::Short(bytes - room));
        }
        let stream = match need.stream.some() {
            Some(stream) => self.heap(|heap| heap.streams[stream].handle()),
            None => self.service_stream()?,
        };
        if self.is_capturing(stream)? {
            return Err(Error::Capturing);
        }
        let at = match self.heed(pool.allocate_on(stream, bytes)) {
            Err(error) if is_out_of_memory(&error) => {
                attempt.note_refusal(self.heap(|heap| heap.tally.reserved()), bytes);
                return Ok(Growth::Short(bytes));
            }
            answer => answer?,
        };
        let aligned = at.0.next_multiple_of(need.alignment);
        let fits = aligned + need.size <= at.0 + bytes;
        let start = if fits { aligned } else { at.0 };
        let block = self.heap(|heap| {
            heap.need_blocks(1)?;
            let block = heap.lone_block(start, at.0 + bytes - start, RegionIx::NIL);
            heap.blocks[block].set_padding(start - at.0);
            heap.blocks[block].shelf = need.home;
            heap.add_backed(need.pool, heap.blocks[block].size);
            Ok(block)
        });
        let block =
            block.or_else(|error| self.heed(pool.free_on(stream, at, bytes)).and(Err(error)))?;
        let _ = self.watch_ordered_pool();
        if fits {
            return Ok(Growth::Claimed(block));
        }
        self.heap(|heap| heap.return_unused(block));
        self.return_blocks(need.stream)?;
        attempt.misaligned = true;
        self.grow_ordered(need, attempt)
    }

    /// Learns what the driver's pool holds, and keeps that within the limit where it can.
    fn watch_ordered_pool(&mut self) -> Result<()> {
        let (held, excess) = self.read_ordered_usage()?;
        if excess > 0 {
            self.trim_ordered_pool(excess.min(held))?;
        }
        Ok(())
    }

    fn read_ordered_usage(&mut self) -> Result<(u64, u64)> {
        let held = self.heed(self.ordered()?.usage())?.reserved_bytes;
        Ok(self.heap(|heap| {
            heap.tally.set_ordered_reserved(held);
            (held, heap.tally.reserved().saturating_sub(heap.policy.limit))
        }))
    }

    /// The driver trims only frees that it has seen end. The service stream has nothing else queued.
    pub(crate) fn settle_service_stream(&self) -> Result<()> {
        let stream = self.shop.service_stream;
        stream.map_or(Ok(()), |stream| self.heed(self.streams().synchronize_stream(stream)))
    }

    /// Lets the driver's pool reuse the blocks that went back on the service stream.
    pub(crate) fn settle_ordered_frees(&self) -> Result<()> {
        match self.heap(|heap| heap.tally.ordered_reserved > heap.in_ordered_blocks()) {
            true => self.settle_service_stream(),
            false => Ok(()),
        }
    }

    /// Returns how many bytes went back to the device.
    pub(crate) fn trim_ordered_pool(&mut self, bytes: u64) -> Result<u64> {
        let before = self.heap(|heap| heap.tally.ordered_reserved);
        if before == 0 || bytes == 0 {
            return Ok(0);
        }
        self.heed(self.ordered()?.trim_to(before.saturating_sub(bytes)))?;
        Ok(before.saturating_sub(self.read_ordered_usage()?.0))
    }

    /// Gives a freed block to the driver, and says whether it could yet. Its own stream orders the
    /// free; if that stream cannot be used, the free waits until the block's work has ended. From
    /// then on any stream will do, and the block's own may be far behind with other work.
    pub(crate) fn return_ordered(&mut self, block: BlockIx, caller: StreamIx) -> Result<bool> {
        let (slot, finished, orderer, handle) = self.heap(|heap| {
            let (slot, finished) = (heap.blocks[block], heap.is_finished(block));
            // Nobody's block may have been taken on the service stream, which no epoch covers.
            let owner = heap.shelves[slot.shelf].owner;
            let orderer = if finished && owner != StreamIx::NIL { caller } else { owner };
            let handle = heap.may_fence(orderer, caller).then(|| heap.streams[orderer].handle());
            // No one stream orders a free after undeclared uses.
            (slot, finished, orderer, handle.filter(|_| finished || !heap.awaits_all_streams()))
        });
        let (orderer, stream) = match handle {
            Some(stream) if !self.is_capturing(stream)? => (orderer, stream),
            _ if finished => (StreamIx::NIL, self.service_stream()?),
            _ => return Ok(false),
        };
        let taken = self
            .heap(|heap| heap.ordered_allocation(block))
            .ok_or(Error::UnknownAddress(Address(slot.address)))?;
        self.heed(self.ordered()?.free_on(stream, taken.0, taken.1))?;
        self.heap(|heap| {
            // Only a fence after the free shows that the driver can trim it.
            heap.streams[orderer].note_free();
            heap.unpark(block);
            let pool = heap.zones[heap.zone_of(block)].pool;
            heap.pools[pool].backed -= slot.size;
            heap.discard_block(block);
        });
        Ok(true)
    }
}
