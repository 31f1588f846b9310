//! What a miss is for: checking it, serving it from free blocks, and handing over what was claimed.

use crate::heap::out_of_memory::{Refusal, refuse};
use crate::heap::{BlockIx, Heap, Kind, Need, PoolIx, RegionIx, StreamIx, View, ZoneIx, ZoneKey};
use crate::heap::{claim, growable, hits, need, returns, spill};
use crate::platform::Storage;
use crate::policy::{self, Policy};
use crate::{Block, Error, GIB, GrowableId, Request, Result, TableName, Wait};
use core::cell::Cell;

/// What memory is wanted for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Target<'a> {
    Request(&'a Request),
    /// A free block that any stream may take.
    Prewarm(u64),
    /// Pages behind a growable buffer, up to this length.
    Extend(GrowableId, u64),
    Staging(&'a Staging),
}

/// One device page of a zone, to take a host page's place. It stays claimed.
#[derive(Debug)]
pub(crate) struct Staging {
    pub(crate) zone: ZoneIx,
    pub(crate) block: Cell<BlockIx>,
}

/// A target that has its memory. Only a request gets a block.
#[derive(Debug)]
pub(crate) struct Served(pub(crate) Option<Block>);

/// Which free blocks are looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Search {
    OwnZone,
    /// A last resort: also those that were set aside for requests of another size.
    EveryZone,
}

impl Target<'_> {
    pub(super) fn resolve<S: Storage>(
        self,
        heap: &mut Heap<S>,
        policy: &dyn Policy<S>,
    ) -> Result<Need> {
        heap.usable()?;
        match self {
            Self::Request(request) => resolve_request(heap, policy, request),
            Self::Prewarm(bytes) => place(heap, policy, bytes, StreamIx::NIL, PoolIx::DEFAULT, 0),
            Self::Extend(id, len) => growable::extension(heap, id, len),
            Self::Staging(staging) => {
                let zone = heap[staging.zone];
                let need =
                    Need::open(heap, zone.page_size(), StreamIx::NIL, zone.pool(), zone.key())?;
                Ok(Need { alignment: zone.page_size(), ..need })
            }
        }
    }

    pub(super) fn complete<S: Storage>(
        self,
        heap: &mut Heap<S>,
        block: BlockIx,
        need: &Need,
    ) -> Served {
        match self {
            Self::Request(request) => return Served(Some(heap.serve(request, block, need.home))),
            Self::Prewarm(_) => {
                let peak = heap.stats().peak_with(need.size);
                heap.stats_mut().set_peak_in_use(peak);
                match need.kind {
                    Kind::Ordered => returns::return_unused(heap, block),
                    _ => claim::unclaim(heap, block),
                }
            }
            Self::Extend(id, _) => growable::extend(heap, RegionIx(id.slot), block, need),
            Self::Staging(staging) => staging.block.set(block),
        }
        Served(None)
    }

    pub(super) fn serve_cached<S: Storage>(
        self,
        heap: &mut Heap<S>,
        need: &Need,
        search: Search,
    ) -> Result<Option<Served>> {
        if let Self::Extend(..) = self {
            return Ok((need.size == 0).then_some(Served(None)));
        }
        if need.size > heap.view().room_under_lowered_limit() {
            return Ok(None);
        }
        let packed = policy::packed_block(heap.view(), need);
        let found = match need::claim_preferring(heap, need, packed)? {
            Some(block) => Some((block, *need)),
            None if search == Search::EveryZone && !matches!(self, Self::Staging(_)) => {
                need::claim_from_other_zones(heap, need)?
            }
            None => None,
        };
        Ok(found.map(|(block, need)| self.complete(heap, block, &need)))
    }
}

/// All that a request can get under the fast lock alone.
pub(crate) fn serve_from_cache<S: Storage>(
    heap: &mut Heap<S>,
    policy: &dyn Policy<S>,
    request: &Request,
) -> Result<Option<Block>> {
    let target = Target::Request(request);
    let need = target.resolve(heap, policy)?;
    // A miss gives back what is over a lowered limit.
    if heap.excess_over_limit() > 0 && request.wait == Wait::Anything {
        return Ok(None);
    }
    let search = if request.wait == Wait::CachedOnly { Search::EveryZone } else { Search::OwnZone };
    match target.serve_cached(heap, &need, search)? {
        Some(Served(block)) => Ok(block),
        None if request.wait == Wait::CachedOnly => Err(Error::WouldBlock),
        None => Ok(None),
    }
}

fn resolve_request<S: Storage>(
    heap: &mut Heap<S>,
    policy: &dyn Policy<S>,
    request: &Request,
) -> Result<Need> {
    let stream = heap.timeline().find(request.stream)?;
    if !request.alignment.is_power_of_two() || request.alignment > GIB {
        return Err(Error::BadAlignment(request.alignment));
    }
    let routed = heap.pools().routed(request.stream);
    let pool = request.pool.map_or(Ok(routed), |pool| heap.pools().find(pool))?;
    let on_host = match heap.settings().config().spill {
        bytes @ 1.. if spill::obstacle(heap.view(), request, pool).is_none() => bytes,
        _ => 0,
    };
    let mut need = place(heap, policy, request.bytes, stream, pool, on_host)
        .map_err(|error| spill::explain(heap.view(), request, pool, false, error))?;
    need.alignment = need.alignment.max(request.alignment);
    need.own_only = request.wait == Wait::Anything && policy.prefers_own_pages(heap.view(), &need);
    hits::allow(heap, &need, request);
    Ok(need)
}

/// Checks a size, rounds it, and gives it a zone of the pool. Up to `on_host` bytes may spill.
fn place<S: Storage>(
    heap: &mut Heap<S>,
    policy: &dyn Policy<S>,
    bytes: u64,
    stream: StreamIx,
    pool: PoolIx,
    on_host: u64,
) -> Result<Need> {
    heap.pools().require_active(pool)?;
    let settings = heap.settings();
    let most = settings.limit().min(settings.device_bytes()).saturating_add(on_host);
    if bytes > most.min(heap[pool].limit()) {
        return Err(refuse(heap, Refusal { requested: bytes, stream, pool, device_full: false }));
    }
    if bytes > settings.largest() {
        return Err(Error::TableFull(TableName::SizeClasses));
    }
    let size = settings.round(bytes);
    let key = zone_for(heap.view(), policy, pool, size)?;
    if key.class == ZoneKey::GIANT {
        heap.set_giants_are_apart(true);
    }
    Need::open(heap, size, stream, pool, key)
}

fn zone_for<S: Storage>(
    view: View<'_, S>,
    policy: &dyn Policy<S>,
    pool: PoolIx,
    size: u64,
) -> Result<ZoneKey> {
    let slot = &view[pool];
    if slot.kind() == Kind::Paged {
        let key = policy.zone(view, pool, size);
        return if view.is_sound(key) { Ok(key) } else { Err(Error::BadAlignment(key.page_size)) };
    }
    Ok(policy::segment_zone(view, pool, size))
}
