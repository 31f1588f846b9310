//! Counts of live and pending blocks, with exact peaks, at a few instructions a hit.
//!
//! One allocation can pass a dozen peaks. A level keeps, for each amount, only the room left under
//! the lowest of its peaks, so a hit subtracts and looks at a sign. The peaks are raised when the
//! room runs out.

use crate::inspect::{BySize, Gauge};
use crate::tuning::SMALL_MAX;

pub(super) const BLOCKS: usize = 0;
pub(super) const BYTES: usize = 1;
pub(super) const REQUESTED: usize = 2;
type Amounts = [u64; 3];

/// The blocks of one size class, or of both.
#[derive(Clone, Copy, Debug, Default)]
struct Level {
    /// Negative, as a signed number, once a peak has been passed.
    room: Amounts,
    /// The live amounts plus the room.
    ceiling: Amounts,
    pending: Amounts,
    peak: Amounts,
    /// The peak of live plus pending.
    active_peak: Amounts,
}

impl Level {
    #[inline(always)]
    fn live(&self, at: usize) -> u64 {
        self.ceiling[at].wrapping_sub(self.room[at])
    }

    /// Returns a number that is negative if any room has run out.
    #[inline(always)]
    fn take(&mut self, amounts: Amounts) -> i64 {
        self.room = core::array::from_fn(|at| self.room[at].wrapping_sub(amounts[at]));
        (self.room[BLOCKS] | self.room[BYTES] | self.room[REQUESTED]) as i64
    }

    #[inline(always)]
    fn raise_peaks(&mut self, at: usize) {
        let live = self.live(at);
        self.peak[at] = self.peak[at].max(live);
        self.active_peak[at] = self.active_peak[at].max(live + self.pending[at]);
        self.set_ceiling(at, self.peak[at].min(self.active_peak[at] - self.pending[at]));
    }

    #[inline(always)]
    fn set_ceiling(&mut self, at: usize, ceiling: u64) {
        (self.room[at], self.ceiling[at]) = (ceiling - self.live(at), ceiling);
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Class {
    level: Level,
    /// Since the totals were reset.
    freed: Amounts,
    live_when_reset: Amounts,
    pending_when_reset: Amounts,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Live {
    /// Small blocks, and large ones.
    classes: [Class; 2],
    all: Level,
    /// The peak of live bytes that the policy goes by, which users' resets leave alone.
    highest_use: u64,
}

#[inline(always)]
fn class_of(size: u64) -> usize {
    usize::from(size > SMALL_MAX)
}

#[inline(always)]
fn add(to: &mut Amounts, amounts: Amounts) {
    *to = core::array::from_fn(|at| to[at].wrapping_add(amounts[at]));
}

impl Live {
    #[inline(always)]
    pub(super) fn allocate(&mut self, size: u64, requested: u64) {
        let amounts = [1, size, requested];
        if self.classes[class_of(size)].level.take(amounts) | self.all.take(amounts) < 0 {
            self.raise_peaks(class_of(size));
        }
    }

    #[inline(always)]
    pub(super) fn free(&mut self, size: u64, requested: u64) {
        let (class, amounts) = (&mut self.classes[class_of(size)], [1, size, requested]);
        add(&mut class.level.room, amounts);
        add(&mut class.freed, amounts);
        add(&mut self.all.room, amounts);
    }

    /// A live block that was freed and allocated again so many times changes only the totals.
    pub(super) fn reuse(&mut self, size: u64, requested: u64, times: u64) {
        let amounts = [1, size, requested].map(|amount| amount.wrapping_mul(times));
        add(&mut self.classes[class_of(size)].freed, amounts);
    }

    #[cold]
    #[inline(never)]
    fn raise_peaks(&mut self, class: usize) {
        for at in [BLOCKS, BYTES, REQUESTED] {
            self.classes[class].level.raise_peaks(at);
            self.all.raise_peaks(at);
        }
        self.highest_use = self.highest_use.max(self.in_use());
        self.all.set_ceiling(BYTES, self.all.ceiling[BYTES].min(self.highest_use));
    }

    pub(super) fn start_pending(&mut self, size: u64) {
        let mut lowered = false;
        for level in [&mut self.classes[class_of(size)].level, &mut self.all] {
            add(&mut level.pending, [1, size, 0]);
            lowered |= [BLOCKS, BYTES]
                .iter()
                .any(|&at| level.ceiling[at] + level.pending[at] > level.active_peak[at]);
        }
        if lowered {
            self.raise_peaks(class_of(size));
        }
    }

    /// The block that just went pending was never allocated, so it is carried in like an old one.
    pub(super) fn adopt_pending(&mut self, size: u64) {
        add(&mut self.classes[class_of(size)].pending_when_reset, [1, size, 0]);
    }

    /// Leaves the ceilings lower than they could be, which costs one needless raising at most.
    pub(super) fn end_pending(&mut self, size: u64) {
        for level in [&mut self.classes[class_of(size)].level, &mut self.all] {
            level.pending[BLOCKS] -= 1;
            level.pending[BYTES] -= size;
        }
    }

    pub(super) fn pending_blocks(&self) -> u64 {
        self.all.pending[BLOCKS]
    }

    pub(super) fn pending_bytes(&self) -> u64 {
        self.all.pending[BYTES]
    }

    pub(super) fn blocks_in_use(&self) -> u64 {
        self.all.live(BLOCKS)
    }

    pub(super) fn in_use(&self) -> u64 {
        self.all.live(BYTES)
    }

    pub(super) fn highest_use(&self) -> u64 {
        self.highest_use
    }

    /// Replaces the peak that the policy goes by. It never falls below what is in use.
    pub(super) fn expect_use(&mut self, bytes: u64) {
        self.highest_use = bytes;
        self.raise_peaks(0);
    }

    pub(super) fn reset_peaks(&mut self) {
        let [small, large] = &mut self.classes;
        for level in [&mut small.level, &mut large.level, &mut self.all] {
            (level.peak, level.active_peak) = Default::default();
        }
        (0..self.classes.len()).for_each(|class| self.raise_peaks(class));
    }

    pub(super) fn reset_totals(&mut self) {
        for class in &mut self.classes {
            class.freed = Amounts::default();
            class.live_when_reset = core::array::from_fn(|at| class.level.live(at));
            class.pending_when_reset = class.level.pending;
        }
    }

    pub(super) fn of_live(&self, at: usize) -> BySize {
        self.by_size(at, false)
    }

    pub(super) fn of_live_and_pending(&self, at: usize) -> BySize {
        self.by_size(at, true)
    }

    fn by_size(&self, at: usize, with_pending: bool) -> BySize {
        let extra = |pending: &Amounts| if with_pending { pending[at] } else { 0 };
        let gauge = |level: &Level, allocated: u64, carried: u64| {
            let current = level.live(at) + extra(&level.pending);
            let peak = if with_pending { level.active_peak[at] } else { level.peak[at] };
            let freed = allocated.wrapping_add(carried).wrapping_sub(current);
            Gauge { current, peak, allocated, freed }
        };
        let [small, large] = self.classes.each_ref().map(|class| {
            let before = class.live_when_reset[at];
            let allocated = class.freed[at].wrapping_add(class.level.live(at)).wrapping_sub(before);
            (allocated, before + extra(&class.pending_when_reset))
        });
        BySize {
            all: gauge(&self.all, small.0.wrapping_add(large.0), small.1 + large.1),
            small: gauge(&self.classes[0].level, small.0, small.1),
            large: gauge(&self.classes[1].level, large.0, large.1),
        }
    }
}
