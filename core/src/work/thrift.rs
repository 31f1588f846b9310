//! How hard a miss tries to reuse memory before it grows.

use super::{Attempt, Step};
use crate::books::{Handover, Heap, Kind, Need, Scope};
use crate::platform::Storage;

impl<S: Storage> Heap<S> {
    /// What a miss should take in before it grows; `None` if it need not ask the streams at all.
    pub(super) fn occasion(&self, need: &Need, attempt: &Attempt) -> Option<Handover> {
        let routine = Some(Handover::Routine { requester: need.stream });
        let pending = self.tally.live.pending_bytes();
        if attempt.met_limit {
            return routine;
        }
        if need.kind == Kind::Ordered {
            return routine.filter(|_| pending > 0);
        }
        // With slack to spare for the whole job, each stream keeps a cache of its own, and pending
        // blocks come back in bulk: memory that passes between streams never stops causing misses.
        let (job, reserved) = (self.tally.live.highest_use() + need.size, self.tally.reserved());
        let spare = (self.slack_ceiling(need.size).min(self.policy.collection_threshold()))
            .saturating_sub(reserved)
            .min(attempt.room_in_pool(self, need));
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

    /// Asks, once, for idle memory to go: if growing would pass the garbage-collection threshold, or
    /// plain segments would far exceed what is in use.
    pub(super) fn collection(&mut self, need: &Need, attempt: &mut Attempt) -> Option<Step> {
        if core::mem::replace(&mut attempt.collected, true) {
            return None;
        }
        let threshold = self.policy.collection_threshold();
        if need.kind == Kind::Plain || threshold != u64::MAX {
            self.age_segments();
        }
        let excess = (self.tally.reserved() + need.size).saturating_sub(threshold);
        if excess > 0 {
            return Some(Step::Collect(Scope::OldestFirst, excess));
        }
        // PyTorch's programs count on no wait for the device short of the limit: a receive that was
        // posted early ends only once this thread has gone on to send.
        let may_stall = need.kind == Kind::Plain
            && !self.awaits_all_streams()
            && !self.keeps_blocks_in_place(need.pool)
            && self.may_wait_for_every_stream();
        let excess = if may_stall { self.excess_segments(need.size) } else { 0 };
        let own_pool = Scope::Unmovable { page_size: 0, pool: Some(need.pool) };
        (excess > 0).then_some(Step::Collect(own_pool, excess))
    }
}
