//! Leases, peer access, and exports and imports in both directions with a second device.

use crate::host::{self, Allocator, Surroundings};
use crate::model::Model;
use crate::shadow::{Data, Loan, Place, Shadow, pick};
use crate::{Pinning, Setup, ShareOp, Size, Source, Tables};
use pagequilt::config::Backing;
use pagequilt::hal::{Device, DeviceSet, OsHandle, Probe, StreamHandle, Streams, Transfer};
use pagequilt::inspect::BlockState;
use pagequilt::share::{Exported, ImportId, ImportStatus, Layout, LeaseId};
use pagequilt::{Address, Config, Error, Feature, Result, StreamId, Wait};
use pagequilt_hal_mock::{Call, MockDevice};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, OwnedFd};
use std::rc::Rc;

const MOST_LOANS: usize = 8;

/// The allocator of the second device. Its driver calls never fail.
pub(crate) struct Partner {
    allocator: ManuallyDrop<Allocator>,
    stream: (StreamId, StreamHandle),
}

pub(crate) struct Import {
    id: ImportId,
    loan: Loan,
    /// Where it is mapped, once it is complete.
    address: Option<Address>,
    /// The model's stream that reads it, unless the partner is the importer.
    reader: Option<Place>,
}

pub(super) fn close(descriptor: OsHandle) {
    // SAFETY: the allocator opened it for its caller, and nothing else names it.
    drop(unsafe { OwnedFd::from_raw_fd(descriptor.0) });
}

impl Partner {
    fn new(device: &MockDevice, setup: &Setup) -> Self {
        let mut config = Config::default();
        config.shareable = device.sharing().is_some();
        (config.small_page_size, config.large_page_size) =
            (setup.config.small_page_size, setup.config.large_page_size);
        if let Some((base, bytes)) = device.arena() {
            config.backing = Backing::Arena { base, bytes };
        }
        let around = Rc::new(Surroundings::new(device, Shadow::new(device, [1; 3])));
        let setup = Setup { tables: Tables::Roomy, config, ..setup.clone() };
        let allocator = host::open(around, &setup).expect("it is valid");
        let id = allocator.create_stream().expect("the device works");
        let stream = (id, allocator.stream_handle(id).expect("it is registered"));
        Self { allocator: ManuallyDrop::new(allocator), stream }
    }

    pub(crate) fn check(&self) {
        assert_eq!(self.allocator.check(), Ok(()), "on the second device");
        assert_eq!(self.allocator.device().violations(), [], "on the second device");
    }

    pub(crate) fn finish(self) {
        let device = self.allocator.device().clone();
        drop(ManuallyDrop::into_inner(self.allocator));
        device.assert_clean();
    }
}

impl Model {
    pub(crate) fn share_op(&mut self, op: ShareOp) {
        self.partner.get_or_insert_with(|| Rc::new(Partner::new(&self.second, &self.setup)));
        let (loans, imports) = (0..self.shadow.loans.len(), 0..self.imports.len());
        let room = loans.len() < MOST_LOANS;
        match op {
            ShareOp::Export { stream, size } if room => self.export(stream, size),
            ShareOp::ExportPool(nth) if room => self.export_pool(self.shadow.pool(nth)),
            ShareOp::PartnerExports(size) if room => self.partner_exports(size),
            ShareOp::Lease(nth) if room => self.lease(nth),
            ShareOp::GrantPeer(nth) => self.grant_peer(self.shadow.pool(nth)),
            ShareOp::Import { loan, stream, pages } if imports.len() < MOST_LOANS => {
                pick(loans, loan).into_iter().for_each(|at| self.begin_import(at, stream, pages));
            }
            ShareOp::Continue(nth) => {
                pick(imports, nth).into_iter().for_each(|at| self.map_pages(at, u8::MAX));
            }
            ShareOp::Release { import, whole_device } => {
                pick(imports, import)
                    .into_iter()
                    .for_each(|at| self.release_import(at, whole_device));
            }
            ShareOp::EndLease(nth) => {
                // The mock still runs a lost device's reads, so the partner's loans must stay.
                let lost = self.device.is_lost();
                let loans = loans.filter(|&at| !lost || self.shadow.loans[at].pool.is_some());
                pick(loans, nth).into_iter().for_each(|at| self.end_lease(at))
            }
            _ => {}
        }
    }

    fn partner(&self) -> Rc<Partner> {
        self.partner.clone().expect("it is made by the first sharing operation")
    }

    /// Calls the model's own allocator, under the failures that are due, or the partner's.
    fn on<T>(&mut self, own: bool, call: impl FnOnce(&Allocator) -> T) -> T {
        if own { self.call(|allocator| call(allocator)) } else { call(&self.partner().allocator) }
    }

