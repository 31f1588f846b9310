//! Jobs that read every block, and so let go of the fast lock between their steps.

use super::Allocator;
use crate::heap::out_of_memory::Explanation;
use crate::heap::survey::Report;
use crate::heap::{BlockIx, Heap};
use crate::platform::{Lock, Platform};
use crate::tuning::{MOST_SETBACKS, SLOTS_PER_BLOCK, STEPS_AT_ONCE};
use crate::{Address, Error, Result, Wait};

/// Ends a survey, even if the caller's collection panics.
struct Surveying<'a, P: Platform>(&'a Allocator<P>);

impl<P: Platform> Drop for Surveying<'_, P> {
    fn drop(&mut self) {
        self.0.fast.with(|state| state.heap.end_survey());
    }
}

impl<P: Platform> Allocator<P> {
    /// Makes a report of one moment, and calls `deliver` after each step. A short one takes one hold.
    /// A long one takes the slow lock, so misses wait for it, but hits and frees do not.
    pub(super) fn survey<R: Report<P::Storage>, E>(
        &self,
        begin: impl Fn(&mut Heap<P::Storage>) -> Result<R, E>,
        mut deliver: impl FnMut(&mut R),
    ) -> Result<R, E> {
        let short = self.unmerged(|heap| {
            let mut report = begin(heap)?;
            if report.size(heap.view()) > u64::from(P::STEP * STEPS_AT_ONCE) {
                return Ok(None);
            }
            while !report.step(heap, P::STEP) {
                deliver(&mut report);
            }
            Ok(Some(report))
        })?;
        let mut report = match short {
            Some(report) => report,
            None => self.slow(|_| {
                let _surveying = Surveying(self);
                let mut report = self.fast.with(|state| {
                    state.heap.begin_survey();
                    begin(&mut state.heap)
                })?;
                while !self.fast.with(|state| report.step(&mut state.heap, P::STEP)) {
                    deliver(&mut report);
                    self.fast.make_way();
                }
                Ok(report)
            })?,
        };
        deliver(&mut report);
        Ok(report)
    }

    /// A survey that cannot fail, and has nothing to deliver before its end.
    pub(super) fn report<R: Report<P::Storage>>(
        &self,
        begin: impl Fn(&mut Heap<P::Storage>) -> R,
    ) -> R {
        let Ok(report) =
            self.survey(|heap| Ok::<_, core::convert::Infallible>(begin(heap)), |_| {});
        report
    }

    /// Finishes a report of a lack of memory, if [that was put off](crate::heap::out_of_memory::refuse).
    #[cold]
    #[inline(never)]
    pub(super) fn explain(&self, error: Error, wait: Wait) -> Error {
        let Error::OutOfMemory(report) = &error else { return error };
        let begin = |heap: &mut Heap<P::Storage>| Explanation::resume(heap, report);
        let explanation = match wait {
            _ if report.unfinished_in == 0 => return error,
            // The slow lock could put the thread to sleep.
            Wait::CachedOnly => self.unmerged(|heap| {
                let mut explanation = begin(heap);
                while !explanation.step(heap, u32::MAX) {}
                explanation
            }),
            _ => self.report(begin),
        };
        Error::OutOfMemory(explanation.report)
    }

    /// Gives `action` the block, in any state, that covers `address`. O(blocks), unless the
    /// index has it or it is in no region.
    pub(super) fn around<R>(
        &self,
        address: Address,
        mut action: impl FnMut(&mut Heap<P::Storage>, Option<BlockIx>) -> R,
    ) -> R {
        let (mut from, mut setbacks) = (1u32, 0);
        loop {
            let to = match setbacks {
                MOST_SETBACKS => u32::MAX,
                _ => from.saturating_add(P::STEP * SLOTS_PER_BLOCK),
            };
            let outcome = self.like_a_hit(|heap| {
                let arena = heap.arena();
                let indexed = arena.indexed(address.0);
                if indexed.is_none() && from == 1 && heap.pools().rules_out(address.0, to) {
                    return Some(action(heap, None));
                }
                let found = indexed.or_else(|| arena.around(address.0, from..to));
                let is_last = to >= arena.high_water();
                // A merge may have moved the address to a slot that was already passed.
                let was_missed = || {
                    from > 1
                        && heap
                            .pools()
                            .region_around(address.0)
                            .is_some_and(|it| heap[it].start() <= address.0)
                };
                if found.is_some() || (is_last && !was_missed()) {
                    return Some(action(heap, found));
                }
                from = if is_last { 1 } else { to };
                setbacks += u32::from(is_last);
                None
            });
            match outcome {
                Some(result) => return result,
                None => self.fast.make_way(),
            }
        }
    }

    /// Gives `action` the live block that was allocated at `address`. The first call builds the index.
    #[inline(always)]
    pub(super) fn at_address<R>(
        &self,
        address: Address,
        action: impl Fn(&mut Heap<P::Storage>, BlockIx) -> R,
    ) -> Result<R> {
        let checked = |heap: &mut Heap<P::Storage>, found| {
            heap.block_at(address, found).map(|block| action(heap, block))
        };
        let indexed = self.like_a_hit(|heap| {
            heap.arena().indexed(address.0).map(|block| checked(heap, Some(block)))
        });
        indexed.unwrap_or_else(|| {
            self.build_index();
            self.around(address, checked)
        })
    }

    #[cold]
    #[inline(never)]
    fn build_index(&self) {
        while !self.like_a_hit(|heap| heap.build_index(2 * P::STEP)) {
            self.fast.make_way();
        }
    }
}
