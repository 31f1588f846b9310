//! Happens-before, as vector clocks.

use smallvec::SmallVec;

/// A stream's place in the world, and in every clock.
pub(crate) type Slot = usize;

/// One operation.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stamp {
    pub(crate) slot: Slot,
    /// Rises along a stream. Every clock covers ticket 0.
    pub(crate) ticket: u64,
}

/// For each stream, the last of its operations that is known to have ended.
#[derive(Clone, Default)]
pub(crate) struct Clock(Vec<u64>);

impl Clock {
    pub(crate) fn covers(&self, stamp: Stamp) -> bool {
        stamp.ticket <= self.0.get(stamp.slot).copied().unwrap_or(0)
    }

    pub(crate) fn tick(&mut self, stamp: Stamp) {
        self.grow(stamp.slot + 1);
        self.0[stamp.slot] = stamp.ticket;
    }

    pub(crate) fn join(&mut self, other: &Self) {
        self.grow(other.0.len());
        for (own, other) in self.0.iter_mut().zip(&other.0) {
            *own = (*own).max(*other);
        }
    }

    fn grow(&mut self, slots: usize) {
        if self.0.len() < slots {
            self.0.resize(slots, 0);
        }
    }
}

/// Each stream's latest use of something.
#[derive(Clone, Default)]
pub(crate) struct Uses(SmallVec<[Stamp; 1]>);

impl Uses {
    /// Uses that `settled` covers may be forgotten.
    pub(crate) fn add(&mut self, stamp: Stamp, settled: &Clock) {
        match self.0.iter_mut().find(|used| used.slot == stamp.slot) {
            Some(used) => used.ticket = used.ticket.max(stamp.ticket),
            None => {
                self.0.retain(|used| !settled.covers(*used));
                self.0.push(stamp);
            }
        }
    }

    pub(crate) fn outside(&self, clock: &Clock) -> impl Iterator<Item = Stamp> {
        self.0.iter().copied().filter(|&used| !clock.covers(used))
    }
}
