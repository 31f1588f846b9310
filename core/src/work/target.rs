//! What a miss is for, and serving that from free blocks.

use super::Step;
use crate::books::{BlockIx, Heap, Kind, Need, PoolIx, RegionIx, StreamIx};
use crate::platform::Storage;
use crate::{Block, Error, GrowableId, Request, Result, Wait};

/// What memory is wanted for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Target<'a> {
    Request(&'a Request),
    /// A free block that any stream may take.
    Prewarm(u64),
    /// Pages behind a growable buffer, up to this length.
    Extend(GrowableId, u64),
}

impl<S: Storage> Heap<S> {
    pub(super) fn resolve_target(&mut self, target: Target<'_>) -> Result<Need> {
        match target {
            Target::Request(request) => self.resolve(request),
            Target::Prewarm(bytes) => {
                self.usable()?;
                self.need(bytes, StreamIx::NIL, PoolIx::DEFAULT)
            }
            Target::Extend(id, len) => self.extension(id, len),
        }
    }

    pub(super) fn complete(&mut self, target: Target<'_>, block: BlockIx, need: &Need) -> Step {
        match target {
            Target::Request(request) => {
                self.deliver(block, need.home, request.bytes, request.tag);
                self.blocks[block].set_sealed(request.sealed);
                return Step::Done(Some(self.handle(block)));
            }
            Target::Prewarm(_) => {
                self.tally.live.expect_use(self.peak_with(need.size));
                match need.kind {
                    Kind::Ordered => self.return_unused(block),
                    _ => self.unclaim(block),
                }
            }
            Target::Extend(id, _) => self.extend(RegionIx(id.slot), block, need),
        }
        Step::Done(None)
    }

    /// Serves the target from free blocks.
    pub(super) fn serve_cached(
        &mut self,
        target: Target<'_>,
        need: &Need,
        last_resort: bool,
    ) -> Result<Option<Step>> {
        if let Target::Extend(..) = target {
            return Ok((need.size == 0).then_some(Step::Done(None)));
        }
        if self.live_over_limit(need.size) > 0 {
            return Ok(None);
        }
        let found = match self.claim_cached(need)? {
            Some(block) => Some((block, *need)),
            None if last_resort => self.claim_from_other_zones(need)?,
            None => None,
        };
        Ok(found.map(|(block, need)| self.complete(target, block, &need)))
    }

    /// All that a request can get under the fast lock alone.
    pub(crate) fn serve_request(&mut self, request: &Request) -> Result<Option<Block>> {
        let need = self.resolve(request)?;
        let last_resort = request.wait == Wait::CachedOnly;
        // A miss gives the excess back.
        if self.excess_over_limit() > 0 && request.wait == Wait::Anything {
            return Ok(None);
        }
        match self.serve_cached(Target::Request(request), &need, last_resort)? {
            Some(Step::Done(block)) => Ok(block),
            _ if last_resort => Err(Error::WouldBlock),
            _ => Ok(None),
        }
    }
}
