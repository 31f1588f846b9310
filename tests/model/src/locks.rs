//! Locks for one thread that know when they are held, and can let "another thread" in.

use pagequilt::platform::Lock;
use std::cell::{Cell, RefCell};

/// No call on the model's small devices needs nearly this many spells under the fast lock.
const MOST_SPELLS: u32 = 2_000_000;

/// In place of a spell's number: the first one after a fence is recorded.
pub(crate) const AFTER_A_FENCE: u32 = u32::MAX;

pub(crate) type Intruder = Box<dyn FnOnce()>;

thread_local! {
    static FAST_HELD: Cell<bool> = const { Cell::new(false) };
    static SLOW_HELD: Cell<bool> = const { Cell::new(false) };
    static SPELLS: Cell<u32> = const { Cell::new(0) };
    static REACHED: Cell<bool> = const { Cell::new(false) };
    static INTRUDERS: RefCell<Vec<(u32, Intruder)>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn fast_is_held() -> bool {
    FAST_HELD.get()
}

pub(crate) fn slow_is_held() -> bool {
    SLOW_HELD.get()
}

/// Counts spells from zero again. Each intruder runs just before the spell with its number.
pub(crate) fn start_call(intruders: Vec<(u32, Intruder)>) {
    FAST_HELD.set(false);
    SLOW_HELD.set(false);
    SPELLS.set(0);
    INTRUDERS.set(intruders);
}

pub(crate) fn note_fence() {
    INTRUDERS.with_borrow_mut(|waiting| {
        waiting.iter_mut().filter(|(at, _)| *at == AFTER_A_FENCE).for_each(|(at, _)| *at = 0);
    });
}

/// Returns how many intruders never ran.
pub(crate) fn end_call() -> usize {
    INTRUDERS.take().len()
}

/// Whether the fast lock has been taken since this was last asked.
pub(crate) fn was_taken() -> bool {
    REACHED.take()
}

fn before_spell() {
    REACHED.set(true);
    let spell = SPELLS.replace(SPELLS.get() + 1);
    assert!(spell < MOST_SPELLS, "the call does not end");
    let due = INTRUDERS.with_borrow_mut(|waiting| {
        waiting.iter().position(|&(at, _)| at <= spell).map(|at| waiting.remove(at))
    });
    if let Some((_, intruder)) = due {
        let others = INTRUDERS.take();
        intruder();
        INTRUDERS.set(others);
    }
}

/// Taking it twice panics, where a real lock would hang.
pub(crate) struct Watched<T, const FAST: bool>(RefCell<T>);

impl<T, const FAST: bool> Lock<T> for Watched<T, FAST> {
    fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }

    fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        assert!(!fast_is_held(), "a lock was taken under the fast lock");
        if FAST {
            before_spell();
        }
        let held = if FAST { &FAST_HELD } else { &SLOW_HELD };
        held.set(true);
        let result = action(&mut self.0.borrow_mut());
        held.set(false);
        result
    }

    fn try_with<R>(&self, action: impl FnOnce(&mut T) -> R) -> Option<R> {
        let free = self.0.try_borrow_mut().is_ok();
        free.then(|| self.with(action))
    }
}
