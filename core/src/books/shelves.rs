//! Shelves: the free blocks of one zone and one owner, in bins by size. Two levels of bitmaps find
//! a bin in O(1); there are 32 bins an octave, each a LIFO list.

use super::table::{entry, index};
use super::{BlockIx, Heap, State, StreamIx, ZoneIx};
use crate::platform::Storage;
use bytemuck::{Pod, Zeroable};
use core::iter::successors;

index!(ShelfIx);

/// The largest block or region: 4 TiB.
pub(crate) const MAX_BYTES: u64 = 1 << 42;
const WORDS: usize = bin_of(MAX_BYTES) / 64 + 1;

/// Sizes are multiples of 16. Below 1 KiB each has a bin; above, the top six bits choose one.
#[inline(always)]
pub(crate) const fn bin_of(size: u64) -> usize {
    let units = size >> 4;
    let shift = (units | 32).ilog2() - 5;
    ((shift as usize) << 5) + (units >> shift) as usize
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ShelfSlot {
    /// Bytes in the live blocks that come back here.
    pub(crate) live_bytes: u64,
    /// Freed blocks up to this size stay unmerged for a while.
    pub(crate) recent_limit: u64,
    /// How many such blocks there are.
    pub(crate) live: u32,
    /// `NIL` on a common shelf, and once the owner has retired and drained.
    pub(crate) owner: StreamIx,
    pub(crate) zone: ZoneIx,
    /// The zone's common shelf.
    pub(crate) common: ShelfIx,
    /// Where its bins start in the table of heads.
    pub(crate) first_head: u32,
    /// Which words of `occupied` are not zero.
    summary: u32,
    occupied: [u64; WORDS],
    /// No block here has an earlier epoch.
    pub(crate) oldest_epoch: u64,
    /// Pending and returning blocks that name this shelf.
    pub(crate) parked: u32,
    /// The zone's next shelf.
    pub(crate) next: ShelfIx,
}

entry!(ShelfSlot, ShelfIx, FreeLists, next);

impl ShelfSlot {
    pub(crate) fn is_bare(&self) -> bool {
        self.summary == 0
    }

    pub(crate) fn is_occupied(&self, bin: usize) -> bool {
        self.occupied[bin / 64] >> (bin % 64) & 1 == 1
    }

    /// The first occupied bin from `bin` upwards.
    #[inline(always)]
    pub(crate) fn bin_from(&self, bin: usize) -> Option<usize> {
        let here = self.occupied.get(bin / 64)? >> (bin % 64);
        if here != 0 {
            return Some(bin + here.trailing_zeros() as usize);
        }
        let word = (self.summary & (!1 << (bin / 64))).trailing_zeros() as usize;
        Some(word * 64 + self.occupied.get(word)?.trailing_zeros() as usize)
    }

    /// The last occupied bin before `bin`.
    fn bin_before(&self, bin: usize) -> Option<usize> {
        (0..WORDS.min(bin / 64 + 1)).rev().find_map(|word| {
            let mask = if word == bin / 64 { (1 << (bin % 64)) - 1 } else { u64::MAX };
            Some(word * 64 + (self.occupied[word] & mask).checked_ilog2()? as usize)
        })
    }
}

impl<S: Storage> Heap<S> {
    #[inline(always)]
    pub(crate) fn head(&self, shelf: ShelfIx, bin: usize) -> BlockIx {
        self.heads[self.shelves[shelf].first_head as usize + bin]
    }

    /// A block of at least `size`, and its bin. The head of the request's own bin is tried first: rounding up to
    /// the next bin would miss exact fits, which repeating jobs live on.
    #[inline(always)]
    pub(crate) fn find(&self, shelf: ShelfIx, size: u64) -> Option<(BlockIx, usize)> {
        let bin = self.shelves[shelf].bin_from(bin_of(size))?;
        let block = self.head(shelf, bin);
        if self.blocks[block].size >= size {
            return Some((block, bin));
        }
        let bin = self.shelves[shelf].bin_from(bin + 1)?;
        Some((self.head(shelf, bin), bin))
    }

    /// [Finds](Self::find) a block, and takes it off the shelf.
    #[inline(always)]
    pub(crate) fn take_fit(&mut self, shelf: ShelfIx, size: u64) -> Option<BlockIx> {
        let (block, bin) = self.find(shelf, size)?;
        let next = self.blocks[block].next;
        self.blocks[next].previous = BlockIx::NIL;
        self.set_head(shelf, bin, next);
        Some(block)
    }

    /// Puts a block on the shelf that it names, without merging.
    #[inline(always)]
    pub(crate) fn shelve(&mut self, block: BlockIx) {
        let slot = &mut self.blocks[block];
        let bin = bin_of(slot.size);
        let shelf = &mut self.shelves[slot.shelf];
        shelf.occupied[bin / 64] |= 1 << (bin % 64);
        shelf.summary |= 1 << (bin / 64);
        let next = core::mem::replace(&mut self.heads[shelf.first_head as usize + bin], block);
        (slot.previous, slot.next, slot.bin) = (BlockIx::NIL, next, bin as u16);
        self.blocks[next].previous = block;
    }

    #[inline(always)]
    pub(crate) fn unshelve(&mut self, block: BlockIx) {
        let slot = &self.blocks[block];
        let (previous, next, bin, shelf) =
            (slot.previous, slot.next, slot.bin as usize, slot.shelf);
        self.blocks[next].previous = previous;
        if previous != BlockIx::NIL {
            self.blocks[previous].next = next;
        } else {
            self.set_head(shelf, bin, next);
        }
    }

    #[inline(always)]
    fn set_head(&mut self, shelf: ShelfIx, bin: usize, next: BlockIx) {
        let shelf = &mut self.shelves[shelf];
        self.heads[shelf.first_head as usize + bin] = next;
        let word = &mut shelf.occupied[bin / 64];
        *word &= !(u64::from(next == BlockIx::NIL) << (bin % 64));
        shelf.summary &= !(u32::from(*word == 0) << (bin / 64));
    }

    /// Merges a free block or a hole with its like on the same shelf, and shelves the result. Other
    /// owners' blocks stay apart, since epochs of different streams do not compare.
    #[inline(always)]
    pub(crate) fn merge_and_shelve(&mut self, mut block: BlockIx) {
        let slot = &self.blocks[block];
        let (before, after, kind) = (slot.before, slot.after, (slot.state, slot.shelf));
        if (self.blocks[after].state, self.blocks[after].shelf) == kind {
            self.unshelve(after);
            self.absorb(block, after);
        }
        if (self.blocks[before].state, self.blocks[before].shelf) == kind {
            self.unshelve(before);
            self.absorb(before, block);
            block = before;
        }
        self.shelve(block);
    }

    /// Makes a block that is on no list free, for the owner of `shelf` as of `epoch`.
    pub(crate) fn stock(&mut self, block: BlockIx, shelf: ShelfIx, epoch: u64) {
        let slot = &mut self.blocks[block];
        (slot.state, slot.shelf, slot.mark) = (State::Free, shelf, epoch);
        self.shelves[shelf].oldest_epoch = self.shelves[shelf].oldest_epoch.min(epoch);
        self.merge_and_shelve(block);
    }

    /// A shelf's blocks, from the bin of `size` upwards.
    pub(crate) fn smallest_first(
        &self,
        shelf: ShelfIx,
        size: u64,
    ) -> impl Iterator<Item = BlockIx> {
        let slot = &self.shelves[shelf];
        successors(slot.bin_from(bin_of(size)), |&bin| slot.bin_from(bin + 1))
            .flat_map(move |bin| self.list(self.head(shelf, bin)))
    }

    pub(crate) fn largest_first(&self, shelf: ShelfIx) -> impl Iterator<Item = BlockIx> {
        let slot = &self.shelves[shelf];
        successors(slot.bin_before(WORDS * 64), |&bin| slot.bin_before(bin))
            .flat_map(move |bin| self.list(self.head(shelf, bin)))
    }

    /// Visits a shelf's blocks from the bin of `size` upwards, until `visit` returns false. It may
    /// take the block that it is given off the shelf, but no other.
    pub(crate) fn visit_shelf(
        &mut self,
        shelf: ShelfIx,
        size: u64,
        mut visit: impl FnMut(&mut Self, BlockIx) -> bool,
    ) {
        let mut from = bin_of(size);
        while let Some(bin) = self.shelves[shelf].bin_from(from) {
            let mut next = self.head(shelf, bin);
            while let Some(block) = next.some() {
                next = self.blocks[block].next;
                if !visit(self, block) {
                    return;
                }
            }
            from = bin + 1;
        }
    }
}
