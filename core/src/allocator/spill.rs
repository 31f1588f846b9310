//! Spilling to host pages: the scope that forbids it, and the two ways back.

use super::Allocator;
use crate::backing::spill::{self, Served};
use crate::hal::Device;
use crate::heap::{self, BlockIx, Handover, StreamIx};
use crate::miss::{Miss, Shortage, Staging, Step, Target};
use crate::pages::unspill::{self, Cursor, SpilledPage};
use crate::platform::Platform;
use crate::policy::Amount;
use crate::{Address, Block, Error, Feature, PoolId, Result, Wait, upkeep};
use core::cell::Cell;

/// A scope in which [nothing spills](Allocator::forbid_spill), which ends when it is dropped.
#[derive(Debug)]
#[must_use = "the scope ends when this is dropped"]
pub struct NoSpillGuard<'a, P: Platform>(&'a Allocator<P>);

impl<P: Platform> Drop for NoSpillGuard<'_, P> {
    fn drop(&mut self) {
        // This fails only if the program has ended more scopes than it began.
        let _ = self.0.allow_spill();
    }
}

impl<P: Platform> Allocator<P> {
    /// Keeps every thread's requests from [spilling](crate::Config::spill), until a matching
    /// [`allow_spill`](Self::allow_spill). They fail at the limit instead, as a search for the
    /// largest batch needs.
    #[inline(never)]
    pub fn forbid_spill(&self) {
        self.unmerged(|heap| heap.spill_mut().forbid());
    }

    /// Ends one [`forbid_spill`](Self::forbid_spill).
    #[inline(never)]
    pub fn allow_spill(&self) -> Result<()> {
        self.unmerged(|heap| heap.spill_mut().allow())
    }

