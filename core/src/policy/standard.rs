//! The policy that every allocator has, put together from its rules.

use super::budget::Budget;
use super::contention::Contention;
use super::zones::{self, Survey};
use super::{Allowance, Goal, Notice, Plan, Policy, Scope, Steering, placement};
use crate::heap::claim::{Donors, Origin};
use crate::heap::{Handover, Need, PoolIx, View, Window, ZoneKey};
use crate::platform::Storage;
use crate::tuning::SMALL_POOL_QUICK_MAX;
use core::cell::Cell;

#[derive(Debug, Default)]
pub(crate) struct Standard {
    budget: Cell<Budget>,
    contention: Cell<Contention>,
    survey: Cell<Survey>,
}

impl<S: Storage> Policy<S> for Standard {
    fn zone(&self, view: View<'_, S>, pool: PoolIx, size: u64) -> ZoneKey {
        zones::zone(view, self.survey.get(), pool, size)
    }

    fn window(&self, view: View<'_, S>, need: &Need, goal: Goal) -> Option<Window> {
        placement::window(view, need, goal)
    }

    /// Creates pages while the total is within the slack, and past that moves idle ones first.
    fn plan(&self, view: View<'_, S>, need: &Need, window: &Window, allowance: Allowance) -> Plan {
        let (budget, reserved) = (self.budget.get(), view.stats().reserved());
        let page_size = view[view[window.first()].region()].page_size();
        let moving_threshold = budget.moving_threshold(view, need.size);
        // Slack is for settling a repeating job. A growable buffer takes idle pages first.
        let slack = match allowance.is_fixed && view.settings().unmaps_freely() {
            true => 0,
            false => moving_threshold
                .min(view.settings().collection_threshold())
                .saturating_sub(reserved),
        };
        let [slack, room, pool_room] =
            [slack, allowance.room, view[need.pool].room()].map(|it| it / page_size);
        let past_slack = window.unmapped().saturating_sub(slack.min(room).min(pool_room));
        let moves = if allowance.may_move { past_slack } else { 0 };

        let own = placement::movable_pages(view, need, window, moves, Origin::OwnPool);
        let others = placement::movable_pages(view, need, window, moves - own, Origin::OtherPools);
        let (new_to_pool, creates) = (window.unmapped() - own, window.unmapped() - own - others);
        let lacking = creates.saturating_sub(room).max(new_to_pool.saturating_sub(pool_room));
        if lacking > 0 {
            return Plan::Short(lacking * page_size);
        }

        let created = creates * view[need.zone].page_size();
        let excess = (reserved + created).saturating_sub(budget.growth_bound(view, need.size));
        if created > 0 && excess > 0 && allowance.may_release_first {
            return Plan::ReleaseFirst(Scope::OtherPageSizes { page_size }, excess);
        }
        if created > 0
            && reserved + created > moving_threshold
            && allowance.may_go_elsewhere
            && let Some(zone) = zones::on_idle_small_pages(view, need, created, excess > 0)
        {
            return Plan::Elsewhere(zone);
        }
        Plan::Fill { moves }
    }

    fn donors(&self, view: View<'_, S>, need: &Need, pages: u64, origin: Origin) -> Donors {
        placement::donors(view, need, pages, origin)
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
        let earlier = self.survey.replace(self.survey.get().renewed(view));
        let growth_bound = self.budget.get().growth_bound(view, need.size);
        self.contention.update(|contention| contention.after_miss(view, need, growth_bound));
        Steering {
            zones_changed: earlier.keeps_medium_apart() != self.survey.get().keeps_medium_apart(),
            hits_skip_shared: self.contention.get().is_on(),
            pool_has_grown: zones::has_large_pages(view, need.zone),
            quick_limit: zones::is_all_on_small_pages(view, need).then_some(SMALL_POOL_QUICK_MAX),
        }
    }

    fn notice(&self, notice: Notice) {
        self.budget.update(|budget| match notice {
            Notice::NotServed => budget.without_last_request(),
            Notice::SegmentsReleased(bytes) => budget.after_releasing_segments(bytes),
            Notice::Trimmed => budget.after_trim(),
        });
    }
}
