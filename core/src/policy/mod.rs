//! The policy: which zone serves a request, where a miss goes, and which pages move or go back.
//!
//! A policy only chooses. It reads a [`View`] and answers with a plan, which the heap checks before
//! it carries it out, so a bad one can waste memory or time but never corrupt either. It runs under
//! the fast lock. None of this is a stable interface: it is public so that tests can replace it.

mod budget;
mod contention;
mod packing;
mod placement;
mod reclaim;
mod repeats;
mod sizes;
mod standard;
mod stranding;
mod zones;

pub use crate::heap::claim::{Donors, Origin};
pub use crate::heap::{BlockIx, Handover, ListIx, Need, PoolIx, RegionIx, StreamIx};
pub use crate::heap::{View, Window, ZoneIx, ZoneKey};
pub(crate) use packing::packed_block;
pub use placement::Goal;
pub use reclaim::{Amount, IdlePages, Scope};
pub(crate) use reclaim::{idle_region, idle_segment};
pub(crate) use sizes::{host_bound, region_size, segment_sizes, segment_zone};
pub(crate) use standard::Standard;

use crate::platform::Storage;

/// What a plan may count on.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    /// The bytes that may be taken from the device.
    pub room: u64,
    pub may_move: bool,
    /// Each of these plans is made once for a request, so that no policy can hold it up for ever.
    pub may_release_first: bool,
    pub may_go_elsewhere: bool,
    /// The window is not the policy's choice: it extends a buffer, or is a dedicated page.
    pub is_fixed: bool,
}

/// What to do about a window.
#[derive(Clone, Copy, Debug)]
pub enum Plan {
    /// Fill its holes with up to this many idle pages, and create the rest.
    Fill { moves: u64 },
    /// It would take this many more bytes than there is room for.
    Short(u64),
    /// Release so many bytes of idle pages, and plan again.
    ReleaseFirst(Scope, u64),
    /// Another zone should serve the request.
    Elsewhere(ZoneKey),
}

/// What the policy wants changed before a miss maps pages.
#[derive(Clone, Copy, Debug, Default)]
pub struct Steering {
    /// [`Policy::zone`] may answer differently now, so hits must ask it again.
    pub zones_changed: bool,
    /// Hits must leave shared blocks alone, so that [`Policy::prefers_own_pages`] is asked.
    pub hits_skip_shared: bool,
    /// In the request's pool, freed blocks over this size merge at once. `None` is the usual size.
    pub quick_limit: Option<u64>,
}

/// Something that a policy may want to remember.
#[derive(Clone, Copy, Debug)]
pub enum Notice {
    /// The miss that was last [steered](Policy::steer) mapped nothing.
    NotServed,
    /// Plain segments of this many bytes went back short of the limit.
    SegmentsReleased(u64),
    /// Idle pages of `bytes` went back, as planned for a request on large pages or on small ones.
    PagesReplaced { bytes: u64, by_large: bool },
    /// The user has trimmed, so what went before no longer shows what the job needs.
    Trimmed,
}

/// Its methods take `&self` so that it can be lent as `dyn`. State goes in a `Cell`.
pub trait Policy<S: Storage> {
    /// The zone of a paged pool that serves `size`. Hits keep using the answer for all sizes up to
    /// the same power of two.
    fn zone(&self, view: View<'_, S>, pool: PoolIx, size: u64) -> ZoneKey;

    /// Where a request goes that no free block serves. With `None`, more addresses are reserved.
    fn window(&self, view: View<'_, S>, need: &Need, goal: Goal) -> Option<Window>;

    fn plan(&self, view: View<'_, S>, need: &Need, window: &Window, allowance: Allowance) -> Plan;

    /// Free blocks with about `pages` idle pages, to move into the window that was just claimed.
    fn donors(&self, view: View<'_, S>, need: &Need, pages: u64, origin: Origin) -> Donors;

    /// Idle pages to release. It is asked again until it has no more, or `amount` has gone.
    fn idle_pages(&self, view: View<'_, S>, scope: Scope, amount: Amount) -> IdlePages {
        reclaim::idle_pages(view, scope, amount)
    }

    /// Whether a request should use its stream's idle pages before any shared block.
    fn prefers_own_pages(&self, _view: View<'_, S>, _need: &Need) -> bool {
        false
    }

    /// Whose finished blocks a miss takes in before it grows by up to `room`; `None` if it need
    /// not ask the streams at all.
    fn handover(&self, _view: View<'_, S>, need: &Need, _room: u64) -> Option<Handover> {
        Some(Handover::Except(need.stream))
    }

    /// How many bytes of its pool's idle segments should go before a request takes another.
    fn excess_segments(&self, _view: View<'_, S>, _need: &Need) -> u64 {
        0
    }

    /// The total up to which the allocator grows rather than make one stream wait for another.
    fn growth_without_waiting(&self, _view: View<'_, S>, _need: &Need) -> u64 {
        0
    }

    /// Called each time a paged pool tries to grow, which one miss may do several times.
    fn steer(&self, _view: View<'_, S>, _need: &Need) -> Steering {
        Steering::default()
    }

    fn notice(&self, _notice: Notice) {}
}
