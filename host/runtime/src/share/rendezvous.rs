//! Setting up symmetric memory. Each rank has one page of its own, in a pool of its own:
//!
//! ```text
//! [ buffer | signal pad | table of buffers | table of pads ]
//! ```
//!
//! Nothing else ever lies in that page, and the driver keeps its memory while any rank maps it. So
//! a rank can leave without a word, even while others' writes to its buffer are queued.

use super::transport::Deadline;
use super::{
    Exported, Group, ImportId, ImportStatus, Layout, LeaseId, Message, Result, ShareError,
    SymmetricMemory, map_page, open_page, process_number,
};
use crate::config::Backing;
use crate::hal::{StreamHandle, Transfer};
use crate::{Allocator, Block, Error, Feature, PoolId, PoolOptions, Request, Span, StreamId, Tag};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

/// The pad starts on a cache line of its own.
const PAD_ALIGNMENT: u64 = 256;

/// All that must be given back, however far the meeting got.
#[derive(Debug)]
pub(super) struct Holdings {
    pub(super) allocator: Arc<Allocator>,
    pool: PoolId,
    block: Option<Block>,
    lease: Option<LeaseId>,
    imports: Vec<ImportId>,
}

impl Drop for Holdings {
    fn drop(&mut self) {
        let allocator = &self.allocator;
        // The lease keeps the block until the device has been waited for.
        let _ = self.block.take().map(|block| allocator.free(block));
        let quiet = allocator.synchronize().or_else(|_| allocator.synchronize());
        if matches!(quiet, Ok(()) | Err(Error::DeviceLost)) {
            self.imports.iter().for_each(|&it| drop(allocator.release_import_after(it, &[])));
            let _ = self.lease.map(|lease| allocator.end_lease(lease));
        }
        let _ = allocator.release_pool(self.pool);
    }
}

/// One rank's way from its own allocation to everybody's.
struct Meeting {
    holdings: Holdings,
    bytes: u64,
    pad_offset: u64,
    stream: StreamHandle,
    own: Span,
    layout: Layout,
}

/// What another rank sent.
struct Peer {
    rank: u32,
    exporter: u64,
    bytes: u64,
    layout: Layout,
    descriptor: OwnedFd,
}

fn transfer(allocator: &Allocator) -> Result<&dyn Transfer> {
    Ok(allocator.device().transfer().ok_or(Error::Unsupported(Feature::Transfer))?)
}

impl Meeting {
    /// The pad is zero before any other rank can reach it.
    fn prepare(
        allocator: &Arc<Allocator>,
        (bytes, stream): (u64, StreamId),
        ranks: u32,
    ) -> Result<(Self, OwnedFd)> {
        let (transfer, handle) = (transfer(allocator)?, allocator.stream_handle(stream)?);
        let streams = allocator.device().streams();
        if streams.is_capturing(handle)? {
            return Err(Error::Capturing.into());
        }
        let pool = allocator
            .create_pool(PoolOptions::default().shareable().backing(Backing::Dedicated))?;
        let allocator = allocator.clone();
        let mut holdings =
            Holdings { allocator, pool, block: None, lease: None, imports: Vec::new() };
        let pad_offset = bytes.checked_next_multiple_of(PAD_ALIGNMENT).unwrap_or(u64::MAX);
        let total = pad_offset.saturating_add(SymmetricMemory::PAD_BYTES + 16 * u64::from(ranks));
        let request = Request::new(total, stream).in_pool(pool).tagged(Tag::new("symm"));
        let block = holdings.block.insert(holdings.allocator.allocate_with(request)?);
        let Exported { lease, layout, .. } = holdings.allocator.export(block)?;
        holdings.lease = Some(lease);
        let own = block.range(0, total)?;
        let pad = own.range(pad_offset, SymmetricMemory::PAD_BYTES)?;
        transfer.fill(handle, pad.address(), pad.size(), 0)?;
        let descriptor = open_page(&holdings.allocator, lease, layout.pages()?.start)?;
        streams.synchronize_stream(handle)?;
        Ok((Self { holdings, bytes, pad_offset, stream: handle, own, layout }, descriptor))
    }

