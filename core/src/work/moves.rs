//! Filling a claim's holes: with its donors' pages first, and then with new ones.

use super::Work;
use super::mappings::Role;
use super::pages::{PageSpec, Source, pages_of};
use crate::Result;
use crate::books::{BlockIx, Claim, Need};
use crate::platform::Platform;
use core::ops::Range;

/// Walks the pages of a claim's donors.
struct Donors {
    run: Range<u64>,
    next: BlockIx,
    page_size: u64,
}

impl Donors {
    fn new(claim: &Claim, page_size: u64) -> Self {
        Self { run: 0..0, next: claim.donors, page_size }
    }

    /// Finds the next page whose mapping has one role, gives it another, and returns its address.
    fn turn<P: Platform>(&mut self, work: &mut Work<'_, P>, from: Role, to: Role) -> Option<u64> {
        loop {
            if self.run.is_empty() {
                let next = self.next.some()?;
                let donor = work.heap(|heap| heap.blocks[next]);
                (self.run, self.next) = (donor.address..donor.end(), donor.next);
            }
            let address = self.run.start;
            self.run.start += self.page_size;
            let mappings = &mut work.shop.mappings;
            if let Some(at) =
                mappings.at(address, self.page_size).filter(|&at| mappings.table[at].role == from)
            {
                mappings.set_role(at, to);
                return Some(address);
            }
        }
    }
}

impl<P: Platform> Work<'_, P> {
    pub(crate) fn map_claim(&mut self, claim: &Claim, need: &Need) -> Result<()> {
        if claim.moved + claim.created == 0 {
            return Ok(());
        }
        let (page_size, no_peers) =
            self.heap(|heap| (heap.page_size_of(claim), heap.pools[need.pool].peers == 0));
        let spec = self.page_spec(need.zone, page_size);
        let mut donors = Donors::new(claim, page_size);
        while donors.turn(self, Role::Open, Role::Offered).is_some() {}

        let mut outcome = Ok(());
        if self.shop.mappings.spares() > 0 {
            // A spare was granted to the peers of its day, who may be fewer than today's.
            outcome = self
                .for_each_hole(claim, |work, hole| work.settle_spares(hole, page_size, no_peers));
        }
        let mut donors = Donors::new(claim, page_size);
        outcome
            .and_then(|()| {
                self.for_each_hole(claim, |work, hole| work.map_hole(hole, &spec, &mut donors))
            })
            .inspect_err(|_| while donors.turn(self, Role::Offered, Role::Open).is_some() {})
    }

    fn for_each_hole(
        &mut self,
        claim: &Claim,
        mut visit: impl FnMut(&mut Self, Range<u64>) -> Result<()>,
    ) -> Result<()> {
        let mut from = claim.first;
        while let Some(hole) =
            self.heap(|heap| heap.next_filling(claim, from).map(|at| heap.blocks[at]))
        {
            visit(self, hole.address..hole.end())?;
            // Past the claim, a hit may have changed the blocks meanwhile.
            if hole.end() >= claim.end {
                break;
            }
            from = hole.after;
        }
        Ok(())
    }

    /// Skips the pages that came back to their spare mappings, since even set-access costs.
    fn map_hole(
        &mut self,
        mut hole: Range<u64>,
        spec: &PageSpec,
        donors: &mut Donors,
    ) -> Result<()> {
        while !hole.is_empty() {
            let mut pages = pages_of(hole.clone(), spec.bytes);
            let is_mapped = |&address: &u64| self.shop.mappings.at(address, spec.bytes).is_some();
            let Some(start) = pages.find(|address| !is_mapped(address)) else { break };
            hole.start = pages.find(is_mapped).unwrap_or(hole.end);
            self.map_run(start..hole.start, spec, |work, _| {
                donors.turn(work, Role::Offered, Role::Open).map_or(Source::Create, Source::Move)
            })?;
        }
        Ok(())
    }
}
