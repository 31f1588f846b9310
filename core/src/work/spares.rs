//! Spare mappings. When a page moves, its old mapping stays in the hole that it leaves. If the page
//! comes back, that costs no driver call; and if the address is never needed, neither does the
//! unmapping. A poll or a trim removes them all.

use super::Work;
use super::mappings::{MappingIx, Role};
use super::pages::pages_of;
use crate::Result;
use crate::platform::Platform;
use core::ops::Range;

impl<P: Platform> Work<'_, P> {
    /// Leaves finished old addresses mapped, if every page of them lives on elsewhere.
    pub(crate) fn keep_as_spares(&mut self, run: Range<u64>, page_size: u64) -> bool {
        let mappings = &mut self.shop.mappings;
        let has_moved = |address| {
            let mapping = mappings.at(address, page_size);
            mapping.is_some_and(|at| {
                mappings.table[at].role == Role::Open && mappings.is_kept_elsewhere(at)
            })
        };
        if !mappings.has_room_for_spares((run.end - run.start) / page_size)
            || !pages_of(run.clone(), page_size).all(has_moved)
        {
            return false;
        }
        // Two of these may be one page, and the second is then all that keeps it.
        pages_of(run, page_size).all(|address| {
            let mapping =
                mappings.at(address, page_size).filter(|&at| mappings.is_kept_elsewhere(at));
            mapping.inspect(|&at| mappings.set_role(at, Role::Spare)).is_some()
        })
    }

    /// Readies a hole for mapping. A spare whose page is on offer takes the offer, if `reuse`
    /// allows; the others are unmapped.
    pub(crate) fn settle_spares(
        &mut self,
        hole: Range<u64>,
        page_size: u64,
        reuse: bool,
    ) -> Result<()> {
        for address in pages_of(hole, page_size) {
            let mappings = &mut self.shop.mappings;
            let Some(spare) = mappings.at(address, page_size) else { continue };
            let offer =
                mappings.aliases_of(spare).find(|&at| mappings.table[at].role == Role::Offered);
            match offer.filter(|_| reuse) {
                Some(offer) => {
                    [offer, spare].into_iter().for_each(|at| mappings.set_role(at, Role::Open))
                }
                None => self.drop_spare(spare)?,
            }
        }
        Ok(())
    }

    fn drop_spare(&mut self, spare: MappingIx) -> Result<()> {
        self.unmap(spare).map(|()| drop(self.let_go(spare)))
    }

    /// Unmaps a page's other mappings, all of which are spares.
    pub(crate) fn drop_spares_of(&mut self, mapping: MappingIx) -> Result<()> {
        loop {
            let Some(spare) = self.shop.mappings.aliases_of(mapping).next() else { return Ok(()) };
            self.unmap(spare)?;
            self.shop.mappings.remove(spare);
        }
    }

    /// Unmaps the spares within a range of addresses. Goes on after a failure.
    pub(crate) fn drop_spares(&mut self, range: Range<u64>) -> Result<()> {
        let mut outcome = Ok(());
        for mapping in self.shop.mappings.table.indices() {
            if self.shop.mappings.spares() == 0 {
                break;
            }
            let slot = &self.shop.mappings.table[mapping];
            if slot.role == Role::Spare && range.contains(&slot.address) {
                outcome = outcome.and(self.drop_spare(mapping));
            }
        }
        outcome
    }
}
