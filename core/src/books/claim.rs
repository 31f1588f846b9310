//! Claims: a miss sets its window and its donors aside, so that it can call the driver without the
//! fast lock, and then commits or undoes them. Neither can fail, since the claim took every slot.

use super::donors::DONOR_SLOTS;
use super::window::Window;
use super::{BlockIx, Heap, Need, State};
use crate::inspect::EventKind;
use crate::platform::Storage;
use crate::{Result, Tag};
use core::ops::Range;

/// Slots to cut the window out of its two end blocks, and to cut its pages' spare ends off.
const EDGE_SLOTS: u32 = 2;

/// What a claim may do to fill its holes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    /// Bytes that it may create.
    pub(crate) room: u64,
    /// Bytes that it creates even though pages could move.
    pub(crate) slack: u64,
    pub(crate) may_move: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    /// The window's blocks, each `Claimed` or `Filling`, run from this one up to `end`.
    pub(crate) first: BlockIx,
    start: u64,
    pub(crate) end: u64,
    /// A list of claimed runs of whole pages.
    pub(crate) donors: BlockIx,
    pub(crate) moved: u64,
    pub(crate) created: u64,
}

impl Claim {
    fn earmark(&self) -> u32 {
        match self.moved + self.created {
            0 => 0,
            _ => EDGE_SLOTS + 2 * self.created as u32,
        }
    }
}

impl<S: Storage> Heap<S> {
    /// The pages that lie wholly inside a block.
    pub(crate) fn whole_pages(&self, block: BlockIx) -> Range<u64> {
        let slot = &self.blocks[block];
        let region = &self.regions[slot.region];
        let start = region.page_ceiling(slot.address);
        start..region.page_floor(slot.end()).max(start)
    }

    /// Claims a window and pages to fill it with. `Err(bytes)` inside says how much it is short of.
    pub(crate) fn claim(
        &mut self,
        window: Window,
        need: &Need,
        terms: Terms,
    ) -> Result<Result<Claim, u64>> {
        let page_size = self.regions[self.blocks[window.first].region].page_size.max(1);
        self.need_blocks(u64::from(EDGE_SLOTS) * (1 + u64::from(window.unmapped > 0)))?;
        let mut claim = self.claim_window(window, need);
        let (room, pool_room) = (terms.room / page_size, self.pool_room(need.pool) / page_size);
        let (mut new_to_pool, mut slots_for_donors) = (window.unmapped, Ok(()));
        if terms.may_move && window.unmapped > 0 {
            let spare = (terms.slack / page_size).min(room).min(pool_room);
            let wanted = window.unmapped.saturating_sub(spare);
            self.earmarked += EDGE_SLOTS;
            new_to_pool -= self.claim_donors(&mut claim, need, wanted, true);
            self.claim_donors(&mut claim, need, wanted, false);
            slots_for_donors = self.need_blocks(DONOR_SLOTS.into());
            self.earmarked -= EDGE_SLOTS;
        }
        claim.created = window.unmapped - claim.moved;
        let short = claim.created.saturating_sub(room).max(new_to_pool.saturating_sub(pool_room));
        let slots =
            if short == 0 { self.need_blocks(claim.earmark().into()) } else { slots_for_donors };
        if short > 0 || slots.is_err() {
            self.release_claim(&claim, false);
            return slots.map(|()| Err(short * page_size));
        }
        self.earmarked += claim.earmark();
        Ok(Ok(claim))
    }

    fn claim_window(&mut self, window: Window, need: &Need) -> Claim {
        let (start, end) = (window.start, window.start + need.size);
        let region = self.regions[self.blocks[window.first].region];
        let (mut first, mut block) = (BlockIx::NIL, window.first);
        loop {
            let slot = self.blocks[block];
            let (from, to, state) = match slot.state {
                State::Hole => (region.page_floor(start), region.page_ceiling(end), State::Filling),
                _ => (start, end, State::Claimed),
            };
            let part = self.carve(block, from.max(slot.address), to.min(slot.end()), state);
            first = first.some().unwrap_or(part);
            if slot.end() >= end {
                return Claim { first, start, end, donors: BlockIx::NIL, moved: 0, created: 0 };
            }
            block = slot.after;
        }
    }

