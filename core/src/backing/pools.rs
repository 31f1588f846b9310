//! The backing that a new pool gets, from what was asked for and what the device can do.

use crate::config::Backing;
use crate::hal::Device;
use crate::heap::{Heap, Kind, PoolIx, lifetimes};
use crate::platform::Storage;
use crate::{Error, Feature, PoolOptions, Result};

/// Whether the device offers the trait that stands for a feature.
pub(crate) fn has_trait(device: &impl Device, feature: Feature) -> bool {
    match feature {
        Feature::VirtualMemory => device.virtual_memory().is_some(),
        Feature::PlainMemory => device.plain_memory().is_some(),
        Feature::OrderedMemory => device.ordered_memory().is_some(),
        Feature::Transfer => device.transfer().is_some(),
        Feature::HostMemory => device.host_memory().is_some(),
        Feature::Sharing => device.sharing().is_some(),
        Feature::Signals => device.signals().is_some(),
        _ => false,
    }
}

pub(crate) fn create_default<S: Storage>(
    heap: &mut Heap<S>,
    device: &impl Device,
) -> Result<PoolIx> {
    let config = heap.settings().config();
    let options = PoolOptions::default().backing(config.backing);
    let options = if config.shareable { options.shareable() } else { options };
    match config.guard {
        true => create_as(heap, device, &options, Kind::Guarded),
        false => create(heap, device, &options),
    }
}

pub(crate) fn create<S: Storage>(
    heap: &mut Heap<S>,
    device: &impl Device,
    options: &PoolOptions,
) -> Result<PoolIx> {
    let usual = [heap.settings().config().backing, heap.settings().auto_backing()];
    let prefers_plain = usual.contains(&Backing::Plain) && !options.shareable;
    let kind = match options.backing {
        Backing::Auto if prefers_plain || device.virtual_memory().is_none() => Kind::Plain,
        Backing::Auto | Backing::Paged => Kind::Paged,
        Backing::Plain => Kind::Plain,
        Backing::Ordered => Kind::Ordered,
        Backing::Dedicated => Kind::Dedicated,
        Backing::Custom(_) => Kind::Custom,
        Backing::Arena { .. } => Kind::Arena,
    };
    create_as(heap, device, options, kind)
}

fn create_as<S: Storage>(
    heap: &mut Heap<S>,
    device: &impl Device,
    options: &PoolOptions,
    kind: Kind,
) -> Result<PoolIx> {
    let wanted = [
        (kind.maps(), Feature::VirtualMemory),
        (options.shareable, Feature::Sharing),
        (kind == Kind::Plain, Feature::PlainMemory),
        (kind == Kind::Ordered, Feature::OrderedMemory),
        (kind == Kind::Guarded, Feature::Transfer),
    ];
    for (_, feature) in wanted.into_iter().filter(|&(wanted, _)| wanted) {
        if !has_trait(device, feature) || (feature == Feature::Sharing && !kind.maps()) {
            return Err(Error::Unsupported(feature));
        }
    }
    let key = if let Backing::Custom(key) = options.backing { key } else { 0 };
    let pool = lifetimes::add_pool(heap, kind, key, options)?;
    if let (Backing::Arena { base, bytes }, Kind::Arena) = (options.backing, kind) {
        lifetimes::add_arena(heap, pool, base, bytes)?;
    }
    Ok(pool)
}
