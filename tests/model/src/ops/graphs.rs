//! Captures and replays on the mock, and checkpoints.

use crate::host::Allocator;
use crate::model::Model;
use crate::shadow::{Capture, Data, Kind, Live, Place, pick};
use crate::{FreeBy, GraphOp, Pinning, Source};
use pagequilt::hal::Graphs;
use pagequilt::inspect::BlockState;
use pagequilt::{Error, Feature, Wait};

impl Model {
    pub(crate) fn graph_op(&mut self, op: GraphOp) {
        match op {
            // Whatever comes next ends a capture, so that programs spend most of their time outside.
            GraphOp::Begin { .. }
            | GraphOp::BeginUndeclared(_)
            | GraphOp::BeginWithoutPool(_)
            | GraphOp::Retry { .. }
                if self.shadow.capture.is_some() =>
            {
                self.end_capture(true);
            }
            GraphOp::Begin { pool, stream } => self.declare_capture(pool, stream),
            GraphOp::BeginUndeclared(nth) => {
                // Nobody can ask a foreign stream whether it is capturing.
                let stream = self.shadow.stream(nth).filter(|&it| !self.shadow.streams[it].foreign);
                stream.into_iter().for_each(|stream| {
                    self.begin_capture(Capture { stream, id: None, pool: None })
                });
            }
            GraphOp::BeginWithoutPool(nth) => {
                let Some(stream) = self.shadow.stream(nth) else { return };
                let answer = self.call(|allocator| allocator.declare_capture());
                if let id @ Some(_) = self.accept(answer) {
                    self.begin_capture(Capture { stream, id, pool: None });
                }
            }
            GraphOp::Retry { stream, share } => self.retry_capture(stream, share),
            GraphOp::End => self.end_capture(true),
            GraphOp::Abort => self.end_capture(false),
            GraphOp::Replay(nth) => self.replay(nth),
            GraphOp::Destroy(nth) => {
                let Some(at) = pick(0..self.shadow.graphs.len(), nth) else { return };
                self.replay(nth);
                let (graph, pool) = self.shadow.graphs.remove(at);
                let _ = self.device.release_graph(graph);
                self.shadow.pools[pool].references += 1;
                self.release_pool(pool);
            }
            GraphOp::Checkpoint(nth) => {
                let Some(pool) = self.private_pool(nth) else { return };
                let mut blocks = Vec::new();
                self.allocator
                    .checkpoint(self.shadow.pools[pool].id, &mut blocks)
                    .expect("it exists");
                let live = self.shadow.blocks.iter().filter(|block| block.data.pool == pool);
                assert_eq!(blocks.len(), live.count(), "a checkpoint lists the live blocks");
                self.shadow.pools[pool].checkpoint =
                    Some(blocks).filter(|_| self.shadow.pools[pool].graph);
            }
            GraphOp::Restore(nth) => {
                self.private_pool(nth).into_iter().for_each(|it| self.restore(it))
            }
        }
    }

    fn private_pool(&self, nth: u8) -> Option<Place> {
        pick((1..self.shadow.pools.len()).filter(|&pool| self.shadow.references(pool) > 0), nth)
    }

    fn declare_capture(&mut self, pool: u8, stream: u8) {
        if self.private_pool(pool).is_none() {
            self.create_pool(Source::Auto, Pinning::Loose, None);
        }
        if let (Some(pool), Some(stream)) = (self.private_pool(pool), self.shadow.stream(stream)) {
            self.capture_into(pool, stream);
        }
    }

    fn retry_capture(&mut self, stream: u8, share: u8) {
        let Some(stream) = self.shadow.stream(stream) else { return };
        for last in [false, true] {
            let pool = self.shadow.pools.len();
            self.create_pool(Source::Auto, Pinning::Loose, None);
            if pool == self.shadow.pools.len() {
                return;
            }
            self.device.finish_all();
            self.capture_into(pool, stream);
            let served = self.request(stream, self.shadow.share(share), Some(pool), Wait::Anything);
            if !last {
                self.end_capture(false);
                let block = self.shadow.blocks.iter().rposition(|block| block.data.pool == pool);
                if let Some(block) = block.filter(|_| served) {
                    self.free(block as u8, FreeBy::Handle);
                }
                self.release_pool(pool);
            }
        }
    }

    /// During a capture the allocator can neither wait nor ask, so it must do that beforehand.
    fn note_spent_pools(&mut self) {
        let listing = self.listing();
        for pool in 0..self.shadow.pools.len() {
            let slot = &self.shadow.pools[pool];
            let in_use =
                listing.iter().any(|it| it.pool == slot.id && it.state == BlockState::Live);
            let given_up = self.shadow.references(pool) == 0 && !self.shadow.is_leased(pool);
            self.shadow.pools[pool].spent = given_up && !in_use && self.could_wait();
        }
    }

