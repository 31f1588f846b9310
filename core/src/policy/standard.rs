//! The policy that every allocator has, put together from its rules.

use super::budget::Budget;
use super::contention::Contention;
use super::repeats::Repeats;
use super::stranding::{self, Stranding};
use super::{Allowance, Amount, Goal, IdlePages, Notice, Plan, Policy, Scope, Steering};
use super::{placement, reclaim, zones};
use crate::heap::claim::{Donors, Origin};
use crate::heap::{Handover, Need, PoolIx, StreamIx, View, Window, ZoneKey};
use crate::platform::Storage;
use crate::tuning::YOUNG_POOL_QUICK_MAX;
use core::cell::Cell;

#[derive(Debug, Default)]
pub(crate) struct Standard {
    budget: Cell<Budget>,
    contention: Cell<Contention>,
    repeats: Cell<Repeats>,
    stranding: Cell<Stranding>,
}

impl<S: Storage> Policy<S> for Standard {
    fn zone(&self, view: View<'_, S>, pool: PoolIx, size: u64) -> ZoneKey {
        zones::zone(view, self.stranding.get().zoning_for(view, pool, size), pool, size)
    }

    fn window(&self, view: View<'_, S>, need: &Need, goal: Goal) -> Option<Window> {
        let goal = if zones::is_on_giant_pages(view, need) { Goal::FewestPages } else { goal };
        placement::window(view, need, goal)
    }

    /// Creates pages while the total is within the slack. Past that it takes the cheapest idle
    /// memory: another zone's free block, then pages that move, then pages of the other size.
    fn plan(&self, view: View<'_, S>, need: &Need, window: &Window, allowance: Allowance) -> Plan {
        let (budget, reserved) = (self.budget.get(), view.stats().reserved());
        let page_size = view[view[window.first()].region()].page_size();
        // Slack is for settling a repeating job. A growable buffer takes idle pages first.
        let (unmapped, has_recurred) =
            (window.unmapped() * page_size, self.repeats.get().has_recurred());
        let slack = match allowance.is_fixed && view.settings().unmaps_freely() {
            true => 0,
            false => budget
                .creating_threshold(view, need, unmapped, has_recurred)
                .min(view.settings().collection_threshold())
                .saturating_sub(reserved),
        };
        let [slack, room, pool_room] =
            [slack, allowance.room, view[need.pool].room()].map(|it| it / page_size);
        let past_slack = window.unmapped().saturating_sub(slack.min(room).min(pool_room));
        let moves = if allowance.may_move { past_slack } else { 0 };
        let may_go_elsewhere = allowance.may_go_elsewhere
            && view[need.pool].lends_pages()
            && need.stream != StreamIx::NIL;
        if past_slack > 0
            && may_go_elsewhere
            && let Some(zone) = zones::with_free_block(view, need)
        {
            return Plan::Elsewhere(zone);
        }

        let own = placement::movable_pages(view, need, window, moves, Origin::OwnPool);
        let others = placement::movable_pages(view, need, window, moves - own, Origin::OtherPools);
        let (new_to_pool, creates) = (window.unmapped() - own, window.unmapped() - own - others);
        let lacking = creates.saturating_sub(room).max(new_to_pool.saturating_sub(pool_room));
        if lacking > 0 {
            let finer =
                zones::on_finer_pages(view, need, allowance.room.min(view[need.pool].room()));
            return finer
                .filter(|_| may_go_elsewhere)
                .map_or(Plan::Short(lacking * page_size), Plan::Elsewhere);
        }

        let created = creates * view[need.zone].page_size();
        if created == 0 {
            return Plan::Fill { moves };
        }
        let bound = budget.bound(view, need.size, stranding::stranded(view, need));
        if reserved + created <= bound {
            return Plan::Fill { moves };
        }
        let elsewhere = match (may_go_elsewhere, allowance.may_release_first) {
            (true, true) => zones::on_idle_small_pages(view, need),
            (true, false) => {
                zones::on_busy_pages(view, need, created, !self.stranding.get().stranded_late())
            }
            (false, _) => None,
        };
        match elsewhere {
            Some(zone) => Plan::Elsewhere(zone),
            None if allowance.may_release_first => {
                let excess = (reserved + created - bound).min(created);
                Plan::ReleaseFirst(Scope::OtherPageSizes { page_size }, excess)
            }
            None => Plan::Fill { moves },
        }
    }

    fn donors(&self, view: View<'_, S>, need: &Need, pages: u64, origin: Origin) -> Donors {
        placement::donors(view, need, pages, origin)
    }

    fn idle_pages(&self, view: View<'_, S>, scope: Scope, amount: Amount) -> IdlePages {
        let keeps_small_pages =
            self.stranding.get().zoning().medium_max > 0 && view.settings().adapts();
        match scope {
            Scope::Outgrown if keeps_small_pages => IdlePages::new(),
            _ => reclaim::idle_pages(view, scope, amount),
        }
    }

    fn prefers_own_pages(&self, view: View<'_, S>, need: &Need) -> bool {
        self.contention.get().prefers_own_pages(view, need)
    }

    fn handover(&self, view: View<'_, S>, need: &Need, room: u64) -> Option<Handover> {
        self.budget.get().handover(view, need, room)
    }

    fn excess_segments(&self, view: View<'_, S>, need: &Need) -> u64 {
        self.budget.get().excess_segments(view, need.size)
    }

    fn growth_without_waiting(&self, view: View<'_, S>, need: &Need) -> u64 {
        self.budget.get().slack_ceiling(view, need.size)
    }

    fn steer(&self, view: View<'_, S>, need: &Need) -> Steering {
        self.budget.update(|budget| budget.with_request(view, need.size));
        self.repeats.update(|repeats| repeats.after_miss(view, need));
        let earlier = self.stranding.replace(self.stranding.get().after_miss(view, need));
        let budget = self.budget.get();
        self.contention.update(|contention| contention.after_miss(view, need, &budget));
        let is_mixed = view.pools().zones_of(need.pool).any(|zone| !view[zone].is_small());
        Steering {
            zones_changed: earlier.zoning() != self.stranding.get().zoning(),
            hits_skip_shared: self.contention.get().is_on(),
            quick_limit: (is_mixed && zones::is_young(view, need.pool, need.size))
                .then_some(YOUNG_POOL_QUICK_MAX),
        }
    }

    fn notice(&self, notice: Notice) {
        match notice {
            Notice::NotServed => self.budget.update(Budget::without_last_request),
            Notice::SegmentsReleased(bytes) => {
                self.budget.update(|budget| budget.after_releasing_segments(bytes))
            }
            Notice::PagesReplaced { bytes, by_large } => {
                self.budget.update(|budget| budget.after_replacing_pages(bytes, by_large))
            }
            Notice::Trimmed => {
                self.budget.take();
                self.contention.take();
                self.repeats.take();
                self.stranding.take();
            }
        }
    }
}
