//! Growth on virtual memory, as a transaction: claim, map, and then commit or roll back.

use super::{Attempt, Growth, Work, is_out_of_memory};
use crate::books::{Claim, Goal, Heap, Need, RegionIx, Scope, Terms, Window};
use crate::hal::{Device, ErrorKind};
use crate::platform::{Platform, Storage};
use crate::{Address, Error, Result, TableName};

/// Which addresses a claim is for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Place {
    Best(Goal),
    /// What follows the region's live first block, or else its start.
    In(RegionIx),
}

enum Plan {
    Claimed(Claim),
    Short(u64),
    NoWindow,
    /// Growing would pass the bound by this much.
    OverBound(u64),
    Elsewhere(Need),
}

impl<S: Storage> Heap<S> {
    pub(crate) fn page_size_of(&self, claim: &Claim) -> u64 {
        self.regions[self.blocks[claim.first].region].page_size
    }

    fn window(&self, place: Place, need: &Need) -> Option<Window> {
        match place {
            Place::Best(goal) => self.choose_window(need, goal),
            Place::In(region) => self.extension_window(region, need),
        }
    }
}

impl<P: Platform> Work<'_, P> {
    pub(crate) fn grow_paged(&mut self, need: &Need, attempt: &mut Attempt) -> Result<Growth> {
        let (spare, earlier_demand) = self.heap(|heap| {
            let earlier_demand = heap.raise_demand(need.size);
            heap.survey_pins();
            heap.gauge_contention(need);
            (heap.note_growth(need), earlier_demand)
        });
        self.release_pages(Scope::Outgrown, spare, true);
        let growth = self.fill_best_window(need, attempt);
        if !matches!(growth, Ok(Growth::Claimed(_))) {
            self.heap(|heap| heap.tally.highest_demand = earlier_demand);
        }
        growth
    }

    /// Reserves more addresses if there is no window.
    fn fill_best_window(&mut self, need: &Need, attempt: &mut Attempt) -> Result<Growth> {
        let mut place = Place::Best(Goal::FewestMappings);
        let mut reserved = false;
        loop {
            match (self.fill(place, need, attempt)?, place) {
                (Some(Growth::Short(_)), Place::Best(Goal::FewestMappings)) => {
                    // A rollback frees a region that it leaves empty, so one may be needed again.
                    (place, reserved) = (Place::Best(Goal::FewestPages), false);
                }
                (Some(growth), _) => return Ok(growth),
                (None, _) if reserved => return Ok(Growth::Short(need.size)),
                (None, _) => {
                    let (page_size, least, wanted) = self.heap(|heap| {
                        let page_size = heap.zones[need.zone].page_size;
                        let least = need.size.next_multiple_of(page_size);
                        (page_size, least, heap.region_size(need.pool, page_size, least))
                    });
                    self.reserve(need, page_size, least..=wanted, 0)
                        .inspect_err(|error| attempt.out_of_addresses = is_out_of_memory(error))?;
                    reserved = true;
                }
            }
        }
    }

    /// Reserves the most that the driver grants of `sizes`, and `spare` bytes after it that stay
    /// unmapped. Pages start at a multiple of the alignment, wherever the driver's range does.
    pub(crate) fn reserve(
        &mut self,
        need: &Need,
        page_size: u64,
        sizes: core::ops::RangeInclusive<u64>,
        spare: u64,
    ) -> Result<RegionIx> {
        let (vm, (least, mut size)) = (self.vm()?, sizes.into_inner());
        let zone_page = self.heap(|heap| {
            heap.regions.need(1)?;
            heap.need_blocks(1)?;
            let fits = size <= heap.policy.largest;
            fits.then_some(heap.zones[need.zone].page_size)
                .ok_or(Error::TableFull(TableName::SizeClasses))
        })?;
        let alignment = zone_page.max(need.alignment).max(vm.granularity());
        let extra = alignment - vm.granularity() + spare;
        let base = loop {
            match vm.reserve(size + extra) {
                Err(error) if size > least && is_refusal(error.kind()) => {
                    size = (size / 2).next_multiple_of(page_size).max(least);
                }
                answer => break self.heed(answer)?.0,
            }
        };
        let start = base.next_multiple_of(alignment);
        let (taken, usable) = (base..base + size + extra, start..start + size);
        self.heap(|heap| heap.add_reservation(need.zone, taken, usable, page_size))
            .inspect_err(|_| drop(self.heed(vm.unreserve(Address(base), size + extra))))
    }

    /// Maps a window. `None` if there is no window.
    pub(crate) fn fill(
        &mut self,
        place: Place,
        need: &Need,
        attempt: &mut Attempt,
    ) -> Result<Option<Growth>> {
        let mut bounded = true;
        loop {
            match self.plan(place, need, attempt, bounded)? {
                Plan::NoWindow => return Ok(None),
                Plan::Short(bytes) => return Ok(Some(Growth::Short(bytes))),
                Plan::Elsewhere(need) => return Ok(Some(Growth::Elsewhere(need))),
                Plan::OverBound(bytes) => {
                    let page_size = self.heap(|heap| heap.zones[need.zone].page_size);
                    self.release_pages(Scope::OtherPageSizes { page_size }, bytes, false);
                    bounded = false;
                }
                Plan::Claimed(claim) => {
                    let lacking = self.lacking_on_device(&claim, attempt);
                    if lacking != Ok(0) {
                        self.heap(|heap| heap.withdraw(&claim));
                        return Ok(Some(Growth::Short(lacking?)));
                    }
                    let Err(error) = self.map_claim(&claim, need) else {
                        return Ok(Some(Growth::Claimed(
                            self.heap(|heap| heap.commit(&claim, need)),
                        )));
                    };
                    let (reached, page_size) = self.heap(|heap| {
                        let page_size = heap.page_size_of(&claim);
                        heap.roll_back(&claim);
                        (heap.tally.reserved(), page_size)
                    });
                    let _ = self.sweep();
                    if !is_out_of_memory(&error) {
                        return Err(error);
                    }
                    // Others hold the rest of the device: one more page is too much for now.
                    attempt.note_refusal(reached, page_size);
                    return Ok(Some(Growth::Short(need.size)));
                }
            }
        }
    }

    /// A driver that keeps released pages is asked first: there a growth that fails half way would
    /// lose all that it took.
    fn lacking_on_device(&self, claim: &Claim, attempt: &mut Attempt) -> Result<u64> {
        if claim.created == 0 || !self.heap(|heap| heap.keeps_released_pages()) {
            return Ok(0);
        }
        let free = self.heed(self.device.free_bytes())?;
        let (page_size, reserved) =
            self.heap(|heap| (heap.page_size_of(claim), heap.tally.reserved()));
        let lacking = (claim.created * page_size).saturating_sub(free);
        if lacking > 0 {
            attempt.note_device_full(reserved + free);
        }
        Ok(lacking)
    }

    fn plan(&self, place: Place, need: &Need, attempt: &Attempt, bounded: bool) -> Result<Plan> {
        let mappings = &self.shop.mappings;
        self.heap(|heap| {
            let Some(window) = heap.window(place, need) else { return Ok(Plan::NoWindow) };
            if window.unmapped > 0 {
                attempt.may_map(heap)?;
            }
            mappings.table.need(window.unmapped.try_into().unwrap_or(u32::MAX))?;
            let (reserved, room) = (heap.tally.reserved(), attempt.room(heap, need));
            let slack = heap.moving_threshold(need.size).min(heap.policy.collection_threshold());
            // Slack is for settling a repeating job. A growable buffer takes idle pages first.
            let slack =
                if matches!(place, Place::In(_)) && heap.unmaps_freely() { 0 } else { slack };
            let has_room = mappings.has_room_to_move(window.unmapped);
            let may_unmap = attempt.may_unmap(heap).is_ok() && heap.may_unmap();
            let may_move = has_room && (may_unmap || heap.policy.double_maps());
            let terms = Terms { room, slack: slack.saturating_sub(reserved), may_move };
            let short = |bytes| match has_room {
                true => Ok(Plan::Short(bytes)),
                false => Err(Error::TableFull(TableName::Mappings)),
            };
            let page_size = heap.regions[heap.blocks[window.first].region].page_size;
            let (room, pool_room) = (room / page_size, heap.pool_room(need.pool) / page_size);
            let spare = (terms.slack / page_size).min(room).min(pool_room);
            let wanted = if may_move { window.unmapped.saturating_sub(spare) } else { 0 };
            let own = heap.movable_pages(need, &window, wanted, true);
            let others = heap.movable_pages(need, &window, wanted - own, false);
            let (new_to_pool, creates) = (window.unmapped - own, window.unmapped - own - others);
            let lacking = creates.saturating_sub(room).max(new_to_pool.saturating_sub(pool_room));
            if lacking > 0 {
                return short(lacking * page_size);
            }
            let created = creates * heap.zones[need.zone].page_size;
            let excess = (reserved + created).saturating_sub(heap.growth_bound(need.size));
            if bounded && created > 0 && excess > 0 {
                return Ok(Plan::OverBound(excess));
            }
            if created > 0
                && let Some(other) = heap.on_idle_small_pages(need, created)
            {
                return Ok(Plan::Elsewhere(other));
            }
            heap.claim(window, need, terms)?.map_or_else(short, |claim| Ok(Plan::Claimed(claim)))
        })
    }

    /// One page of the block's own size, in a region of its own.
    pub(crate) fn grow_dedicated(
        &mut self,
        need: &Need,
        attempt: &mut Attempt,
        spare: u64,
    ) -> Result<Growth> {
        let (smallest, room) =
            self.heap(|heap| (heap.policy.page_sizes[0], attempt.room_in_pool(heap, need)));
        let size = need.size.next_multiple_of(smallest.max(need.alignment));
        if size > room {
            return Ok(Growth::Short(size - room));
        }
        let region = self
            .reserve(need, size, size..=size, spare)
            .inspect_err(|error| attempt.out_of_addresses = is_out_of_memory(error))?;
        let growth = self.fill(Place::In(region), &Need { size, ..*need }, attempt);
        if !matches!(growth, Ok(Some(Growth::Claimed(_)))) {
            let _ = self.unreserve_if_empty(region);
        }
        Ok(growth?.unwrap_or(Growth::Short(size)))
    }
}

/// Some systems refuse large reservations, and differ in what they call it.
fn is_refusal(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::OutOfMemory | ErrorKind::InvalidArgument)
}
