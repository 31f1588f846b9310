//! Mistakes that a user can make. Each gets its own error, and the audit finds nothing changed.

use crate::model::Model;
use crate::shadow::{Data, Kind, pick};
use crate::{FreeBy, Misuse, Setup};
use pagequilt::config::Limit;
use pagequilt::{Address, Contents, Error, GIB, GrowableOptions, Request, StreamId, Wait};

impl Model {
    pub(crate) fn misuse(&mut self, misuse: Misuse) {
        let Some(place) = self.shadow.stream(0) else { return };
        let stream = self.shadow.streams[place].id;
        match misuse {
            Misuse::StaleHandle(nth) => self.use_stale_handles(nth, stream),
            Misuse::FreeAgain => self.free_stray(self.shadow.last_freed.0),
            Misuse::FreeUnknown(address) => self.free_stray(Address(u64::from(address) << 48 | 1)),
            Misuse::FreeInterior(nth) => {
                let Some(Data { address: block, len: len @ 2.., .. }) = self.data(nth) else {
                    return;
                };
                let address = Address(block.0 + len / 2);
                let expected = Error::InteriorAddress { address, block };
                self.expect_error(self.allocator.free_address(address), expected);
            }
            Misuse::FreeForeign => self.use_another_allocators_names(),
            Misuse::RetiredStream(nth) => {
                let streams = &self.shadow.streams;
                let retired = pick((0..streams.len()).filter(|&it| streams[it].retired), nth);
                let id = retired.map_or(StreamId::from_bits(nth.into()), |it| streams[it].id);
                self.use_unknown_stream(id);
            }
            Misuse::ReleasedPool(nth) => self.use_released_pool(nth, stream),
            Misuse::DefaultPool => {
                let pool = self.allocator.default_pool();
                self.expect_error(self.allocator.release_pool(pool), Error::DefaultPool);
                self.expect_error(self.allocator.begin_capture(pool), Error::DefaultPool);
                self.expect_error(self.allocator.restore(pool, &mut []), Error::DefaultPool);
            }
            Misuse::EndedScopes => {
                if let Some(route) = self.ended.route {
                    self.expect_error(self.allocator.end_route(route), Error::UnknownRoute);
                }
                if let Some(capture) = self.ended.capture {
                    self.expect_error(self.allocator.end_capture(capture), Error::UnknownCapture);
                    self.expect_error(self.allocator.abort_capture(capture), Error::UnknownCapture);
                }
            }
            Misuse::EndedGrowable => {
                let Some(id) = self.ended.buffer else { return };
                self.expect_error(self.allocator.grow(&[(id, 1)]), Error::UnknownGrowable);
                self.expect_error(self.allocator.shrink(id, 0), Error::UnknownGrowable);
                self.expect_error(self.allocator.free_growable(id), Error::UnknownGrowable);
            }
            Misuse::Alignment(odd) => {
                let alignment = if odd.is_power_of_two() { 2 * GIB } else { odd.into() };
                let answer =
                    self.allocator.allocate_with(Request::new(1, stream).aligned(alignment));
                self.expect_error(answer, Error::BadAlignment(alignment));
            }
            Misuse::HugeRequest(shift) => {
                let served = self.request(place, u64::MAX >> (shift % 24), None, Wait::Anything);
                assert!(!served, "more than the device has was served");
            }
            Misuse::OutOfBounds { block, offset } => {
                let Some(Data { address, len, .. }) = self.data(block) else { return };
                let (block, offset) = (self.handle_at(address), len * u64::from(offset) / 255);
                let inside = block.range(offset, len - offset).expect("it lies inside");
                assert_eq!((inside.address().0, inside.size()), (address.0 + offset, len - offset));
                for size in [len - offset + 1, u64::MAX] {
                    let expected = Error::OutOfBounds { offset, size, available: len };
                    self.expect_error(block.range(offset, size), expected);
                }
            }
            Misuse::BadGrowable(nth) => self.misuse_buffer(nth, stream),
            Misuse::BadLimit => {
                let answer = self.allocator.set_limit(Limit::Fraction(f64::NAN));
                assert!(matches!(answer, Err(Error::Config(_))), "{answer:?}");
            }
            Misuse::Overrun(nth) => self.overrun(nth),
        }
    }

    fn data(&self, nth: u8) -> Option<Data> {
        Some(Data {
            readers: Vec::new(),
            undeclared: Vec::new(),
            ..self.shadow.blocks[self.shadow.unsealed_block(nth)?].data
        })
    }

    fn use_stale_handles(&mut self, nth: u8, stream: StreamId) {
        let Some(Data { address, len, .. }) = self.data(nth) else { return };
        let [first, second] = [(); 2].map(|()| self.handle_at(address));
        self.free(nth, FreeBy::Address);
        // The next block is likely to get the same address and slot.
        self.request(self.shadow.stream(0).unwrap_or(0), len, None, Wait::CachedOnly);
        self.expect_error(
            self.allocator.record_stream(&first, stream),
            Error::StaleHandle(address),
        );
        self.expect_error(self.allocator.free(first), Error::StaleHandle(address));
        self.expect_error(self.allocator.free_on(second, stream), Error::StaleHandle(address));
    }

