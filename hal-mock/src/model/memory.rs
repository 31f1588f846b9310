//! Physical memory, its addresses, and who pays for it.

use super::clock::Clock;
use super::contents::Contents;
use super::{Uses, World};
use pagequilt::Address;
use pagequilt::hal::{DeviceSet, PageHandle};
use std::collections::BTreeMap;

const ALLOCATION_ALIGNMENT: u64 = 256;

slotmap::new_key_type! {
    pub(crate) struct MemoryId;
}

#[derive(Default)]
pub(crate) struct Gpu {
    used_bytes: u64,
    pub(crate) taken_by_others: u64,
}

/// A page, an allocation or a host buffer.
pub(crate) struct Memory {
    pub(crate) bytes: u64,
    pub(crate) contents: Contents,
    /// The context whose books it is on.
    pub(crate) owner: usize,
    /// For a page: the handles and reservations that keep it.
    pub(crate) holders: u64,
    /// A descriptor may still name it when its last holder has gone.
    pub(crate) exported: bool,
    /// By offset, what the sender of each raised signal had done.
    pub(crate) signals: BTreeMap<u64, Clock>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Page(PageHandle),
    Plain,
    Ordered,
    Arena,
}

/// Addresses with a whole memory behind them.
pub(crate) struct Mapping {
    pub(crate) bytes: u64,
    pub(crate) memory: MemoryId,
    pub(crate) origin: Origin,
    pub(crate) owner: usize,
    /// The start of its reservation or allocation, which no access may leave.
    pub(crate) base: u64,
    pub(crate) access: DeviceSet,
    pub(crate) uses: Uses,
    /// The next work that writes here will be lost.
    pub(crate) drops_a_write: bool,
}

impl World {
    pub(crate) fn gpu_of(&mut self, context: usize) -> &mut Gpu {
        &mut self.gpus[self.contexts[context].seat.gpu]
    }

    pub(crate) fn free_bytes(&self, context: usize) -> u64 {
        let gpu = &self.gpus[self.contexts[context].seat.gpu];
        self.settings.total_bytes - gpu.used_bytes - gpu.taken_by_others
    }

    /// Takes device memory, if there is that much.
    #[must_use]
    pub(crate) fn charge(&mut self, context: usize, bytes: u64) -> bool {
        if bytes > self.free_bytes(context) {
            return false;
        }
        self.gpu_of(context).used_bytes += bytes;
        let books = &mut self.contexts[context].books;
        books.reserved_bytes += bytes;
        books.peak_reserved_bytes = books.peak_reserved_bytes.max(books.reserved_bytes);
        true
    }

    pub(crate) fn refund(&mut self, context: usize, bytes: u64) {
        self.gpu_of(context).used_bytes -= bytes;
        self.contexts[context].books.reserved_bytes -= bytes;
    }

    pub(crate) fn new_memory(&mut self, owner: usize, bytes: u64) -> MemoryId {
        self.memories.insert(Memory {
            bytes,
            contents: Contents::new(bytes),
            owner,
            holders: 1,
            exported: false,
            signals: BTreeMap::new(),
        })
    }

    /// Drops one hold on a page's memory, which returns with the last.
    pub(crate) fn let_go(&mut self, id: MemoryId) {
        let memory = &mut self.memories[id];
        memory.holders -= 1;
        let Memory { holders: 0, owner, bytes, exported, .. } = *memory else { return };
        if !exported {
            self.memories.remove(id);
        }
        self.refund(owner, bytes);
    }

    /// Takes addresses, anywhere or at one place, if the context's process has that many left.
    pub(crate) fn take_addresses(
        &mut self,
        context: usize,
        at: Option<u64>,
        bytes: u64,
        alignment: u64,
    ) -> Option<u64> {
        let process = self.contexts[context].seat.process;
        let siblings = self.contexts.iter().filter(|other| other.seat.process == process);
        let taken: u64 = siblings.map(|sibling| sibling.address_bytes).sum();
        if bytes > self.settings.address_space - taken {
            return None;
        }
        let base = match at {
            Some(at) => self.gaps.take_at(at, bytes)?,
            None => self.gaps.take(bytes, alignment)?,
        };
        self.contexts[context].address_bytes += bytes;
        Some(base)
    }

    pub(crate) fn give_addresses_back(&mut self, context: usize, at: u64, bytes: u64) {
        self.contexts[context].address_bytes -= bytes;
        self.gaps.give_back(at, bytes);
    }

    /// Makes memory with addresses of its own. The caller does the books.
    pub(crate) fn allocate(
        &mut self,
        owner: usize,
        bytes: u64,
        origin: Origin,
    ) -> Option<(Address, MemoryId)> {
        let span = bytes.checked_next_multiple_of(ALLOCATION_ALIGNMENT)?;
        let base = self.take_addresses(owner, None, span, ALLOCATION_ALIGNMENT)?;
        let memory = self.new_memory(owner, bytes);
        let access = DeviceSet::only(self.contexts[owner].seat.ordinal);
        let (uses, drops_a_write) = (Uses::default(), false);
        let mapping = Mapping { bytes, memory, origin, owner, base, access, uses, drops_a_write };
        self.mappings.insert(base, mapping);
        Some((Address(base), memory))
    }

    /// Takes away the addresses of an allocation. Its memory is left to the caller.
    pub(crate) fn deallocate(&mut self, at: Address) -> Option<Mapping> {
        let found = self.mappings.remove(&at.0)?;
        let span = found.bytes.next_multiple_of(ALLOCATION_ALIGNMENT);
        self.give_addresses_back(found.owner, at.0, span);
        Some(found)
    }
}
