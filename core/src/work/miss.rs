//! A miss: everything that can be tried for a request without waiting on the host.

use super::paged::{Growth, Place};
use super::{Attempt, CustomSegment, Work};
use crate::books::{BlockIx, Goal, Handover, Heap, Kind, Need, PoolIx, Scope, StreamIx};
use crate::config::CrossStream;
use crate::platform::{Platform, Storage};
use crate::{Block, Error, GrowableId, Request, Result, TableName, Wait};

/// What memory is wanted for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Target<'a> {
    Request(&'a Request),
    /// A free block that any stream may take.
    Prewarm(u64),
    /// Pages behind a growable buffer, up to this length.
    Extend(GrowableId, u64),
}

/// What stands in a request's way.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shortage {
    pub(crate) requested: u64,
    pub(crate) bytes: u64,
    /// The total when the search began.
    pub(crate) reserved: u64,
    pub(crate) stream: StreamIx,
    pub(crate) pool: PoolIx,
    /// The idle memory whose release would help.
    pub(crate) scope: Scope,
    /// Set if it is a table that is short, and not memory.
    pub(crate) table: Option<TableName>,
}

/// Where a miss has got to. All but `Done` need something done with no lock held.
#[derive(Debug)]
pub(crate) enum Step {
    Done(Option<Block>),
    TakeSegment(CustomSegment),
    /// This much idle memory should go before the total grows.
    Collect(Scope, u64),
    Short(Shortage),
}

impl<S: Storage> Heap<S> {
    fn resolve_target(&mut self, target: Target<'_>) -> Result<Need> {
        match target {
            Target::Request(request) => self.resolve(request),
            Target::Prewarm(bytes) => {
                self.usable()?;
                self.need(bytes, StreamIx::NIL, PoolIx::DEFAULT)
            }
            Target::Extend(id, len) => self.extension(id, len),
        }
    }

    fn complete(&mut self, target: Target<'_>, block: BlockIx, need: &Need) -> Step {
        match target {
            Target::Request(request) => {
                let handle = self.deliver(block, need.home, request.bytes, request.tag);
                self.blocks[block].set_sealed(request.sealed);
                return Step::Done(Some(handle));
            }
            Target::Prewarm(_) => {
                self.tally.expect_use(self.tally.in_use() + need.size);
                match need.kind {
                    Kind::Ordered => self.return_unused(block),
                    _ => self.unclaim(block),
                }
            }
            Target::Extend(id, _) => self.extend(crate::books::RegionIx(id.slot), block, need),
        }
        Step::Done(None)
    }

    /// Serves the target from free blocks.
    fn serve_cached(
        &mut self,
        target: Target<'_>,
        need: &Need,
        last_resort: bool,
    ) -> Result<Option<Step>> {
        if let Target::Extend(..) = target {
            return Ok((need.size == 0).then_some(Step::Done(None)));
        }
        let found = match self.claim_cached(need)? {
            Some(block) => Some((block, *need)),
            None if last_resort => self.claim_from_other_zones(need)?,
            None => None,
        };
        Ok(found.map(|(block, need)| self.complete(target, block, &need)))
    }

    /// All that a request can get under the fast lock alone.
    pub(crate) fn serve_request(&mut self, request: &Request) -> Result<Option<Block>> {
        let need = self.resolve(request)?;
        let last_resort = request.wait == Wait::CachedOnly;
        match self.serve_cached(Target::Request(request), &need, last_resort)? {
            Some(Step::Done(block)) => Ok(block),
            _ if last_resort => Err(Error::WouldBlock),
            _ => Ok(None),
        }
    }

    fn shortage(&self, target: Target<'_>, need: &Need, attempt: &Attempt, bytes: u64) -> Shortage {
        let lends = need.kind == Kind::Paged && !self.pools[need.pool].shareable;
        let page_size = if lends { self.zones[need.zone].page_size } else { 0 };
        let own_limit = self.pool_room(need.pool) < attempt.room(self, need);
        Shortage {
            requested: if let Target::Request(request) = target {
                request.bytes
            } else {
                need.size
            },
            bytes: bytes.max(1),
            reserved: attempt.reserved,
            stream: need.stream,
            pool: need.pool,
            scope: Scope::Unmovable { page_size, pool: own_limit.then_some(need.pool) },
            table: None,
        }
    }
}