    fn capture_into(&mut self, pool: Place, stream: Place) {
        let id = self.shadow.pools[pool].id;
        self.note_spent_pools();
        let answer = self.call(|allocator| allocator.begin_capture(id));
        if self.shadow.pools[pool].paused {
            self.expect_error(answer, Error::PoolPaused);
        } else if self.shadow.pools[pool].kind == Kind::Ordered {
            self.expect_error(answer, Error::Unsupported(Feature::Graphs));
        } else if let Some(capture) = self.accept(answer) {
            self.shadow.pools[pool].graph = true;
            if !self.undisturbed() {
                self.shadow.pools.iter_mut().for_each(|pool| pool.spent = false);
            }
            self.begin_capture(Capture { stream, id: Some(capture), pool: Some(pool) });
        }
    }

    fn begin_capture(&mut self, capture: Capture) {
        let begun = self.device.begin_capture(self.shadow.streams[capture.stream].handle);
        assert!(begun.is_ok() || self.device.is_lost());
        self.shadow.capture = Some(capture);
        self.around.capturing.set(true);
    }

    pub(crate) fn end_capture(&mut self, keep: bool) {
        let Some(Capture { stream, id, pool }) = self.shadow.capture else { return };
        let graph = self.device.end_capture(self.shadow.streams[stream].handle);
        assert!(graph.is_ok() || self.device.is_lost(), "the capture was broken");
        self.shadow.capture = None;
        self.shadow.blocks.iter_mut().for_each(|block| block.captured = None);
        self.around.capturing.set(false);
        self.around.deliver_segments();
        let ended = match (id.zip(pool), graph) {
            (Some((capture, pool)), Ok(graph)) if keep => {
                self.shadow.graphs.push((graph, pool));
                self.call(|allocator| allocator.end_capture(capture))
            }
            (_, graph) => {
                let _ = graph.map(|graph| self.device.release_graph(graph));
                let end = if keep && pool.is_none() {
                    Allocator::end_capture
                } else {
                    Allocator::abort_capture
                };
                id.map_or(Ok(()), |id| self.call(|allocator| end(allocator, id)))
            }
        };
        ended.expect("the capture was open");
        self.ended.capture = id.or(self.ended.capture);
    }

    fn replay(&mut self, nth: u8) {
        let Some(at) = pick(0..self.shadow.graphs.len(), nth) else { return };
        let (graph, pool) = self.shadow.graphs[at];
        let workers = self.shadow.pools[pool].workers.clone();
        if self.shadow.pools[pool].paused || workers.iter().any(|&it| self.shadow.is_capturing(it))
        {
            return;
        }
        // Its addresses may have been those of blocks from before the pool's first capture.
        if workers.into_iter().all(|worker| self.shadow.order(self.shadow.unseen, worker).is_ok()) {
            let _ = self.device.launch(graph, self.shadow.unseen);
        }
    }

    fn restore(&mut self, pool: Place) {
        let slot = &self.shadow.pools[pool];
        let (id, mut wanted) = (slot.id, slot.checkpoint.clone().unwrap_or_default());
        if let [first, ..] = wanted[..]
            && !slot.paused
            && !self.shadow.is_leased(pool)
        {
            let twice = self.allocator.restore(id, &mut [first, first]);
            assert!(
                matches!(twice, Err(Error::BadCheckpoint(_) | Error::TableFull(_))),
                "{twice:?}"
            );
        }
        let answer = self.allocator.restore(id, &mut wanted);
        if slot.paused {
            return self.expect_error(answer, Error::PoolPaused);
        }
        if !slot.graph {
            return self.expect_error(answer, Error::Unsupported(Feature::Graphs));
        }
        if self.shadow.is_leased(pool) {
            return self.expect_error(answer, Error::PoolBusy);
        }
        let is_sealed = |at| self.shadow.blocks.iter().any(|it| it.sealed && it.data.address == at);
        if matches!(answer, Err(Error::Sealed(at)) if is_sealed(at))
            || self.accept(answer).is_none()
        {
            return;
        }
        self.shadow.blocks.retain(|block| block.data.pool != pool || block.sealed);
        for info in wanted {
            let (address, len, tag) = (info.address, info.requested, info.tag);
            if let Some(kept) = self.shadow.blocks.iter_mut().find(|it| it.data.address == address)
            {
                kept.tag = tag;
                continue;
            }
            self.shadow.assert_vacant(address, len);
            let stream = self.shadow.streams.iter().position(|it| Some(it.id) == info.stream);
            let data = Data::new(address, len, pool, stream.unwrap_or(0));
            self.shadow.blocks.push(Live {
                data,
                handle: None,
                tag,
                sealed: false,
                captured: None,
            });
        }
    }
}
