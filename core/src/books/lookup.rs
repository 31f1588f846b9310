//! Finding a block by its address.
//!
//! The index is a chained hash table that the first lookup turns on, so that a program that uses
//! only handles never pays for it. It grows by linear hashing, one bucket at a time, so that it
//! stays dense in the cache and no call rehashes it whole.

use super::table::take_table;
use super::{BlockIx, Heap, RegionIx, State, ZoneIx};
use crate::capacity::slots;
use crate::platform::Storage;
use crate::{Address, Error, Result};

/// Buckets for each block slot in use, while the table has room: short chains spare mispredictions.
const SPARSENESS: u32 = 4;

pub(crate) struct AddressIndex<S: Storage> {
    buckets: S::Table<BlockIx>,
    /// The buckets in use; 0 while the index is off.
    len: u32,
    /// Covers `len`: the next power of two, less one.
    mask: u32,
    /// The block table's high-water mark up to which `len` is enough.
    enough_for: u32,
}

impl<S: Storage> AddressIndex<S> {
    pub(crate) fn new(storage: &mut S, blocks: u32) -> Result<Self> {
        Ok(Self { buckets: take_table(storage, slots(blocks))?, len: 0, mask: 0, enough_for: 0 })
    }

    #[inline(always)]
    fn bucket(&self, address: u64) -> usize {
        let bucket = hash(address) & self.mask;
        (if bucket < self.len { bucket } else { bucket & (self.mask >> 1) }) as usize
    }
}

#[inline(always)]
fn hash(address: u64) -> u32 {
    // Addresses end in many zeroes, so the bits that a product mixes best are its highest.
    (address.wrapping_mul(0x9e37_79b9_7f4a_7c15).swap_bytes()) as u32
}

impl<S: Storage> Heap<S> {
    pub(crate) fn is_indexing(&self) -> bool {
        self.index.len != 0
    }

    #[inline(always)]
    pub(crate) fn index_block(&mut self, block: BlockIx) {
        if self.index.len != 0 {
            self.chain(block);
            if self.blocks.high_water() > self.index.enough_for {
                self.grow_index();
            }
        }
    }

    #[inline(always)]
    fn chain(&mut self, block: BlockIx) {
        let slot = &mut self.blocks[block];
        let bucket = self.index.bucket(slot.address);
        slot.next = core::mem::replace(&mut self.index.buckets[bucket], block);
    }

    #[inline(always)]
    pub(crate) fn unindex_block(&mut self, block: BlockIx) {
        if self.index.len == 0 {
            return;
        }
        let (address, next) = (self.blocks[block].address, self.blocks[block].next);
        let bucket = self.index.bucket(address);
        let mut previous = self.index.buckets[bucket];
        if previous == block {
            self.index.buckets[bucket] = next;
            return;
        }
        while previous != BlockIx::NIL && self.blocks[previous].next != block {
            previous = self.blocks[previous].next;
        }
        self.blocks[previous].next = next;
    }

    #[cold]
    fn grow_index(&mut self) {
        self.index.enough_for = self.blocks.high_water();
        let most = (self.index.buckets.len() as u32).min(1 << 31);
        while self.index.len < self.index.enough_for.saturating_mul(SPARSENESS).min(most) {
            let added = self.index.len;
            self.index.len += 1;
            self.index.mask = self.index.len.next_power_of_two() - 1;
            let split = (added & (self.index.mask >> 1)) as usize;
            let mut next = core::mem::take(&mut self.index.buckets[split]);
            while let Some(block) = next.some() {
                next = self.blocks[block].next;
                self.chain(block);
            }
        }
    }

    /// The live block that starts at `address`, if the index is on.
    #[inline(always)]
    pub(crate) fn indexed(&self, address: Address) -> Option<BlockIx> {
        let first = self.index.buckets[self.index.bucket(address.0)];
        self.list(first).find(|&block| self.blocks[block].address == address.0)
    }

    #[inline(always)]
    pub(crate) fn freeable_at(&self, address: Address) -> Option<BlockIx> {
        // Growable buffers are marked special, so that other blocks are spared the look.
        self.indexed(address)
            .filter(|&block| !self.blocks[block].special && !self.blocks[block].is_sealed())
    }

    /// The block that was allocated at `address`, or why there is none.
    pub(crate) fn block_at(&mut self, address: Address) -> Result<BlockIx> {
        if !self.is_indexing() {
            self.index.len = 1;
            self.grow_index();
            for block in self.blocks.indices() {
                if self.blocks[block].state == State::Live {
                    self.chain(block);
                }
            }
        }
        let found = self.indexed(address).or_else(|| self.block_around(address.0));
        let block = found.filter(|&block| !self.is_growable(block));
        let block = block.ok_or(Error::UnknownAddress(address))?;
        let slot = &self.blocks[block];
        match slot.state {
            State::Live if slot.address == address.0 && slot.is_sealed() => {
                Err(Error::Sealed(address))
            }
            State::Live if slot.address == address.0 => Ok(block),
            State::Live => Err(Error::InteriorAddress { address, block: Address(slot.address) }),
            State::Hole | State::Filling => Err(Error::UnknownAddress(address)),
            _ => Err(Error::AlreadyFree(address)),
        }
    }

    /// The block, in any state, that covers `address`. O(blocks).
    pub(crate) fn block_around(&self, address: u64) -> Option<BlockIx> {
        let mut blocks = self.blocks.iter();
        blocks
            .find(|(_, slot)| slot.state != State::Vacant && slot.contains(address))
            .map(|(at, _)| at)
    }

    pub(crate) fn region_around(&self, address: u64) -> Option<RegionIx> {
        let mut regions = self.regions.iter().filter(|(_, slot)| slot.zone != ZoneIx::NIL);
        regions.find(|(_, slot)| address.wrapping_sub(slot.base) < slot.bytes).map(|(at, _)| at)
    }
}
