//! Finding a live block by its address.
//!
//! The index is a chained hash table that the first lookup turns on, so that a program that uses
//! only handles never pays for it. It grows by linear hashing, one bucket at a time, so that it
//! stays dense in the cache and no call rehashes it whole.

use super::{BlockSlot, State};
use crate::Result;
use crate::capacity::slots;
use crate::heap::index::BlockIx;
use crate::platform::Storage;
use crate::table::{Table, take_table};
use core::iter::successors;

/// Buckets for each block slot in use, while the table has room: short chains spare mispredictions.
const SPARSENESS: u32 = 4;

type Blocks<S> = Table<S, BlockSlot>;

pub(super) struct AddressIndex<S: Storage> {
    buckets: S::Table<BlockIx>,
    /// The buckets in use; 0 while the index is off.
    len: u32,
    /// Covers `len`: the next power of two, less one.
    mask: u32,
    /// The block table's high-water mark up to which `len` is enough.
    enough_for: u32,
}

#[inline(always)]
fn hash(address: u64) -> u32 {
    // Addresses end in many zeroes, so the bits that a product mixes best are its highest.
    (address.wrapping_mul(0x9e37_79b9_7f4a_7c15).swap_bytes()) as u32
}

impl<S: Storage> AddressIndex<S> {
    pub(super) fn new(storage: &mut S, blocks: u32) -> Result<Self> {
        Ok(Self { buckets: take_table(storage, slots(blocks))?, len: 0, mask: 0, enough_for: 0 })
    }

    #[inline(always)]
    pub(super) fn is_on(&self) -> bool {
        self.len != 0
    }

    pub(super) fn turn_on(&mut self, blocks: &mut Blocks<S>) {
        if self.is_on() {
            return;
        }
        self.len = 1;
        self.grow(blocks);
        for block in blocks.indices() {
            if blocks[block].state == State::Live {
                self.chain(blocks, block);
            }
        }
    }

    #[inline(always)]
    fn bucket(&self, address: u64) -> usize {
        let bucket = hash(address) & self.mask;
        (if bucket < self.len { bucket } else { bucket & (self.mask >> 1) }) as usize
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, blocks: &mut Blocks<S>, block: BlockIx) {
        if self.is_on() {
            self.chain(blocks, block);
            if blocks.high_water() > self.enough_for {
                self.grow(blocks);
            }
        }
    }

    #[inline(always)]
    fn chain(&mut self, blocks: &mut Blocks<S>, block: BlockIx) {
        let slot = &mut blocks[block];
        let bucket = self.bucket(slot.address);
        slot.next = core::mem::replace(&mut self.buckets[bucket], block);
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, blocks: &mut Blocks<S>, block: BlockIx) {
        if !self.is_on() {
            return;
        }
        let (bucket, next) = (self.bucket(blocks[block].address), blocks[block].next);
        let mut previous = self.buckets[bucket];
        if previous == block {
            self.buckets[bucket] = next;
            return;
        }
        while previous != BlockIx::NIL && blocks[previous].next != block {
            previous = blocks[previous].next;
        }
        blocks[previous].next = next;
    }

    #[cold]
    fn grow(&mut self, blocks: &mut Blocks<S>) {
        self.enough_for = blocks.high_water();
        let most = (self.buckets.len() as u32).min(1 << 31);
        while self.len < self.enough_for.saturating_mul(SPARSENESS).min(most) {
            let added = self.len;
            self.len += 1;
            self.mask = self.len.next_power_of_two() - 1;
            let split = (added & (self.mask >> 1)) as usize;
            let mut next = core::mem::take(&mut self.buckets[split]);
            while let Some(block) = next.some() {
                next = blocks[block].next;
                self.chain(blocks, block);
            }
        }
    }

    #[inline(always)]
    pub(super) fn find(&self, blocks: &Blocks<S>, address: u64) -> Option<BlockIx> {
        successors(self.buckets[self.bucket(address)].some(), |&block| blocks[block].next.some())
            .find(|&block| blocks[block].address == address)
    }
}
