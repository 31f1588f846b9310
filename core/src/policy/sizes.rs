//! How many addresses to reserve, and which plain segment to take.

use crate::config::CrossStream;
use crate::heap::{Kind, PoolIx, View, ZoneKey, scale};
use crate::platform::Storage;
use crate::tuning::{
    ADDRESS_DIVISOR, FIRST_REGION, GIANT_SEGMENT, HOST_BOUND, PRIVATE_ADDRESSES, REGION_IN_POOLS,
    SEGMENT_STEP, SEGMENTS_PINNED, SHAREABLE_REGION_PAGES, SHARED_SEGMENT_MAX, SMALL_MAX,
    SMALLEST_REGION, STALE_BOUND,
};

/// The region to reserve for a request of `least` bytes in whole pages.
pub(crate) fn region_size<S: Storage>(
    view: View<'_, S>,
    pool: PoolIx,
    page_size: u64,
    least: u64,
) -> u64 {
    let (slot, settings) = (&view[pool], view.settings());
    let limit = settings.limit().min(settings.device_bytes()).min(slot.limit());
    // Even if it is shareable, the default pool holds a whole job, whose free blocks must merge.
    let is_private = pool != PoolIx::DEFAULT;
    let mut wanted = if slot.shareable() && is_private {
        SHAREABLE_REGION_PAGES * page_size
    } else if slot.pinned() {
        limit
    } else {
        limit.saturating_mul(STALE_BOUND)
    };
    if is_private || !slot.pinned() {
        // Where ranks must agree on offsets, other pools must not decide a region's size.
        let share = match settings.cross_stream() {
            _ if !is_private => FIRST_REGION,
            CrossStream::Never if slot.pinned() => 0,
            _ => {
                PRIVATE_ADDRESSES.saturating_sub(view.pools().private_addresses()) / ADDRESS_DIVISOR
            }
        };
        let room_to_grow = (slot.backed() + least).saturating_mul(REGION_IN_POOLS);
        wanted = wanted.min(share.max(room_to_grow).max(SMALLEST_REGION));
    }
    (wanted.min(settings.largest()) / page_size * page_size).max(least)
}

/// The total of host pages past which idle ones of another size go, before a spill of `bytes`
/// creates more.
pub(crate) fn host_bound<S: Storage>(view: View<'_, S>, bytes: u64) -> u64 {
    let peak = view.stats().peak_spilled().max(view.stats().spilled() + bytes);
    scale(peak, HOST_BOUND).min(view.settings().config().spill)
}

/// The plain segment to take for a block of `size`, and the smallest that would do.
pub(crate) fn segment_sizes<S: Storage>(view: View<'_, S>, size: u64) -> (u64, u64) {
    let least = size.next_multiple_of(SEGMENT_STEP);
    let shares = SMALL_MAX < size && size < SHARED_SEGMENT_MAX;
    (if shares { view.settings().config().large_segment_size.max(least) } else { least }, least)
}

/// Segments are kept apart as PyTorch's are, until the total shows that smaller blocks keep giant
/// ones from being used again or freed.
pub(crate) fn segment_zone<S: Storage>(view: View<'_, S>, pool: PoolIx, size: u64) -> ZoneKey {
    let (slot, settings) = (&view[pool], view.settings());
    let giants = ZoneKey { class: ZoneKey::GIANT, page_size: 0 };
    let are_pinned = || {
        let bound = SEGMENTS_PINNED.max(1.0 + settings.config().slack);
        view.giants_are_apart()
            || view.pools().find_zone(pool, giants).is_some_and(|zone| view[zone].regions() > 0)
            || view.stats().reserved() > scale(view.stats().peak_with(size), bound)
    };
    let adapts = pool == PoolIx::DEFAULT && slot.kind() == Kind::Plain && settings.adapts();
    let class = match size {
        ..=SMALL_MAX if slot.kind() != Kind::Arena && !slot.unsplit() => ZoneKey::SMALL,
        _ if size > GIANT_SEGMENT && adapts && are_pinned() => ZoneKey::GIANT,
        _ => ZoneKey::LARGE,
    };
    ZoneKey { class, page_size: 0 }
}
