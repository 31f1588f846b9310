//! Setting up symmetric memory. Each rank has one page of its own, in a pool of its own:
//!
//! ```text
//! [ buffer | signal pad | table of buffers | table of pads ]
//! ```
//!
//! Nothing else ever lies in that page, and the driver keeps its memory while any rank maps it. So
//! a rank can drop its memory without telling the others, even while their writes to its buffer are
//! queued.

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

/// What dropping gives back, however far the setup got.
#[derive(Debug)]
pub(super) struct Resources {
    pub(super) allocator: Arc<Allocator>,
    pool: PoolId,
    block: Option<Block>,
    lease: Option<LeaseId>,
    imports: Vec<ImportId>,
}

impl Drop for Resources {
    fn drop(&mut self) {
        let allocator = &self.allocator;
        // The lease keeps the freed block from being reused until the device is idle.
        let _ = self.block.take().map(|block| allocator.free(block));
        let synchronized = allocator.synchronize().or_else(|_| allocator.synchronize());
        if matches!(synchronized, Ok(()) | Err(Error::DeviceLost)) {
            self.imports.iter().for_each(|&it| drop(allocator.release_import_after(it, &[])));
            let _ = self.lease.map(|lease| allocator.end_lease(lease));
        }
        let _ = allocator.release_pool(self.pool);
    }
}

/// One rank's own buffer, before the others' are mapped.
struct LocalBuffer {
    resources: Resources,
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

impl LocalBuffer {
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
        let mut resources =
            Resources { allocator, pool, block: None, lease: None, imports: Vec::new() };
        let pad_offset = bytes.checked_next_multiple_of(PAD_ALIGNMENT).unwrap_or(u64::MAX);
        let total = pad_offset.saturating_add(SymmetricMemory::PAD_BYTES + 16 * u64::from(ranks));
        let request = Request::new(total, stream).in_pool(pool).tagged(Tag::new("symm"));
        let block = resources.block.insert(resources.allocator.allocate_with(request)?);
        let Exported { lease, layout, .. } = resources.allocator.export(block)?;
        resources.lease = Some(lease);
        let own = block.range(0, total)?;
        let pad = own.range(pad_offset, SymmetricMemory::PAD_BYTES)?;
        transfer.fill(handle, pad.address(), pad.size(), 0)?;
        let descriptor = open_page(&resources.allocator, lease, layout.pages()?.start)?;
        streams.synchronize_stream(handle)?;
        Ok((Self { resources, bytes, pad_offset, stream: handle, own, layout }, descriptor))
    }

    fn import(&mut self, peer: &Peer) -> Result<Span> {
        let allocator = &self.resources.allocator;
        let import = allocator.begin_import(peer.exporter, &peer.layout)?;
        self.resources.imports.push(import);
        map_page(allocator, import, peer.layout.pages()?.start, &peer.descriptor)?;
        match allocator.import_status(import)? {
            ImportStatus::Ready(span) => Ok(span),
            ImportStatus::Needs(_) => Err(Error::BadLayout.into()),
        }
    }

    fn complete(mut self, rank: u32, peers: Vec<Peer>) -> Result<SymmetricMemory> {
        let mut allocations =
            peers.iter().map(|peer| self.import(peer)).collect::<Result<Vec<_>>>()?;
        allocations.insert(rank as usize, self.own);
        let parts = |offset, size| -> crate::Result<Vec<_>> {
            allocations.iter().map(|allocation| allocation.range(offset, size)).collect()
        };
        let (buffers, pads) =
            (parts(0, self.bytes)?, parts(self.pad_offset, SymmetricMemory::PAD_BYTES)?);
        let (offset, size) =
            (self.pad_offset + SymmetricMemory::PAD_BYTES, 8 * allocations.len() as u64);
        let tables = [self.own.range(offset, size)?, self.own.range(offset + size, size)?];
        let entries: Vec<_> =
            buffers.iter().chain(&pads).flat_map(|it| it.address().0.to_le_bytes()).collect();
        transfer(&self.resources.allocator)?.write(self.stream, &entries, tables[0].address())?;
        Ok(SymmetricMemory {
            rank,
            buffers,
            pads,
            tables,
            timed_out: false.into(),
            resources: self.resources,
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
        let (local, descriptor) = LocalBuffer::prepare(allocator, (bytes, stream), self.ranks())
            .map_err(|error| self.fail_round(error, deadline))?;
        let peers = self.exchange_buffers(&local, descriptor, deadline)?;
        // If any two ranks disagree then every rank sees one that differs, so all stop here.
        if let Some(different) = peers.iter().find(|peer| peer.bytes != bytes) {
            let error = ShareError::SizeMismatch { ours: bytes, theirs: different.bytes };
            return Err(error.of_rank(different.rank));
        }
        let memory = local.complete(self.rank(), peers);
        let memory = memory.map_err(|error| self.fail_round(error, deadline))?;
        self.round(&Message::Done, None, deadline, |_, received| match received.0 {
            Message::Done => Ok(()),
            _ => Err(ShareError::Unexpected),
        })?;
        Ok(memory)
    }

    fn exchange_buffers(
        &mut self,
        own: &LocalBuffer,
        page: OwnedFd,
        deadline: Deadline,
    ) -> Result<Vec<Peer>> {
        let message =
            Message::Buffer { exporter: process_number(), bytes: own.bytes, layout: own.layout };
        self.round(&message, Some(page.as_fd()), deadline, |rank, received| match received {
            (Message::Buffer { exporter, bytes, layout }, Some(descriptor)) => {
                Ok(Peer { rank, exporter, bytes, layout, descriptor })
            }
            _ => Err(ShareError::Unexpected),
        })
    }
}