    fn add_loan(&mut self, address: Address, lease: LeaseId, layout: Option<Layout>) {
        let block = self.shadow.blocks.iter().find(|block| block.data.address == address);
        let Data { len, pool, stream, word, .. } = block.expect("a live block was leased").data;
        // The borrower hears of the block only once it has been filled.
        let handle = self.shadow.streams[stream].handle;
        let filled =
            !self.shadow.is_capturing(stream) && self.device.synchronize_stream(handle).is_ok();
        let (word, pool) = (word.filter(|_| filled), Some(pool));
        self.shadow.loans.push(Loan { lease, layout, address, len, word, pool });
    }

    fn add_export(&mut self, Exported { lease, layout, .. }: Exported) {
        self.add_loan(Address(layout.region.0 + layout.offset), lease, Some(layout));
    }

    fn export(&mut self, stream: u8, size: Size) {
        let shareable = |shadow: &Shadow| {
            (0..shadow.pools.len())
                .find(|&it| shadow.pools[it].shareable && shadow.references(it) > 0)
        };
        if shareable(&self.shadow).is_none() {
            self.create_pool(Source::Paged, Pinning::Shareable, None);
        }
        let (Some(pool), Some(stream)) = (shareable(&self.shadow), self.shadow.stream(stream))
        else {
            return;
        };
        if self.request(stream, self.shadow.bytes(size), Some(pool), Wait::Anything) {
            let block = self.shadow.blocks.last().and_then(|block| block.handle.as_ref());
            let answer = self.allocator.export(block.expect("it was just allocated"));
            self.accept(answer).into_iter().for_each(|exported| self.add_export(exported));
        }
    }

    fn export_pool(&mut self, pool: Place) {
        let (mut exports, slot) = (Vec::new(), &self.shadow.pools[pool]);
        let mut answer = self.allocator.export_pool(slot.id, &mut exports);
        let mut buffers = self.shadow.buffers.iter().map(|buffer| &buffer.data);
        let is_in_the_way = |data: &&Data| data.pool == pool && data.len > 0;
        if let Err(Error::GrowableInPool(at)) = answer {
            assert!(buffers.filter(is_in_the_way).any(|data| data.address == at));
            answer = self.allocator.export_blocks(slot.id, &mut exports);
        } else if answer.is_ok() {
            assert!(!buffers.any(|data| is_in_the_way(&data)), "a buffer was left out");
        }
        if !slot.shareable {
            self.expect_error(answer, Error::NotShareable);
        } else if slot.paused {
            self.expect_error(answer, Error::PoolPaused);
        } else if self.accept(answer).is_some() {
            let live = self.shadow.blocks.iter().filter(|block| block.data.pool == pool);
            assert_eq!(exports.len(), live.count(), "every live block is exported");
            return exports.into_iter().for_each(|exported| self.add_export(exported));
        }
        assert_eq!(exports, [], "a failed export leases nothing");
    }

    /// The partner frees its block at once, and leaves it to the lease.
    fn partner_exports(&mut self, size: Size) {
        let (partner, len) = (self.partner(), self.shadow.bytes(size) / 4);
        let (allocator, (id, stream)) = (&partner.allocator, partner.stream);
        let Ok(block) = allocator.allocate(len, id) else { return };
        let (address, word) = (block.address(), self.shadow.fresh_word());
        self.second.fill(stream, address, len, word).expect("the block is mapped");
        self.second.synchronize_stream(stream).expect("the device works");
        if let Ok(Exported { lease, layout, .. }) = allocator.export(&block) {
            let (layout, word) = (Some(layout), Some(word));
            self.shadow.loans.push(Loan { lease, layout, address, len, word, pool: None });
        }
        allocator.free(block).expect("the block is live");
    }

    fn lease(&mut self, nth: u8) {
        let Some(block) = self.shadow.unsealed_block(nth) else { return };
        let Data { address, pool, .. } = self.shadow.blocks[block].data;
        let handle = self.handle_at(address);
        if !self.shadow.pools[pool].shareable {
            self.expect_error(self.allocator.export(&handle), Error::NotShareable);
        }
        let answer = self.allocator.lease(&handle);
        if self.shadow.pools[pool].paused {
            self.expect_error(answer, Error::PoolPaused);
        } else if let Some(lease) = self.accept(answer) {
            self.add_loan(address, lease, None);
        }
    }

    fn grant_peer(&mut self, pool: Place) {
        let (id, kind) = (self.shadow.pools[pool].id, self.shadow.pools[pool].kind);
        let supported = self.allocator.supports(Feature::PeerAccess);
        let answer = self.call(|allocator| allocator.grant_peer_access(id, 1));
        if self.setup.ranks || !kind.maps() {
            self.expect_error(answer, Error::Unsupported(Feature::PeerAccess));
        } else if self.accept(answer).is_some() {
            assert_eq!(supported, Ok(true));
            self.shadow.pools[pool].open_to_peer = true;
        }
    }

