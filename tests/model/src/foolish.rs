//! A policy that is wasteful and reckless, to show that the heap checks whatever a policy answers.
//!
//! It keeps all sizes on large pages, and takes any window. It offers every block as a donor and
//! for release, be it live, busy, a graph's or another stream's, and it plans with no look at the
//! room that it has.

use crate::host::OnHeap;
use fastrand::Rng;
use pagequilt::policy::{
    Allowance, Amount, BlockIx, Donors, Goal, IdlePages, Need, Origin, Plan, Policy, PoolIx, Scope,
    Window, ZoneKey,
};
use std::cell::RefCell;

type View<'a> = pagequilt::policy::View<'a, OnHeap>;

/// The most blocks that one answer has room for.
const BATCH: usize = 64;

pub(crate) struct Foolish(RefCell<Rng>);

impl Foolish {
    pub(crate) fn new() -> Self {
        Self(RefCell::new(Rng::with_seed(0)))
    }

    fn shuffled_blocks(&self, view: View<'_>) -> impl Iterator<Item = BlockIx> + use<> {
        let mut blocks: Vec<_> = view.blocks().collect();
        self.0.borrow_mut().shuffle(&mut blocks);
        blocks.into_iter()
    }
}

impl Policy<OnHeap> for Foolish {
    fn zone(&self, view: View<'_>, _: PoolIx, _: u64) -> ZoneKey {
        ZoneKey { class: 1, page_size: view.page_sizes()[1] }
    }

    fn window(&self, view: View<'_>, need: &Need, _: Goal) -> Option<Window> {
        self.shuffled_blocks(view).find_map(|block| Window::starting_with(view, block, need))
    }

    fn plan(&self, view: View<'_>, _: &Need, _: &Window, _: Allowance) -> Plan {
        let [small, _] = view.page_sizes();
        match self.0.borrow_mut().u8(..16) {
            0 => Plan::ReleaseFirst(Scope::All, u64::MAX),
            1 => Plan::Elsewhere(ZoneKey { class: 0, page_size: small }),
            2 => Plan::Elsewhere(ZoneKey { class: u32::MAX, page_size: small + 1 }),
            3..8 => Plan::Fill { moves: 0 },
            _ => Plan::Fill { moves: u64::MAX },
        }
    }

    /// Each block twice, too.
    fn donors(&self, view: View<'_>, _: &Need, _: u64, _: Origin) -> Donors {
        let once: Vec<_> = self.shuffled_blocks(view).take(BATCH / 2).collect();
        once.repeat(2).into_iter().collect()
    }

    fn idle_pages(&self, view: View<'_>, scope: Scope, _: Amount) -> IdlePages {
        // This is asked at every miss, and an answer would leave nothing cached to be reckless with.
        if scope == Scope::Outgrown {
            return IdlePages::new();
        }
        let sizes = [u64::MAX, view.page_sizes()[1] + 1];
        let blocks = self.shuffled_blocks(view).take(BATCH);
        blocks.map(|block| (block, sizes[self.0.borrow_mut().usize(..2)])).collect()
    }
}
