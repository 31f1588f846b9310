//! The steps of a miss that must hold no lock: host waits and the embedder's functions. The wait
//! may be for a collective that needs another thread's miss. After each, the miss starts again.

use super::Allocator;
use crate::books::Handover;
use crate::hal::{Device, ErrorKind};
use crate::platform::Platform;
use crate::work::{Attempt, CustomSegment, Lack, Shortage, Step, Target};
use crate::{Block, Error, Result, Wait};

/// Other threads can take what a wait has freed, so the waits are repeated; but not for ever.
const MOST_ROUNDS: u32 = 64;

/// A hook that keeps claiming success, and frees nothing, must not hang the request.
const MOST_HOOK_CALLS: u32 = 1024;

/// How far up the ladder a request is.
#[derive(Debug, Default)]
struct Climb {
    next_laggard: u32,
    /// Whether this round has waited for any stream.
    waited: bool,
    rounds: u32,
    /// Since the hook last made progress.
    hook_calls: u32,
    /// The least that has been live, active, reserved and taken of the device before a hook call.
    lowest: Option<[u64; 4]>,
}

impl<P: Platform> Allocator<P> {
    #[inline(never)]
    pub(super) fn obtain(&self, target: Target<'_>, wait: Wait) -> Result<Option<Block>> {
        let outcome = self.climb(target, wait);
        if wait == Wait::Anything {
            // What cannot go now goes at a later miss or poll.
            let _ = self.return_excess();
        }
        outcome
    }

    fn climb(&self, target: Target<'_>, wait: Wait) -> Result<Option<Block>> {
        let (mut attempt, mut climb) = (Attempt::new(wait), Climb::default());
        loop {
            let step = self.work(|work| work.advance(target, &mut attempt));
            if let Some((unwanted, at)) = attempt.custom.take() {
                self.platform.free_custom(unwanted.key, at, unwanted.bytes);
            }
            match step? {
                Step::Done(block) => return Ok(block),
                Step::TakeSegment(segment) => self.take_segment(segment, &mut attempt)?,
                Step::Collect(scope, bytes) if wait == Wait::Anything => {
                    let released = self.release(scope, bytes, false).unwrap_or(0);
                    self.heap(|heap| heap.policy.released_early += released);
                }
                Step::Collect(..) => {}
                Step::Synchronize => self.synchronize_for_request()?,
                Step::Short(_) if wait < Wait::Anything => return Err(Error::WouldBlock),
                Step::Short(shortage) => {
                    if !self.relieve(&shortage, &mut climb)? {
                        return Err(self.refusal(&shortage, attempt.device_full));
                    }
                    attempt.restart();
                }
            }
        }
    }

    pub(super) fn synchronize_for_request(&self) -> Result<()> {
        if self.synchronize_if_needed()? {
            self.heap(|heap| heap.tally.counts.host_waits += 1);
        }
        Ok(())
    }

    fn take_segment(&self, segment: CustomSegment, attempt: &mut Attempt) -> Result<()> {
        match self.platform.allocate_custom(segment.key, segment.bytes, segment.stream) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                attempt.note_refusal(self.heap(|heap| heap.tally.reserved()), segment.bytes);
            }
            answer => attempt.custom = Some((segment, self.heed(answer)?)),
        }
        Ok(())
    }

    /// Takes the next step that might end a shortage. Returns false when none is left.
    fn relieve(&self, shortage: &Shortage, climb: &mut Climb) -> Result<bool> {
        if self.return_segments(shortage.scope, shortage.bytes, false)? > 0 {
            return Ok(true);
        }
        if climb.next_laggard != u32::MAX {
            if self.wait_for_next(shortage.stream, &mut climb.next_laggard)? {
                self.heap(|heap| heap.tally.counts.host_waits += 1);
                climb.waited = true;
                return Ok(true);
            }
            self.synchronize_for_request()?;
            self.work(|work| work.catch_up(shortage.stream, Handover::Full))?;
            climb.rounds += 1;
            let again = core::mem::take(&mut climb.waited) && climb.rounds < MOST_ROUNDS;
            climb.next_laggard = if again { 0 } else { u32::MAX };
            return Ok(true);
        }
        // Memory that another thread is giving back, or has since the shortage, may be enough.
        while !self.platform.is_releasing_segment() && self.heap(|heap| heap.segments_leaving > 0) {
            self.platform.relax();
        }
        if self.heap(|heap| heap.tally.reserved() < shortage.reserved) {
            return Ok(true);
        }
        let now = self.usage(climb.hook_calls > 0);
        let before = climb.lowest.unwrap_or(now);
        let lowest = core::array::from_fn(|at| now[at].min(before[at]));
        let hook_calls = if lowest == before { climb.hook_calls + 1 } else { 1 };
        *climb = Climb { hook_calls, lowest: Some(lowest), ..Climb::default() };
        Ok(climb.hook_calls <= MOST_HOOK_CALLS && self.platform.reclaim(self, shortage.requested))
    }

    /// What a hook can lower. It may free another allocator's memory, which only the device shows.
    fn usage(&self, ask_device: bool) -> [u64; 4] {
        let free = if ask_device { self.device().free_bytes().unwrap_or(0) } else { 0 };
        self.heap(|heap| {
            let (live, pending) = (heap.tally.live.in_use(), heap.tally.live.pending_bytes());
            [live, live + pending, heap.tally.reserved(), u64::MAX - free]
        })
    }

    fn refusal(&self, shortage: &Shortage, device_full: bool) -> Error {
        let Shortage { requested, stream, pool, .. } = *shortage;
        match shortage.lack {
            Some(Lack::Slots(table)) => Error::TableFull(table),
            Some(Lack::Addresses(error)) => Error::Driver(error),
            None => self.heap(|heap| heap.out_of_memory(requested, stream, pool, device_full)),
        }
    }
}
