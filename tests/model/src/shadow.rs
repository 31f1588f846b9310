//! The shadow: what a correct user knows, and the work that such a user queues.

use crate::Size;
use crate::collection::Ages;
use crate::host::Allocator;
use crate::journal::{self, Entry};
use crate::undeclared::{Reader, Straggler};
use pagequilt::hal::{self, GraphHandle, Probe, StreamHandle, Streams, Transfer};
use pagequilt::inspect::BlockInfo;
use pagequilt::share::{Layout, LeaseId};
use pagequilt::{
    Address, Block, CaptureId, Error, GrowableId, KIB, PoolId, Result, RouteId, StreamId, Tag,
};
use pagequilt::{Request, Wait};
use pagequilt_hal_mock::MockDevice;
use std::collections::BTreeSet;

/// Streams and pools are named by their place in the shadow, which keeps ended ones too.
pub(crate) type Place = usize;

pub(crate) struct Stream {
    pub(crate) id: StreamId,
    /// The model's own handle, which outlives the allocator's.
    pub(crate) handle: StreamHandle,
    pub(crate) foreign: bool,
    pub(crate) never_waited_for: bool,
    pub(crate) retired: bool,
    /// The model has made another stream wait for it.
    pub(crate) awaited: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Paged,
    Segments,
    Ordered,
    Dedicated,
    Arena,
    Guarded,
}

pub(crate) struct Pool {
    pub(crate) id: PoolId,
    pub(crate) kind: Kind,
    pub(crate) limit: u64,
    /// The references that are not those of routes, captures or graphs.
    pub(crate) references: u32,
    pub(crate) paused: bool,
    pub(crate) graph: bool,
    /// When the capture into a pool began, it had been released and had no live block.
    pub(crate) spent: bool,
    pub(crate) shareable: bool,
    pub(crate) unsplit: bool,
    pub(crate) open_to_peer: bool,
    /// The streams that have worked on its memory, outside graphs.
    pub(crate) workers: BTreeSet<Place>,
    pub(crate) checkpoint: Option<Vec<BlockInfo>>,
}

/// A range that the model has filled and goes on reading: a block, or a growable buffer.
pub(crate) struct Data {
    pub(crate) address: Address,
    pub(crate) len: u64,
    pub(crate) pool: Place,
    pub(crate) stream: Place,
    /// The other streams that were recorded.
    pub(crate) readers: Vec<Place>,
    /// Those that were not.
    pub(crate) undeclared: Vec<Reader>,
    /// What it holds, if that is known.
    pub(crate) word: Option<u32>,
}

impl Data {
    /// With unknown contents and no readers.
    pub(crate) fn new(address: Address, len: u64, pool: Place, stream: Place) -> Self {
        Self { address, len, pool, stream, readers: Vec::new(), undeclared: Vec::new(), word: None }
    }
}

pub(crate) struct Live {
    pub(crate) data: Data,
    /// `None` for a block that a restore brought back.
    pub(crate) handle: Option<Block>,
    pub(crate) tag: Tag,
    pub(crate) sealed: bool,
    /// What the capture under way fills it with.
    pub(crate) captured: Option<u32>,
}

pub(crate) struct Buffer {
    pub(crate) data: Data,
    pub(crate) id: GrowableId,
    pub(crate) max: u64,
    pub(crate) page_size: u64,
    /// How far it has been filled, which within its last page may be past its length.
    pub(crate) filled: u64,
}

/// A block under a lease, which keeps its contents even once it is freed.
#[derive(Clone, Copy)]
pub(crate) struct Loan {
    pub(crate) lease: LeaseId,
    /// `None` unless it was exported.
    pub(crate) layout: Option<Layout>,
    pub(crate) address: Address,
    pub(crate) len: u64,
    pub(crate) word: Option<u32>,
    /// `None` if the block is the partner's.
    pub(crate) pool: Option<Place>,
}

#[derive(Clone, Copy)]
pub(crate) struct Capture {
    pub(crate) stream: Place,
    /// `None` if the allocator was not told.
    pub(crate) id: Option<CaptureId>,
    pub(crate) pool: Option<Place>,
}

pub(crate) struct Shadow {
    pub(crate) device: MockDevice,
    /// The device's memory, the large page and the quantum, which sizes are relative to.
    scale: [u64; 3],
    pub(crate) streams: Vec<Stream>,
    /// A stream that the allocator never sees. Replays run here.
    pub(crate) unseen: StreamHandle,
    pub(crate) stragglers: Vec<Straggler>,
    pub(crate) pools: Vec<Pool>,
    pub(crate) blocks: Vec<Live>,
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) loans: Vec<Loan>,
    /// Oldest first: each with its pool, and its stream unless it covers all.
    pub(crate) routes: Vec<(RouteId, Place, Option<Place>)>,
    pub(crate) capture: Option<Capture>,
    pub(crate) graphs: Vec<(GraphHandle, Place)>,
    /// The address and size of the block that was freed last.
    pub(crate) last_freed: (Address, u64),
    /// Guarded blocks that were overrun, and have not been reported.
    pub(crate) overruns: Vec<Address>,
    /// `None` unless garbage is collected.
    pub(crate) ages: Option<Ages>,
    words: u32,
}