    /// [`forbid_spill`](Self::forbid_spill), until the guard is dropped.
    pub fn scoped_no_spill(&self) -> NoSpillGuard<'_, P> {
        self.forbid_spill();
        NoSpillGuard(self)
    }

    /// Brings [spilled](crate::Config::spill) blocks back to the device, at the same addresses, as
    /// far as there is room. Returns the bytes that are still on the host. If any were there, it
    /// first waits for the device.
    ///
    /// The caller promises that until it returns, no work that touches a spilled block is queued,
    /// and no peer touches one.
    ///
    /// No failure loses contents. But if the driver refuses to map a page, and refuses again, that
    /// page cannot be touched until another call of this has succeeded.
    ///
    #[doc = example!()]
    /// allocator.set_limit(config::Limit::Bytes(64 * MIB))?;
    /// allocator.reconfigure("spill:1GiB")?;
    /// let (passing, lasting) = (allocator.allocate(48 * MIB, stream)?, allocator.allocate(32 * MIB, stream)?);
    /// assert_eq!(allocator.stats().spilled_bytes.current, 16 * MIB);
    /// allocator.free(passing)?;
    /// assert_eq!(allocator.unspill()?, 0);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline(never)]
    pub fn unspill(&self) -> Result<u64> {
        self.heap(|heap| heap.usable())?;
        let spilled = || self.unmerged(|heap| heap.stats().spilled());
        if spilled() == 0 && !self.unmerged(|heap| heap.spill().is_unspilling()) {
            return Ok(0);
        }
        self.synchronize_device(StreamIx::NIL)?;
        self.slow(unspill::recover)?;
        self.slow(|slow| upkeep::catch_up(slow, StreamIx::NIL, Handover::Full))?;
        self.slow(unspill::begin)?;
        let mut cursor = Cursor::default();
        while self.bring_back_next(&mut cursor)? {}
        self.slow(|slow| upkeep::catch_up(slow, StreamIx::NIL, Handover::Ownerless))?;
        Ok(spilled())
    }

    /// Returns whether to go on. If not, or after an error, the unspill has been ended.
    fn bring_back_next(&self, cursor: &mut Cursor) -> Result<bool> {
        let page = self.slow(|slow| cursor.advance(slow));
        let copy = page.map_or(Ok(None), |page| self.copy_to_device(page));
        self.slow(|slow| {
            let goes_on = match (page, copy) {
                (Some(page), Ok(Some((staging, Ok(()))))) => {
                    unspill::replace(slow, page, staging).map(|()| true)
                }
                (_, Ok(Some((staging, Err(error))))) => {
                    slow.state.unfinished_copy = Some(staging);
                    Err(error)
                }
                (page, copy) => copy.map(|_| page.is_some()),
            };
            if goes_on != Ok(true) {
                unspill::end(slow);
            }
            goes_on
        })
    }

    /// Returns a claimed device page, and whether the copy to it is known to have ended. `None` if
    /// there is no room for one.
    fn copy_to_device(&self, page: SpilledPage) -> Result<Option<(BlockIx, Result<()>)>> {
        let transfer = self.device().transfer().ok_or(Error::Unsupported(Feature::Transfer))?;
        let stream = self.slow(|slow| slow.service_stream())?;
        let Some(copy) = self.claim_page_beside(page)? else { return Ok(None) };
        let to = Address(self.unmerged(|heap| heap[copy].address()));
        let queued = self.checked(transfer.copy(stream, Address(page.address), to, page.bytes));
        Ok(Some((copy, queued.and_then(|()| self.wait_for_copies(stream)))))
    }

    fn claim_page_beside(&self, page: SpilledPage) -> Result<Option<BlockIx>> {
        let staging = Staging { zone: page.zone, block: Cell::default() };
        let mut miss = Miss::new(Target::Staging(&staging), Wait::Anything);
        loop {
            match self.slow(|slow| miss.advance(slow))? {
                Step::Done(_) => return Ok(Some(staging.block.get())),
                Step::Short(Shortage { scope, bytes, .. })
                    if self.return_segments(scope, Amount::AtLeast(bytes))? == 0 =>
                {
                    return Ok(None);
                }
                _ => {}
            }
        }
    }

    /// The last step of a request at the limit. `None` if it may not spill, or does not fit even so.
    pub(super) fn spill(&self, miss: &mut Miss<'_>) -> Result<Option<Block>> {
        if self.unmerged(|heap| heap.settings().config().spill == 0) {
            return Ok(None);
        }
        // Idle pages can move to the block only once those over a lowered limit have gone.
        let _ = self.return_excess();
        let outcome = self.slow(|slow| miss.spill(slow));
        // Only a spill starts the clock by which idle pages go, so a first try leaves none.
        if !matches!(outcome, Ok(Some(Served::Spilled(_))))
            && !self.unmerged(|heap| heap::spill::watches_clock(heap.view()))
        {
            let _ = self.slow(spill::release_unused);
        }
        Ok(match outcome? {
            Some(Served::Spilled(block)) => {
                let now = self.platform.now();
                if self.unmerged(|heap| heap.spill_mut().note(now)) {
                    self.platform.first_spill(block.size());
                }
                Some(block)
            }
            Some(Served::OnDevice(block)) => Some(block),
            None => None,
        })
    }

    /// Takes apart the spilled blocks that a pool has freed, which a pause would save and a resume
    /// would need pages for.
    pub(super) fn take_back_spilled(&self, pool: PoolId) -> Result<()> {
        let may_have_some = self.heap(|heap| {
            let pool = &heap[heap.usable().and(heap.pools().find(pool))?];
            Ok::<_, Error>(pool.spilled() > 0 && !pool.is_paused())
        });
        if may_have_some == Ok(true) {
            self.synchronize_device(StreamIx::NIL)?;
            self.slow(|slow| upkeep::catch_up(slow, StreamIx::NIL, Handover::Full))?;
        }
        Ok(())
    }

    /// Gives idle host pages back if nothing has spilled for long.
    #[cold]
    pub(super) fn release_long_idle_host_pages(&self) {
        let Some(now) = self.platform.now() else { return };
        if self.unmerged(|heap| heap.spill_mut().take_turn_to_release(now)) {
            self.release_idle_host_pages();
        }
    }

    /// What fails waits for next time.
    pub(super) fn release_idle_host_pages(&self) {
        let _ = self.slow(|slow| {
            upkeep::take_in(slow, StreamIx::NIL, Handover::Ownerless)?;
            spill::release_unused(slow)
        });
    }
}
