//! Spilling to host pages, and coming back.

use crate::model::Model;
use crate::shadow::{Kind, Place};
use crate::{Options, SpillOp, Tables};
use pagequilt::hal::Device;
use pagequilt::inspect::{BlockInfo, BlockState, Stats};
use pagequilt::{Address, Error, OutOfMemory};
use std::time::Duration;

impl Model {
    pub(crate) fn spill_op(&mut self, op: SpillOp) {
        match op {
            SpillOp::Unspill => self.unspill(),
            SpillOp::Forbid(forbid) => self.forbid_spill(forbid),
            SpillOp::OnDevice { stream, size } => {
                self.keeps_on_device = true;
                self.allocate(stream, size, Options::default());
                self.keeps_on_device = false;
            }
            SpillOp::Pass(seconds) => {
                self.around.clock.update(|now| now + Duration::from_secs(seconds.into()));
            }
        }
    }

    fn forbid_spill(&mut self, forbid: bool) {
        match (std::mem::replace(&mut self.forbids_spill, forbid), forbid) {
            (false, true) => self.allocator.forbid_spill(),
            (true, false) => assert_eq!(self.allocator.allow_spill(), Ok(())),
            (false, false) => assert_eq!(self.allocator.allow_spill(), Err(Error::UnknownScope)),
            (true, true) => {}
        }
    }

    fn unspill(&mut self) {
        // Freeing a block, or using it, reads it; and the call has a promise that nothing does.
        self.keep_only_intruders_that_touch_nothing();
        let before = self.allocator.stats().spilled_bytes.current;
        let answer = self.contended(|allocator| allocator.unspill());
        let Some(left) = self.accept(answer) else {
            if self.faulted && !self.device.is_lost() {
                let again = self.allocator.unspill();
                self.accept(again);
            }
            return;
        };
        assert!(left == self.allocator.stats().spilled_bytes.current && left <= before);
        let may_return = |block: &&BlockInfo| {
            let pool = &self.shadow.pools[self.place_of(block)];
            block.spilled && !pool.paused && pool.limit == u64::MAX
        };
        // Each page is copied through addresses of its own.
        if self.setup.tables == Tables::Roomy && self.could_wait() && !self.setup.lacks_addresses()
        {
            self.listing()
                .iter()
                .filter(may_return)
                .for_each(|it| self.assert_no_room_for_page(it));
        }
        let blocks = self.shadow.blocks.iter().map(|block| &block.data);
        blocks.filter(|it| !self.shadow.pools[it.pool].paused).for_each(|it| self.shadow.read(it));
    }

    pub(crate) fn is_spilled(&self, address: Address) -> bool {
        self.allocator.lookup(address).is_some_and(|block| block.spilled)
    }

    /// For a request that has just been served with host pages. `before` is what was spilled then.
    pub(crate) fn judge_spill(&self, address: Address, pool: Place, before: u64) {
        let slot = &self.shadow.pools[pool];
        assert!(slot.kind == Kind::Paged && !slot.graph && !slot.shareable, "this pool spilled");
        assert!(!self.forbids_spill && !self.keeps_on_device, "a spill was forbidden");
        self.assert_hook_was_exhausted();
        assert_eq!(self.around.spill_warnings.get(), 1, "the first spill warns, and no other");
        let took_pages = self.allocator.stats().spilled_bytes.allocated > before;
        if took_pages && self.setup.tables == Tables::Roomy && self.could_wait() {
            self.assert_no_room_for_page(&self.allocator.lookup(address).expect("it is live"));
        }
    }

    /// Only the shortfall belongs on the host.
    fn assert_no_room_for_page(&self, block: &BlockInfo) {
        let reserved = self.allocator.stats().reserved_bytes.all.current;
        if self.had_to_be_thrifty() && reserved <= self.limit && !self.uses(Kind::Ordered) {
            let room = (self.limit - reserved).min(self.device.free_bytes().unwrap_or(0));
            let room = room + self.idle_bytes(None);
            assert!(room < block.page_size, "{block:?} is spilled, with room for {room}");
        }
    }

    /// `needed` is what would surely do, in pages of either kind.
    pub(crate) fn judge_refusal_to_spill(&self, report: &OutOfMemory, needed: u64, pool: Place) {
        let (text, config) = (report.to_string(), &self.setup.config);
        let is_forbidden = self.forbids_spill || self.keeps_on_device;
        assert!(!text.contains("forbids a spill") || is_forbidden, "{text}");
        assert!(!text.contains("With spill") || config.spill == 0, "{text}");
        assert!(!text.contains("The host has no") || self.faulted, "{text}");
        let is_bound = self.shadow.pools[pool].limit == u64::MAX
            && self.had_to_be_thrifty()
            && self.shadow.capture.is_none()
            && !self.unmapping_is_barred();
        if is_bound && text.contains("left of spill") {
            let left = config.spill - self.allocator.stats().spilled_bytes.current;
            assert!(needed > left, "{needed} bytes were refused, with {left} to spill to: {text}");
        }
    }

    pub(crate) fn audit_host_pages(&self, stats: &Stats, listing: &[BlockInfo]) {
        if self.device.is_lost() {
            return;
        }
        let (held, books) = (stats.spill_reserved_bytes.current, self.device.books());
        assert_eq!(held, books.host_page_bytes, "the statistics match the host's books");
        assert!(books.peak_host_page_bytes <= self.setup.config.spill, "too much was spilled");
        assert!(stats.spilled_bytes.current <= held);
        let mut on_host = self.device.mappings();
        on_host.retain(|page| page.on_host);
        for block in listing.iter().filter(|block| block.state == BlockState::Live) {
            let (start, end) = (block.address.0, block.address.0 + block.size);
            let mut under = on_host.iter().filter(|it| it.at.0 < end && start < it.at.0 + it.bytes);
            assert_eq!(block.spilled, under.clone().count() > 0, "{block:?}");
            let host_bytes: u64 = under.clone().map(|page| page.bytes).sum();
            let from = under.clone().map(|page| page.at.0).min().unwrap_or(end);
            assert!(from + host_bytes >= end, "a device page follows a host page in {block:?}");
            assert!(!under.any(|page| page.host_access), "the CPU can reach {block:?}");
        }
    }
}