/// The `nth` of the places that qualify, counting round.
pub(crate) fn pick(places: impl Iterator<Item = Place> + Clone, nth: u8) -> Option<Place> {
    let nth = usize::from(nth).checked_rem(places.clone().count())?;
    places.into_iter().nth(nth)
}

impl Shadow {
    pub(crate) fn new(device: &MockDevice, scale: [u64; 3]) -> Self {
        Self {
            device: device.clone(),
            scale,
            streams: Vec::new(),
            unseen: StreamHandle(0),
            stragglers: Vec::new(),
            pools: Vec::new(),
            blocks: Vec::new(),
            buffers: Vec::new(),
            loans: Vec::new(),
            routes: Vec::new(),
            capture: None,
            graphs: Vec::new(),
            last_freed: (Address(0), 1),
            overruns: Vec::new(),
            ages: None,
            words: 0,
        }
    }

    pub(crate) fn bytes(&self, size: Size) -> u64 {
        let [_, page, quantum] = self.scale;
        match size {
            Size::Bytes(bytes) => bytes.into(),
            Size::Small(steps) => u64::from(steps) * (4 * KIB + 64),
            Size::Quarters(quarters) => u64::from(quarters % 32 + 1) * page / 4,
            Size::Pages(pages, off) => (u64::from(pages % 6 + 1) * page)
                .saturating_add_signed(i64::from(off / 32) * quantum as i64),
            Size::Share(share) => self.share(share) / 2,
            Size::Again => self.last_freed.1,
        }
    }

    /// So many 255ths of the device.
    pub(crate) fn share(&self, share: u8) -> u64 {
        self.scale[0] * u64::from(share) / 255
    }

    pub(crate) fn stream(&self, nth: u8) -> Option<Place> {
        pick((0..self.streams.len()).filter(|&stream| !self.streams[stream].retired), nth)
    }

    pub(crate) fn block(&self, nth: u8) -> Option<Place> {
        pick(0..self.blocks.len(), nth)
    }

    pub(crate) fn unsealed_block(&self, nth: u8) -> Option<Place> {
        self.block(nth).filter(|&block| !self.blocks[block].sealed)
    }

    pub(crate) fn pool(&self, nth: u8) -> Place {
        pick((0..self.pools.len()).filter(|&pool| self.references(pool) > 0), nth).unwrap_or(0)
    }

    pub(crate) fn references(&self, pool: Place) -> u32 {
        let routes = self.routes.iter().filter(|route| route.1 == pool).count();
        let graphs = self.graphs.iter().filter(|graph| graph.1 == pool).count();
        let captures = self.capture_pool().is_some_and(|into| into == pool);
        self.pools[pool].references + (routes + graphs) as u32 + u32::from(captures)
    }

    pub(crate) fn is_leased(&self, pool: Place) -> bool {
        self.loans.iter().any(|loan| loan.pool == Some(pool))
    }

    pub(crate) fn capture_pool(&self) -> Option<Place> {
        self.capture?.pool
    }

    pub(crate) fn is_capturing(&self, stream: Place) -> bool {
        self.capture.is_some_and(|capture| capture.stream == stream)
    }

    pub(crate) fn routed_pool(&self, stream: Place) -> Place {
        let covering = self.routes.iter().rfind(|route| route.2.is_none_or(|only| only == stream));
        covering.map_or(0, |route| route.1)
    }

    /// Whether work can be queued on the stream now, to run and not to be captured.
    pub(crate) fn is_open(&self, stream: Place) -> bool {
        !self.streams[stream].retired && !self.is_capturing(stream)
    }

    pub(crate) fn fresh_word(&mut self) -> u32 {
        self.words += 1;
        self.words.wrapping_mul(0x9e37_79b9)
    }

    /// Returns whether the fill was queued. A refusal that is no injected fault is in the verdict.
    pub(crate) fn fill(&self, stream: Place, at: Address, len: u64, word: u32) -> bool {
        self.device.fill(self.streams[stream].handle, at, len, word).is_ok()
    }

    fn check(&self, stream: Place, data: &Data, word: u32) {
        let _ = self.device.check(self.streams[stream].handle, data.address, data.len, word);
    }

    /// Makes later work on `waiter` wait for the work queued on `stream` so far.
    pub(crate) fn order(&mut self, waiter: StreamHandle, stream: Place) -> hal::Result<()> {
        self.streams[stream].awaited = true;
        self.order_handles(waiter, self.streams[stream].handle)
    }

    pub(crate) fn order_handles(
        &self,
        waiter: StreamHandle,
        first: StreamHandle,
    ) -> hal::Result<()> {
        let fence = self.device.record_fence(first)?;
        let ordered = self.device.wait_on_device(waiter, fence);
        self.device.release_fence(fence);
        ordered
    }

    /// Queues a check of the contents on every stream that may read them.
    pub(crate) fn read(&self, data: &Data) {
        let Some(word) = data.word.filter(|_| !self.pools[data.pool].paused) else { return };
        let streams = data.readers.iter().chain([&data.stream]);
        streams.filter(|&&on| self.is_open(on)).for_each(|&on| self.check(on, data, word));
        self.read_undeclared(data, word);
    }