    fn free_stray(&mut self, address: Address) {
        if self.shadow.blocks.iter().all(|block| block.data.address != address) {
            let answer = self.allocator.free_address(address);
            let named = matches!(
                answer,
                Err(Error::AlreadyFree(at)
                    | Error::UnknownAddress(at)
                    | Error::InteriorAddress { address: at, .. }) if at == address
            );
            assert!(named, "freeing {address} gave {answer:?}");
        }
    }

    fn use_another_allocators_names(&mut self) {
        let setup = Setup { tables: crate::Tables::All(2), ..Setup::default() };
        let mut other = Model::new(&setup).expect("the usual setup works");
        let stream = other.shadow.streams[0].id;
        other.request(0, 1, None, Wait::Anything);
        let block = other.handle_at(other.shadow.blocks[0].data.address);
        let expected = Error::ForeignBlock(block.address());
        self.expect_error(self.allocator.free(block), expected);
        self.use_unknown_stream(stream);
        other.finish(true);
    }

    fn use_unknown_stream(&mut self, id: StreamId) {
        self.expect_error(self.allocator.allocate(1, id), Error::UnknownStream);
        self.expect_error(self.allocator.retire_stream(id), Error::UnknownStream);
        self.expect_error(self.allocator.available(id), Error::UnknownStream);
        let route = self.allocator.begin_route(self.allocator.default_pool(), Some(id));
        self.expect_error(route, Error::UnknownStream);
        if let Some(Data { address, .. }) = self.data(0) {
            let answer = self.allocator.free_on(self.handle_at(address), id);
            self.expect_error(answer, Error::UnknownStream);
        }
    }

    fn use_released_pool(&mut self, nth: u8, stream: StreamId) {
        let pools = &self.shadow.pools;
        let has_graph = |pool| self.shadow.graphs.iter().any(|graph| graph.1 == pool);
        let disowned = (1..pools.len()).filter(|&it| pools[it].references == 0 && !has_graph(it));
        let Some(pool) = pick(disowned, nth) else { return };
        let id = pools[pool].id;
        // The references of routes and captures are not the caller's to drop.
        self.expect_error(self.allocator.release_pool(id), Error::UnknownPool);
        if self.shadow.references(pool) == 0 {
            let answer = self.allocator.allocate_with(Request::new(1, stream).in_pool(id));
            self.expect_error(answer, Error::UnknownPool);
            self.expect_error(self.allocator.retain_pool(id), Error::UnknownPool);
            self.expect_error(self.allocator.begin_route(id, None), Error::UnknownPool);
            self.expect_error(self.allocator.begin_capture(id), Error::UnknownPool);
            self.expect_error(self.allocator.pause(id, Contents::Save), Error::UnknownPool);
        }
    }

    fn misuse_buffer(&mut self, nth: u8, stream: StreamId) {
        let Some(at) = pick(0..self.shadow.buffers.len(), nth) else { return };
        let buffer = &self.shadow.buffers[at];
        let (id, max, address, pool) =
            (buffer.id, buffer.max, buffer.data.address, buffer.data.pool);
        let expected = Error::OutOfBounds { offset: 0, size: max + 1, available: max };
        self.expect_error(self.allocator.grow(&[(id, max + 1)]), expected);
        self.expect_error(self.allocator.free_address(address), Error::UnknownAddress(address));
        if self.shadow.references(pool) > 0 {
            let options = GrowableOptions::new(max, stream).in_pool(self.shadow.pools[pool].id);
            let answer = self.allocator.create_growable(options.page_size(nth.into()));
            self.expect_error(answer, Error::BadAlignment(nth.into()));
        }
    }

    fn overrun(&mut self, nth: u8) {
        let Some(Data { address, len, pool, stream, .. }) = self.data(nth) else { return };
        let has_canary = !len.is_multiple_of(self.setup.config.quantum);
        let guarded = self.shadow.pools[pool].kind == Kind::Guarded && self.shadow.is_open(stream);
        let past = Address(address.0 + len);
        if guarded && has_canary && self.shadow.fill(stream, past, 1, 0) {
            let named = self.allocator.lookup(past).map(|block| block.address);
            assert_eq!(named, Some(address), "the address past a block names it");
            let earlier = self.shadow.overruns.len();
            self.shadow.overruns.push(address);
            self.free(nth, FreeBy::Handle);
            let fenced = !self.shadow.streams.iter().any(|stream| stream.foreign);
            let unleased = self.shadow.loans.is_empty();
            let prompt =
                earlier == 0 && fenced && unleased && self.undisturbed() && self.could_wait();
            assert!(!prompt || self.shadow.overruns.is_empty(), "the overrun was not reported");
        }
    }
}