    /// The peer can reach all of a pool that is open to it, and nothing of any other.
    pub(crate) fn audit_peer_access(&self) {
        let (mappings, peer) = (self.device.mappings(), DeviceSet::only(1));
        for block in self.listing().iter().filter(|block| block.state != BlockState::Unmapped) {
            let pool = &self.shadow.pools[self.place_of(block)];
            let inside = block.address.0..block.address.0 + block.size;
            for page in mappings.iter().filter(|page| !pool.paused && inside.contains(&page.at.0)) {
                let open = page.access.0 & peer.0 != 0;
                let excused = open && (self.device.faults_fired() > 1 || self.device.is_lost());
                // An unspill that loses the device may leave a page mapped, with access for nobody.
                let is_half_swapped = page.access == DeviceSet(0) && self.device.is_lost();
                let excused = excused || (is_half_swapped && self.setup.config.spill > 0);
                assert!(open == pool.open_to_peer || excused, "the peer's access to {page:?}");
            }
        }
    }

    fn begin_import(&mut self, loan: Place, stream: u8, pages: u8) {
        let loan = self.shadow.loans[loan];
        let reader = self.shadow.stream(stream).filter(|_| loan.pool.is_none());
        let Some(layout) = loan.layout.filter(|_| loan.pool.is_some() || reader.is_some()) else {
            return;
        };
        let beyond = Layout { offset: layout.region_bytes, ..layout };
        self.expect_error(self.allocator.begin_import(0, &beyond), Error::BadLayout);
        let answer = self.on(reader.is_some(), |allocator| allocator.begin_import(0, &layout));
        if let Some(id) = self.accept(answer) {
            self.imports.push(Import { id, loan, address: None, reader });
            self.map_pages(self.imports.len() - 1, if pages < 64 { pages % 4 } else { u8::MAX });
        }
    }

    fn map_pages(&mut self, import: Place, most: u8) {
        let Import { id, loan, reader, .. } = self.imports[import];
        let own = reader.is_some();
        for _ in 0..most {
            let status = self.on(own, |allocator| allocator.import_status(id));
            let page = match status.expect("the import exists") {
                ImportStatus::Needs(page) => page,
                ImportStatus::Ready(span) => {
                    assert_eq!(span.size(), loan.len);
                    self.imports[import].address = Some(span.address());
                    return self.read_import(import);
                }
            };
            let answer = self.on(!own, |allocator| allocator.export_page(loan.lease, page));
            let Some(descriptor) = self.accept(answer) else { return };
            let grants = self.device.calls(Call::GrantAccess);
            let answer = self.on(own, |allocator| allocator.import_page(id, page, descriptor));
            close(descriptor);
            if self.accept(answer).is_some() {
                continue;
            }
            // A device that will not say, three times, whether a page is mapped is as good as lost.
            if self.device.calls(Call::GrantAccess) > grants + 2 {
                self.device.finish_all();
                self.device.lose_device();
                let _ = self.call(|allocator| allocator.synchronize());
            }
            return;
        }
    }

    fn read_import(&self, import: Place) {
        let Import { loan, address, reader, .. } = self.imports[import];
        let (Some(at), Some(word)) = (address, loan.word) else { return };
        let _ = match reader {
            None => self.second.check(self.partner().stream.1, at, loan.len, word),
            Some(stream) if !self.shadow.is_open(stream) => Ok(()),
            Some(stream) => {
                self.device.check(self.shadow.streams[stream].handle, at, loan.len, word)
            }
        };
    }

    fn release_import(&mut self, import: Place, whole_device: bool) {
        self.read_import(import);
        let Import { id, reader, .. } = self.imports[import];
        let user = match reader.map(|stream| &self.shadow.streams[stream]) {
            Some(stream) => Some(stream.id).filter(|_| !stream.retired),
            None => Some(self.partner().stream.0),
        };
        let release = |allocator: &Allocator| -> Result<()> {
            match user.filter(|_| !whole_device) {
                Some(stream) => allocator.release_import_after(id, &[stream]),
                None => allocator.release_import(id),
            }
        };
        let answer = self.on(reader.is_some(), release);
        if self.accept(answer).is_some() {
            self.imports.remove(import);
            let again = self.on(reader.is_some(), release);
            self.expect_error(again, Error::UnknownImport);
        }
    }

    fn end_lease(&mut self, loan: Place) {
        let Loan { lease, address, len, word, pool, .. } = self.shadow.loans[loan];
        if self.imports.iter().any(|import| import.loan.lease == lease) {
            return;
        }
        let reachable = pool.is_some_and(|pool| self.shadow.pools[pool].open_to_peer);
        if let Some(word) = word.filter(|_| reachable) {
            let stream = self.partner().stream.1;
            self.second.check(stream, address, len, word).expect("the peer has access");
            self.second.synchronize_stream(stream).expect("the device works");
        }
        self.shadow.loans.remove(loan);
        let answers =
            self.on(pool.is_some(), |allocator| [(); 2].map(|()| allocator.end_lease(lease)));
        assert_eq!(answers, [Ok(()), Err(Error::UnknownLease)]);
    }

    pub(crate) fn end_sharing(&mut self) {
        (0..self.imports.len()).rev().for_each(|import| self.release_import(import, true));
        (0..self.shadow.loans.len()).rev().for_each(|loan| self.end_lease(loan));
    }
}
