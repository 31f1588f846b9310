//! A miss: everything that can be tried for a request without waiting on the host.

use super::paged::Place;
use super::{Attempt, CustomSegment, Lack, Shortage, Target, Work};
use crate::books::{BlockIx, Goal, Handover, Kind, Need, RegionIx, Scope};
use crate::config::CrossStream;
use crate::hal::Device;
use crate::platform::Platform;
use crate::{Block, Error, Feature, Result, TableName, Wait};

/// How an attempt to take more memory ended.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Growth {
    Claimed(BlockIx),
    /// This many bytes are lacking.
    Short(u64),
    /// Another zone should serve it.
    Elsewhere(Need),
    /// The next step is the embedder's.
    Custom(CustomSegment),
}

/// Where a miss has got to. All but `Done` need something done with no lock held.
#[derive(Debug)]
pub(crate) enum Step {
    Done(Option<Block>),
    TakeSegment(CustomSegment),
    /// This much idle memory should go before the total grows.
    Collect(Scope, u64),
    /// Much memory waits for streams that cannot be fenced.
    Synchronize,
    Short(Shortage),
}

impl<P: Platform> Work<'_, P> {
    pub(crate) fn advance(&mut self, target: Target<'_>, attempt: &mut Attempt) -> Result<Step> {
        // Another miss may have served this one while it waited for the slow lock.
        let (mut need, served, occasion) = self.heap(|heap| {
            let need = heap.resolve_target(target)?;
            if !core::mem::replace(&mut attempt.started, true) {
                heap.tally.counts.misses += 1;
                heap.tally.misses_ever += 1;
                heap.watch_turns(need.stream);
                attempt.frugal = heap.policy.cross_stream == CrossStream::Wait;
            }
            let served = match heap.take_custom(&need, attempt)? {
                Some(block) => Some(heap.complete(target, block, &need)),
                None => heap.serve_cached(target, &need, false)?,
            };
            Ok::<_, Error>((need, served, heap.occasion(&need, attempt)))
        })?;
        if let Some(step) = served {
            return Ok(step);
        }
        if let Some(occasion) = occasion {
            self.take_stock(need.stream, occasion)?;
            let (may_unmap, freely, due) = self.heap(|heap| {
                let due = attempt.met_limit || heap.has_much_stale();
                (attempt.may_unmap(heap).is_ok(), heap.unmaps_freely(), due)
            });
            if may_unmap && (freely || due) {
                self.unmap_finished(freely);
            }
        }
        loop {
            need.own_only &= !attempt.met_limit;
            let early = self.heap(|heap| {
                heap.usable()?;
                attempt.reserved = heap.tally.reserved();
                heap.adopt_pending(need.zone, need.stream);
                let served = heap.serve_cached(target, &need, attempt.met_limit)?;
                Ok::<_, Error>(served.or_else(|| heap.collection(&need, attempt)))
            })?;
            if let Some(step) = early {
                return Ok(step);
            }
            if self.turns_to_device(&need, attempt) {
                if self.device.device_fences().is_some() {
                    self.fence_device(need.stream)?;
                    self.take_stock(need.stream, Handover::Routine { requester: need.stream })?;
                    continue;
                } else if attempt.wait == Wait::Anything {
                    return Ok(Step::Synchronize);
                }
            }
            let (bytes, lack) = match self.grow(target, &need, attempt) {
                Ok(Growth::Claimed(block)) => {
                    return Ok(self.heap(|heap| heap.complete(target, block, &need)));
                }
                Ok(Growth::Short(bytes)) => (bytes, None),
                Ok(Growth::Elsewhere(other)) => {
                    need = other;
                    continue;
                }
                Ok(Growth::Custom(segment)) => return Ok(Step::TakeSegment(segment)),
                // Idle memory and old addresses take up these two.
                Err(Error::TableFull(table @ (TableName::Mappings | TableName::Regions))) => {
                    (need.size, Some(Lack::Slots(table)))
                }
                Err(Error::Driver(error)) if attempt.take_address_refusal() => {
                    (need.size, Some(Lack::Addresses(error)))
                }
                Err(error) => return Err(error),
            };
            let mut shortage = self.heap(|heap| heap.shortage(target, &need, attempt, bytes));
            if lack.is_some() {
                (shortage.lack, shortage.scope) = (lack, Scope::All);
            }
            if !self.make_room(&need, &shortage, attempt)? {
                return Ok(Step::Short(shortage));
            }
        }
    }

    /// Only the whole device can vouch for what foreign streams have left, and that is worth
    /// asking, once, before the total grows.
    fn turns_to_device(&self, need: &Need, attempt: &mut Attempt) -> bool {
        !core::mem::replace(&mut attempt.synchronized, true)
            && self.heap(|heap| {
                let is_fenced = heap.awaits_all_streams() && self.device.device_fences().is_some();
                heap.policy.config.device_fence
                    && !is_fenced
                    && attempt.room(heap, need) >= need.size
                    && heap.has_much_out_of_reach(need.stream)
            })
    }

    fn grow(&mut self, target: Target<'_>, need: &Need, attempt: &mut Attempt) -> Result<Growth> {
        let over = self.heap(|heap| heap.live_over_limit(need.size));
        match (target, need.kind) {
            _ if over > 0 => Ok(Growth::Short(over)),
            (_, Kind::Plain | Kind::Custom | Kind::Arena) => self.grow_segments(need, attempt),
            (_, Kind::Ordered) => self.grow_ordered(need, attempt),
            // Set-access can go on refusing, however little is created.
            _ if attempt.refusals > 2 => Ok(Growth::Short(need.size)),
            (Target::Extend(id, _), _) => {
                let growth = self.fill(Place::In(RegionIx(id.slot)), need, attempt)?;
                Ok(growth.unwrap_or(Growth::Short(0)))
            }
            // Without mapping or unmapping, only free blocks that lie side by side can serve.
            (_, Kind::Paged) if self.heap(|heap| attempt.may_map(heap).is_err()) => self
                .fill(Place::Best(Goal::FewestMappings), need, attempt)?
                .ok_or(Error::WouldBlock),
            (_, Kind::Paged) => self.grow_paged(need, attempt),
            (Target::Request(request), Kind::Guarded) => self.grow_guarded(need, attempt, request),
            (_, Kind::Guarded) => Err(Error::Unsupported(Feature::Caching)),
            (_, Kind::Dedicated) => self.grow_dedicated(need, attempt, 0),
        }
    }

    /// Takes one step that needs no host wait. Returns false when none is left.
    fn make_room(
        &mut self,
        need: &Need,
        shortage: &Shortage,
        attempt: &mut Attempt,
    ) -> Result<bool> {
        let may_unmap = self.heap(|heap| attempt.may_unmap(heap));
        if !attempt.frugal && !core::mem::replace(&mut attempt.met_limit, true) {
            self.heap(|heap| heap.tally.counts.retries += 1);
            let _ = may_unmap.and_then(|()| self.release_leftovers());
            return Ok(true);
        }
        if self.borrow_from_next(need, &mut attempt.next_lender)? {
            return Ok(true);
        }
        if core::mem::take(&mut attempt.frugal) {
            return Ok(true);
        }
        may_unmap?;
        let mut released = self.release_pages(shortage.scope, shortage.bytes, false);
        if released == 0 && attempt.wait == Wait::Anything {
            self.settle_ordered_frees()?;
        }
        if released == 0 && need.kind != Kind::Ordered {
            released = self.trim_ordered_pool(shortage.bytes)?;
        }
        match released {
            0 => {}
            _ if need.kind == Kind::Ordered => attempt.restart(),
            _ => attempt.refusals = 0,
        }
        Ok(released > 0)
    }
}