    /// The next hole of a claim, from `block` on.
    pub(crate) fn next_filling(&self, claim: &Claim, block: BlockIx) -> Option<BlockIx> {
        (self.rightwards(block).take_while(|&block| self.blocks[block].address < claim.end))
            .find(|&block| self.blocks[block].state == State::Filling)
    }

    /// Every hole is mapped. Returns the window as one claimed block, with the latest epoch of all
    /// that went into it.
    pub(crate) fn commit(&mut self, claim: &Claim, need: &Need) -> BlockIx {
        self.earmarked =
            self.earmarked - claim.earmark() + 2 * (claim.moved + claim.created) as u32;
        self.tally.counts.page_moves += claim.moved;
        let mut donor_epoch = 0;
        let mut donors = claim.donors;
        while let Some(donor) = donors.some() {
            donors = self.blocks[donor].next;
            donor_epoch = donor_epoch.max(self.unfinished_epoch(donor));
            self.abandon(donor);
        }
        let mut block = claim.first;
        let mut epoch = self.note_filled(block, need).max(donor_epoch);
        while self.blocks[block].end() < claim.end {
            let next = self.blocks[block].after;
            epoch = epoch.max(self.note_filled(next, need));
            self.absorb(block, next);
        }
        self.blocks[block].state = State::Claimed;
        // The spare ends of moved pages are not fresh: the donor's work may still be using them.
        if self.blocks[block].address < claim.start {
            let head = block;
            block = self.split(head, claim.start - self.blocks[head].address);
            self.stock(head, need.home, donor_epoch);
        }
        if self.blocks[block].end() > claim.end {
            let tail = self.split(block, claim.end - claim.start);
            self.stock(tail, need.home, donor_epoch);
        }
        (self.blocks[block].shelf, self.blocks[block].mark) = (need.home, epoch);
        block
    }

    fn unfinished_epoch(&self, block: BlockIx) -> u64 {
        if self.is_finished(block) { 0 } else { self.blocks[block].mark }
    }

    fn note_filled(&mut self, block: BlockIx, need: &Need) -> u64 {
        let slot = self.blocks[block];
        if slot.state == State::Filling {
            self.add_backed(need.pool, slot.size);
            self.log(EventKind::Map, slot.address, slot.size, need.stream, Tag::NONE);
        }
        self.unfinished_epoch(block)
    }

    /// Undoes a claim whose mapping failed. Its holes may have some pages mapped, so they are
    /// stale. Without double mapping, so are its donors.
    pub(crate) fn roll_back(&mut self, claim: &Claim) {
        self.earmarked -= claim.earmark();
        self.release_claim(claim, true);
    }

    /// Undoes a claim that no driver call has followed.
    pub(crate) fn withdraw(&mut self, claim: &Claim) {
        self.earmarked -= claim.earmark();
        self.release_claim(claim, false);
    }

    fn release_claim(&mut self, claim: &Claim, touched: bool) {
        let mut next = claim.first;
        loop {
            let block = next;
            let slot = self.blocks[block];
            next = slot.after;
            match slot.state {
                State::Filling if touched => self.push_stale(block),
                State::Filling => self.make_hole(block),
                _ => self.unclaim(block),
            }
            if slot.end() >= claim.end {
                break;
            }
        }
        let mut donors = claim.donors;
        while let Some(donor) = donors.some() {
            donors = self.blocks[donor].next;
            if touched && !self.policy.double_maps() {
                self.abandon(donor);
            } else {
                self.unclaim(donor);
            }
        }
    }

    /// A claimed block is free again, with the owner and epoch that it had.
    pub(crate) fn unclaim(&mut self, block: BlockIx) {
        let slot = self.blocks[block];
        self.stock(block, slot.shelf, slot.mark);
    }
}
