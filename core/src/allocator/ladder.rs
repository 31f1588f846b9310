//! The steps of a miss that must hold no lock: host waits and the embedder's functions. The wait
//! may be for a collective that needs another thread's miss. After each, the miss starts again.

use super::Allocator;
use crate::books::Handover;
use crate::hal::ErrorKind;
use crate::platform::Platform;
use crate::work::{Attempt, CustomSegment, Lack, Shortage, Step, Target};
use crate::{Block, Error, Result, Wait};

/// Other threads can take what a wait has freed, so the waits are repeated; but not for ever.
const MOST_ROUNDS: u32 = 64;

/// A hook that keeps claiming success must not hang the request.
const MOST_HOOK_CALLS: u32 = 1024;

/// How far up the ladder a request is.
#[derive(Debug, Default)]
struct Climb {
    next_laggard: u32,
    /// Whether this round has waited for any stream.
    waited: bool,
    rounds: u32,
    hook_calls: u32,
}

impl<P: Platform> Allocator<P> {
    #[inline(never)]
    pub(super) fn obtain(&self, target: Target<'_>, wait: Wait) -> Result<Option<Block>> {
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
        while self.heap(|heap| heap.segments_leaving > 0) {
            self.platform.relax();
        }
        if self.heap(|heap| heap.tally.reserved() < shortage.reserved) {
            return Ok(true);
        }
        *climb = Climb { hook_calls: climb.hook_calls + 1, ..Climb::default() };
        Ok(climb.hook_calls <= MOST_HOOK_CALLS && self.platform.reclaim(self, shortage.requested))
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
