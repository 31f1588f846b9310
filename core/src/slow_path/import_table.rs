//! The tables of imports and of the mirrors that they lie in.

use crate::platform::Storage;
use crate::share::{ImportId, Layout};
use crate::table::{Table, entry, index};
use crate::{Error, Result};
use bytemuck::{Pod, Zeroable};
use core::ops::Range;

index!(pub(crate) MirrorIx);
index!(pub(crate) ImportIx);

/// Addresses that stand for one region of another process.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct MirrorSlot {
    /// The exporting process, its pool, and the region's address there.
    origin: [u64; 3],
    pub(crate) base: u64,
    /// 0 while the slot is vacant.
    pub(crate) bytes: u64,
    pub(crate) page_size: u64,
    pub(crate) imports: u32,
    next_vacant: MirrorIx,
    /// Not zero if it may hold a mapping that can never be removed, and so is not used again.
    pub(crate) leaked: u64,
}

entry!(MirrorSlot, MirrorIx, Imports, next_vacant);

impl MirrorSlot {
    /// A mirror with no addresses yet.
    pub(crate) fn of(exporter: u64, layout: &Layout) -> Self {
        Self {
            origin: [exporter, layout.pool, layout.region.0],
            bytes: layout.region_bytes,
            page_size: layout.page_size,
            ..Self::zeroed()
        }
    }

    pub(crate) fn stands_for_the_same(&self, other: &Self) -> bool {
        let identity = |it: &Self| (it.origin, it.bytes, it.page_size, it.leaked);
        identity(self) == identity(other)
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        self.base..self.base + self.bytes
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ImportSlot {
    pub(crate) address: u64,
    pub(crate) size: u64,
    /// Its pages lie from `start` to `end`, and it counts among the users of those below `reached`.
    pub(crate) start: u64,
    pub(crate) reached: u64,
    pub(crate) end: u64,
    /// 0 while the slot is vacant.
    pub(crate) stamp: u32,
    pub(crate) mirror: MirrorIx,
    next_vacant: ImportIx,
    padding: u32,
}

entry!(ImportSlot, ImportIx, Imports, next_vacant);

pub(crate) struct Imports<S: Storage> {
    pub(crate) blocks: Table<S, ImportSlot>,
    pub(crate) mirrors: Table<S, MirrorSlot>,
    /// A driver failure has left a page or a mirror that nothing uses.
    pub(crate) has_leftovers: bool,
}

impl<S: Storage> Imports<S> {
    pub(crate) fn new(storage: &mut S, capacity: u32) -> Result<Self> {
        let (blocks, mirrors) = (Table::new(storage, capacity)?, Table::new(storage, capacity)?);
        Ok(Self { blocks, mirrors, has_leftovers: false })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.blocks.in_use() == 0
    }

    pub(crate) fn find(&self, id: ImportId) -> Result<ImportIx> {
        match self.blocks.get(id.slot) {
            Some(slot) if slot.stamp == id.stamp => Ok(ImportIx(id.slot)),
            _ => Err(Error::UnknownImport),
        }
    }
}