    /// Orders `stream` after the filling of a range by `owner`. Returns whether it may now read.
    pub(crate) fn join_readers(&mut self, owner: Place, pool: Place, stream: Place) -> bool {
        let joins = stream != owner && self.is_open(stream) && !self.is_capturing(owner);
        let joined = joins && self.order(self.streams[stream].handle, owner).is_ok();
        self.pools[pool].workers.extend(joined.then_some(stream));
        joined
    }

    pub(crate) fn assert_vacant(&self, at: Address, len: u64) {
        let blocks = self.blocks.iter().map(|block| (block.data.address, block.data.len));
        let buffers = self.buffers.iter().map(|buffer| (buffer.data.address, buffer.max));
        let loans = self.loans.iter().map(|loan| (loan.address, loan.len));
        for (other, other_len) in blocks.chain(buffers).chain(loans) {
            let apart = at.0 + len.max(1) <= other.0 || other.0 + other_len.max(1) <= at.0;
            assert!(apart, "{len} bytes at {at} overlap {other_len} at {other}");
        }
    }

    /// Takes a new block in, and fills it.
    pub(crate) fn admit(
        &mut self,
        block: Block,
        stream: Place,
        pool: Place,
        tag: Tag,
        sealed: bool,
    ) {
        let (address, len) = (block.address(), block.size());
        journal::note(|| Entry::Block(address, len));
        self.assert_vacant(address, len);
        assert!(address.0.is_multiple_of(self.scale[2]), "{address} is not on a quantum");
        assert!(!self.pools[pool].paused, "a paused pool served a request");
        let word = self.fresh_word();
        // Replays write wherever they like in a graph's pool, so only they work there.
        let captures = self.is_capturing(stream) && self.capture_pool() == Some(pool);
        let runs = self.is_open(stream) && !self.pools[pool].graph;
        let may_write = captures || (runs && self.await_stragglers(stream, pool));
        let filled = may_write && self.fill(stream, address, len, word);
        self.pools[pool].workers.extend(runs.then_some(stream));
        let (word, captured) = (Some(word).filter(|_| filled && runs), Some(word));
        let data = Data { word, ..Data::new(address, len, pool, stream) };
        let captured = captured.filter(|_| filled && captures);
        self.blocks.push(Live { data, handle: Some(block), tag, sealed, captured });
    }

    /// Queues a block's last work, and takes it out. The caller frees it.
    pub(crate) fn dismiss(&mut self, block: Place) -> Live {
        let live = self.blocks.remove(block);
        self.read(&live.data);
        self.leave_behind(live.data.stream, live.data.pool, &live.data.undeclared);
        if let Some(word) = live.captured {
            self.check(live.data.stream, &live.data, word);
        }
        self.note_ages(&live.data);
        self.last_freed = (live.data.address, live.data.len);
        live
    }

    /// A free succeeds, unless it reports an overrun that did happen.
    pub(crate) fn expect_freed(&mut self, answer: Result<()>) {
        match answer {
            Err(Error::Overrun { block, .. }) if self.overruns.contains(&block) => {
                let at = self.overruns.iter().position(|&overrun| overrun == block);
                self.overruns.swap_remove(at.unwrap_or(0));
            }
            answer => assert_eq!(answer, Ok(()), "a live block could not be freed"),
        }
    }
}

/// What a hook or another thread does, in the middle of one of the model's calls.
impl Shadow {
    pub(crate) fn free_any(&mut self, allocator: &Allocator, nth: u8) -> bool {
        let Some(block) = self.block(nth) else { return false };
        let live = self.dismiss(block);
        self.expect_freed(match live.handle {
            Some(handle) => allocator.free(handle),
            None => allocator.free_address(live.data.address),
        });
        true
    }

    pub(crate) fn allocate_any(&mut self, allocator: &Allocator, nth: u8, size: Size, wait: Wait) {
        let Some(stream) = self.stream(nth) else { return };
        let request = Request::new(self.bytes(size), self.streams[stream].id).waiting(wait);
        if let Ok(block) = allocator.allocate_with(request) {
            self.admit(block, stream, self.routed_pool(stream), Tag::NONE, false);
        }
    }

    pub(crate) fn use_any(&mut self, allocator: &Allocator, block: u8, stream: u8) -> Result<()> {
        let (Some(block), Some(stream)) = (self.block(block), self.stream(stream)) else {
            return Ok(());
        };
        let Data { address, pool, stream: owner, .. } = self.blocks[block].data;
        match &self.blocks[block].handle {
            Some(handle) => allocator.record_stream(handle, self.streams[stream].id)?,
            None => {
                allocator.record_stream(&allocator.block_at(address)?, self.streams[stream].id)?;
            }
        }
        if self.blocks[block].data.word.is_some() && self.join_readers(owner, pool, stream) {
            self.blocks[block].data.readers.push(stream);
        }
        self.read(&self.blocks[block].data);
        Ok(())
    }
}