    fn import(&mut self, peer: &Peer) -> Result<Span> {
        let allocator = &self.holdings.allocator;
        let import = allocator.begin_import(peer.exporter, &peer.layout)?;
        self.holdings.imports.push(import);
        map_page(allocator, import, peer.layout.pages()?.start, &peer.descriptor)?;
        match allocator.import_status(import)? {
            ImportStatus::Ready(span) => Ok(span),
            ImportStatus::Needs(_) => Err(Error::BadLayout.into()),
        }
    }

    fn complete(mut self, rank: u32, peers: Vec<Peer>) -> Result<SymmetricMemory> {
        let mut wholes = peers.iter().map(|peer| self.import(peer)).collect::<Result<Vec<_>>>()?;
        wholes.insert(rank as usize, self.own);
        let parts = |offset, size| -> crate::Result<Vec<_>> {
            wholes.iter().map(|whole| whole.range(offset, size)).collect()
        };
        let (buffers, pads) =
            (parts(0, self.bytes)?, parts(self.pad_offset, SymmetricMemory::PAD_BYTES)?);
        let (offset, size) =
            (self.pad_offset + SymmetricMemory::PAD_BYTES, 8 * wholes.len() as u64);
        let tables = [self.own.range(offset, size)?, self.own.range(offset + size, size)?];
        let entries: Vec<_> =
            buffers.iter().chain(&pads).flat_map(|it| it.address().0.to_le_bytes()).collect();
        transfer(&self.holdings.allocator)?.write(self.stream, &entries, tables[0].address())?;
        Ok(SymmetricMemory {
            rank,
            buffers,
            pads,
            tables,
            timed_out: false.into(),
            holdings: self.holdings,
        })
    }
}

impl Group {
    /// Allocates `bytes` on this rank, and maps the buffers of all the others, which must ask for
    /// the same size. The pads are zero, and the buffers' contents undefined. It waits for `stream`.
    pub fn allocate_symmetric(
        &mut self,
        allocator: &Arc<Allocator>,
        bytes: u64,
        stream: StreamId,
    ) -> Result<SymmetricMemory> {
        let deadline = self.deadline();
        let (meeting, descriptor) = Meeting::prepare(allocator, (bytes, stream), self.ranks())
            .map_err(|error| self.fail_round(error, deadline))?;
        let peers = self.swap_buffers(&meeting, descriptor, deadline)?;
        // If any two ranks disagree then every rank sees one that differs, so all stop here.
        if let Some(odd) = peers.iter().find(|peer| peer.bytes != bytes) {
            let error = ShareError::SizeMismatch { ours: bytes, theirs: odd.bytes };
            return Err(error.of_rank(odd.rank));
        }
        let memory = meeting.complete(self.rank(), peers);
        let memory = memory.map_err(|error| self.fail_round(error, deadline))?;
        self.round(&Message::Done, None, deadline, |_, heard| match heard.0 {
            Message::Done => Ok(()),
            _ => Err(ShareError::Unexpected),
        })?;
        Ok(memory)
    }

    fn swap_buffers(
        &mut self,
        own: &Meeting,
        page: OwnedFd,
        deadline: Deadline,
    ) -> Result<Vec<Peer>> {
        let message =
            Message::Buffer { exporter: process_number(), bytes: own.bytes, layout: own.layout };
        self.round(&message, Some(page.as_fd()), deadline, |rank, heard| match heard {
            (Message::Buffer { exporter, bytes, layout }, Some(descriptor)) => {
                Ok(Peer { rank, exporter, bytes, layout, descriptor })
            }
            _ => Err(ShareError::Unexpected),
        })
    }
}
