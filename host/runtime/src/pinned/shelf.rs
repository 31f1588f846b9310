//! Freed buffers that no work was noted on, kept for the next request of exactly their size.
//!
//! To the core they are still live. All go back to it before it serves a request or reports
//! anything, so its peaks are the program's, and a *spare* never costs memory. They go back under
//! the shelf's lock: a request that finds the shelf empty then finds them in the core.

use crate::{Address, Block, Result};
use bytemuck::Zeroable;
use pagequilt::platform::Lock;
use pagequilt::{Allocator, Platform};

/// Of addresses, and of sizes: one for each bit of a `u128`.
const BUCKETS: usize = 128;
/// The buffers that a bucket of addresses has room for. The core deals with any others.
const WAYS: usize = 8;
const NONE: u16 = u16::MAX;

#[derive(Clone, Copy, Default, Zeroable)]
struct Entry {
    /// 0 if the entry is unused.
    address: u64,
    size: u64,
    /// The requests that it has served unknown to the core.
    reuses: u64,
    is_spare: bool,
    size_bucket: u8,
    /// The next spare in its bucket of sizes.
    next: u16,
}

struct Table {
    /// Live buffers and spares, by address.
    entries: Box<[Entry; BUCKETS * WAYS]>,
    /// The latest spare in each bucket of sizes.
    spares: [u16; BUCKETS],
    /// The buckets that may have an entry, and those that may have a spare.
    occupied: u128,
    stocked: u128,
}

#[inline(always)]
fn bucket_of(key: u64) -> usize {
    (key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (u64::BITS - BUCKETS.ilog2())) as usize
}

fn take_bits(bits: &mut u128) -> impl Iterator<Item = usize> + use<> {
    let first = Some(std::mem::take(bits)).filter(|&bits| bits != 0);
    std::iter::successors(first, |bits| Some(bits & (bits - 1)).filter(|&rest| rest != 0))
        .map(|bits| bits.trailing_zeros() as usize)
}

impl Table {
    #[inline(always)]
    fn find(&self, bucket: usize, address: u64) -> Option<usize> {
        (bucket * WAYS..(bucket + 1) * WAYS).find(|&at| self.entries[at].address == address)
    }

    #[inline(always)]
    fn entry_of(&self, Address(address): Address) -> Option<usize> {
        if address == 0 { None } else { self.find(bucket_of(address), address) }
    }

    #[inline(always)]
    fn take(&mut self, size: u64) -> Option<Address> {
        let bucket = bucket_of(size);
        let (mut before, mut at) = (None, usize::from(self.spares[bucket]));
        while self.entries.get(at)?.size != size {
            (before, at) = (Some(at), self.entries[at].next.into());
        }
        let entry = &mut self.entries[at];
        (entry.is_spare, entry.reuses) = (false, entry.reuses + 1);
        let Entry { address, next, .. } = *entry;
        *before.map_or(&mut self.spares[bucket], |it| &mut self.entries[it].next) = next;
        Some(Address(address))
    }

    #[inline(always)]
    fn put(&mut self, at: usize) {
        let entry = &mut self.entries[at];
        let bucket = usize::from(entry.size_bucket) % BUCKETS;
        (entry.is_spare, entry.next) = (true, self.spares[bucket]);
        if entry.next == NONE {
            self.stocked |= 1 << bucket;
        }
        self.spares[bucket] = at as u16;
    }

    fn remove<P: Platform>(&mut self, at: usize, core: &Allocator<P>) -> Entry {
        let entry = std::mem::take(&mut self.entries[at]);
        if entry.reuses > 0 {
            core.count_reuses(Address(entry.address), entry.reuses);
        }
        entry
    }

    #[inline]
    fn return_spares<P: Platform>(&mut self, core: &Allocator<P>) {
        for bucket in take_bits(&mut self.stocked) {
            let mut at = std::mem::replace(&mut self.spares[bucket], NONE);
            while at != NONE {
                let spare = self.remove(at.into(), core);
                // Only guard mode can fail the free of a live block, and pinned memory has none.
                _ = core.free_address(Address(spare.address));
                at = spare.next;
            }
        }
    }
}

/// The cache in front of a core. This is not a stable interface.
pub struct Shelf<P: Platform>(P::FastLock<Table>);

impl<P: Platform> Default for Shelf<P> {
    fn default() -> Self {
        let entries = bytemuck::zeroed_box();
        Self(Lock::new(Table { entries, spares: [NONE; BUCKETS], occupied: 0, stocked: 0 }))
    }
}

impl<P: Platform> Shelf<P> {
    /// A spare of this size.
    #[inline(always)]
    pub fn take(&self, size: u64) -> Option<Address> {
        self.0.with(|table| table.take(size))
    }

    /// Gives the core all that is free. This comes before each request to it.
    #[inline]
    pub fn return_spares(&self, core: &Allocator<P>) {
        self.0.with(|table| table.return_spares(core));
    }

    /// Lets a block that the core has just served become a spare at its free.
    #[inline]
    pub fn admit(&self, block: Block) -> Address {
        let (address, size) = (block.address().0, block.size());
        let (bucket, size_bucket) = (bucket_of(address), bucket_of(size) as u8);
        self.0.with(|table| {
            // A buffer that was freed straight to the core has left its entry behind.
            if let Some(at) = table.find(bucket, address).or_else(|| table.find(bucket, 0)) {
                table.entries[at] = Entry { address, size, size_bucket, ..Entry::default() };
                table.occupied |= 1 << bucket;
            }
        });
        block.address()
    }

    /// Keeps a live buffer as a spare. If it returns false, the core must free the buffer, or say what
    /// is wrong with it.
    #[inline(always)]
    #[must_use]
    pub fn keep(&self, buffer: Address) -> bool {
        self.0.with(|table| {
            let live = table.entry_of(buffer).filter(|&at| !table.entries[at].is_spare);
            live.map(|at| table.put(at)).is_some()
        })
    }

    /// The core's block for a live buffer, which will then be the core's to free.
    pub fn withdraw(&self, buffer: Address, core: &Allocator<P>) -> Result<Block> {
        self.0.with(|table| match table.entry_of(buffer) {
            Some(at) if table.entries[at].is_spare => table.return_spares(core),
            Some(at) => _ = table.remove(at, core),
            None => {}
        });
        core.block_at(buffer)
    }

    /// Forgets every buffer, so that the core knows all that has happened and sees each free.
    pub fn clear(&self, core: &Allocator<P>) {
        self.0.with(|table| {
            table.return_spares(core);
            for bucket in take_bits(&mut table.occupied) {
                (bucket * WAYS..(bucket + 1) * WAYS).for_each(|at| _ = table.remove(at, core));
            }
        });
    }
}