impl<P: Platform> Work<'_, P> {
    pub(crate) fn advance(&mut self, target: Target<'_>, attempt: &mut Attempt) -> Result<Step> {
        // Another miss may have served this one while it waited for the slow lock.
        let (need, served, occasion) = self.heap(|heap| {
            let need = heap.resolve_target(target)?;
            if !core::mem::replace(&mut attempt.started, true) {
                heap.tally.counts.misses += 1;
                heap.tally.misses_ever += 1;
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
            if self.heap(|heap| attempt.may_map(heap).is_ok()) {
                self.unmap_finished(true);
            }
        }
        loop {
            let need = Need { own_only: need.own_only && !attempt.met_limit, ..need };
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
            let (bytes, table) = match self.grow(target, &need, attempt) {
                Ok(Ok(Ok(block))) => {
                    return Ok(self.heap(|heap| heap.complete(target, block, &need)));
                }
                Ok(Ok(Err(bytes))) => (bytes, None),
                Ok(Err(segment)) => return Ok(Step::TakeSegment(segment)),
                // Idle memory and old addresses take up these two.
                Err(Error::TableFull(table @ (TableName::Mappings | TableName::Regions))) => {
                    (need.size, Some(table))
                }
                Err(error) => return Err(error),
            };
            let mut shortage = self.heap(|heap| heap.shortage(target, &need, attempt, bytes));
            if table.is_some() {
                (shortage.table, shortage.scope) = (table, Scope::All);
            }
            if !self.make_room(&need, &shortage, attempt)? {
                return Ok(Step::Short(shortage));
            }
        }
    }

    fn grow(
        &mut self,
        target: Target<'_>,
        need: &Need,
        attempt: &mut Attempt,
    ) -> Result<Result<Growth, CustomSegment>> {
        Ok(Ok(match (target, need.kind) {
            (_, Kind::Plain | Kind::Custom | Kind::Arena) => {
                return self.grow_segments(need, attempt);
            }
            (_, Kind::Ordered) => self.grow_ordered(need, attempt)?,
            // Set-access can go on refusing, however little is created.
            _ if attempt.refusals > 2 => Err(need.size),
            (Target::Extend(id, _), _) => {
                let place = Place::In(crate::books::RegionIx(id.slot));
                self.fill(place, need, attempt)?.unwrap_or(Err(0))
            }
            // Without mapping or unmapping, only free blocks that lie side by side can serve.
            (_, Kind::Paged) if self.heap(|heap| attempt.may_map(heap).is_err()) => {
                let place = Place::Best(Goal::FewestMappings);
                self.fill(place, need, attempt)?.ok_or(Error::WouldBlock)?
            }
            (_, Kind::Paged) => self.grow_paged(need, attempt)?,
            (Target::Request(request), Kind::Guarded) => {
                self.grow_guarded(need, attempt, request)?
            }
            (_, Kind::Guarded) => return Err(Error::Unsupported(crate::Feature::Caching)),
            (_, Kind::Dedicated) => self.grow_dedicated(need, attempt, 0)?,
        }))
    }

    /// Takes one step that needs no host wait. Returns false when none is left.
    fn make_room(
        &mut self,
        need: &Need,
        shortage: &Shortage,
        attempt: &mut Attempt,
    ) -> Result<bool> {
        let may_unmap = self.heap(|heap| attempt.may_map(heap));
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

impl<S: Storage> Heap<S> {
    /// What a miss should take in before it grows; `None` if it need not ask the streams at all.
    fn occasion(&self, need: &Need, attempt: &Attempt) -> Option<Handover> {
        let routine = Some(Handover::Routine { requester: need.stream });
        let pending = self.tally.pending_bytes();
        if attempt.met_limit {
            return routine;
        }
        if need.kind == Kind::Ordered {
            return routine.filter(|_| pending > 0);
        }
        // With slack to spare for the whole job, each stream keeps a cache of its own, and pending
        // blocks come back in bulk: memory that passes between streams never stops causing misses.
        let (job, reserved) = (self.tally.highest_use() + need.size, self.tally.reserved());
        let spare = (self.slack_ceiling(need.size).min(self.policy.collection_threshold()))
            .saturating_sub(reserved)
            .min(attempt.room(self, need))
            .min(self.pool_room(need.pool));
        if spare / 2 < job.max(self.zones[need.zone].page_size)
            || self.draining
            || need.kind.returns_each_block()
        {
            return routine;
        }
        let crowded = self.holds.in_use() > self.holds.available()
            || self.blocks.in_use() > self.spare_blocks();
        let due =
            pending >= job || crowded || self.streams.iter().any(|(_, slot)| slot.is_retired());
        due.then_some(Handover::Ownerless)
    }

    /// Puts the embedder's segment in the books. After an error it is still in `attempt`.
    fn take_custom(&mut self, need: &Need, attempt: &mut Attempt) -> Result<Option<BlockIx>> {
        let Some((segment, at)) = attempt.custom else { return Ok(None) };
        let room = attempt.room(self, need).min(self.pool_room(need.pool));
        let wanted = need.kind == Kind::Custom && self.pools[need.pool].key == segment.key;
        if !wanted || segment.bytes > room {
            return Ok(None);
        }
        let block = self.install_segment(need, attempt, at, segment.bytes)?;
        attempt.custom = None;
        Ok(block)
    }

    /// Asks, once, for idle memory to go: if growing would pass the garbage-collection threshold, or
    /// plain segments would far exceed what is in use.
    fn collection(&mut self, need: &Need, attempt: &mut Attempt) -> Option<Step> {
        if core::mem::replace(&mut attempt.collected, true) {
            return None;
        }
        let threshold = self.policy.collection_threshold();
        if need.kind == Kind::Plain || threshold != u64::MAX {
            self.age_segments();
        }
        let excess = (self.tally.reserved() + need.size).saturating_sub(threshold);
        if excess > 0 {
            return Some(Step::Collect(Scope::All, excess));
        }
        let may_stall = need.kind == Kind::Plain
            && !self.keeps_blocks_in_place(need.pool)
            && !self.streams.iter().any(|(_, slot)| slot.never_waited_for);
        let excess = if may_stall { self.excess_segments(need.size) } else { 0 };
        let own_pool = Scope::Unmovable { page_size: 0, pool: Some(need.pool) };
        (excess > 0).then_some(Step::Collect(own_pool, excess))
    }
}
