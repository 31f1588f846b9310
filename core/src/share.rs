//! Memory that other devices and processes use.
//!
//! This is the mapping alone. Carrying a [`Layout`] and descriptors to another process is the
//! embedder's part, which `pagequilt-runtime` plays over Unix sockets.
//!
//! ```text
//! exporter                                   importer
//! export(block) ───────── layout ──────────► begin_import
//! export_page ◄────────── page number ────── import_status: Needs(page)  ◄─┐
//!             ─────────── descriptor ──────► import_page ──────────────────┘
//!                                            import_status: Ready(span)
//! end_lease ◄──────────── released, or dead  release_import
//! ```
//!
//! An importer *mirrors* a region: it reserves as many addresses, and maps each page at the offset
//! that it has in the exporter. Blocks that share a page therefore share its one mapping.

pub use crate::ids::{ImportId, LeaseId};

use crate::capacity::MAX_BYTES;
use crate::hal::OsHandle;
use crate::{Address, Error, Result, Span, Tag};
use core::ops::Range;

/// Where a block lies in its exporter. An importer checks it, so it may come from anywhere.
///
/// Embedders send it field by field, so it will never gain one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// Names the pool among all those of the exporting process.
    pub pool: u64,
    /// The start of the block's region, in the exporter's addresses.
    pub region: Address,
    /// The region's size: whole pages.
    pub region_bytes: u64,
    /// The size of each page.
    pub page_size: u64,
    /// Where the block starts in the region.
    pub offset: u64,
    /// The size that was asked for.
    pub size: u64,
}

impl Layout {
    /// The numbers, in the region, of the pages that the block touches: at least one.
    pub fn pages(&self) -> Result<Range<u64>> {
        let end = self.offset.checked_add(self.size.max(1)).ok_or(Error::BadLayout)?;
        let sound = end <= self.region_bytes
            && self.region_bytes <= MAX_BYTES
            && self.region_bytes.is_multiple_of(self.page_size)
            && self.region.checked_add(self.region_bytes).is_some();
        if !sound {
            return Err(Error::BadLayout);
        }
        Ok(self.offset / self.page_size..end.div_ceil(self.page_size))
    }
}

/// A block on loan to other processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "the block cannot be reused until its lease is ended"]
#[non_exhaustive]
pub struct Exported {
    /// What keeps the block and its pages in place.
    pub lease: LeaseId,
    /// What an importer needs to know.
    pub layout: Layout,
    /// The block's label.
    pub tag: Tag,
}

/// One page, for another process to map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "the descriptor stays open until it is closed"]
#[non_exhaustive]
pub struct ExportedPage {
    /// Where the page is mapped in this process.
    pub start: Address,
    /// Its size, which all the pages under one block share.
    pub size: u64,
    /// Names the page. The caller closes it.
    pub descriptor: OsHandle,
}

/// How far an import has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImportStatus {
    /// The page of the region with this number is not mapped yet.
    Needs(u64),
    /// The block can be used at these addresses.
    Ready(Span),
}
