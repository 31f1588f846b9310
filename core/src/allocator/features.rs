//! What a device can do, and the backing that a pool therefore gets.

use super::Allocator;
use crate::books::{Heap, Kind, PoolIx, StreamIx};
use crate::config::Backing;
use crate::hal::Device;
use crate::platform::{Platform, Storage};
use crate::{Address, Error, Feature, PoolOptions, Result, TableName};

impl<P: Platform> Allocator<P> {
    /// Whether the device, with these settings, has a feature. A pool's backing may still lack it.
    ///
    #[doc = example!()]
    /// assert!(allocator.supports(Feature::Pause)?);
    /// assert!(!allocator.supports(Feature::Multicast)?);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn supports(&self, feature: Feature) -> Result<bool> {
        let vm = self.device().virtual_memory();
        Ok(match (feature, vm) {
            (Feature::PeerAccess, Some(vm)) => self.heed(vm.reachable_peers())?.0 != 0,
            (Feature::Pause, Some(_)) => self.peek(|heap| heap.can_pause()),
            (Feature::Caching, _) => !self.peek(|heap| heap.policy.config.guard),
            (Feature::Graphs, _) => true,
            _ => has_trait(self.device(), feature),
        })
    }
}

/// Whether the device offers the trait that stands for a feature.
fn has_trait(device: &impl Device, feature: Feature) -> bool {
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

impl<S: Storage> Heap<S> {
    /// Resolves a backing against what the device can do, and adds a pool that uses it.
    pub(super) fn create_pool(
        &mut self,
        device: &impl Device,
        options: &PoolOptions,
        guard: bool,
    ) -> Result<PoolIx> {
        let paged = device.virtual_memory().is_some();
        let usual = [self.policy.config.backing, self.policy.auto_backing()];
        let prefers_plain = usual.contains(&Backing::Plain) && !options.shareable;
        let (kind, key) = match options.backing {
            _ if guard => (Kind::Guarded, 0),
            Backing::Auto if !paged || prefers_plain => (Kind::Plain, 0),
            Backing::Auto | Backing::Paged => (Kind::Paged, 0),
            Backing::Plain => (Kind::Plain, 0),
            Backing::Ordered => (Kind::Ordered, 0),
            Backing::Dedicated => (Kind::Dedicated, 0),
            Backing::Custom(key) => (Kind::Custom, key),
            Backing::Arena { .. } => (Kind::Arena, 0),
        };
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
        let pool = self.add_pool(kind, key, options)?;
        if let (Backing::Arena { base, bytes }, Kind::Arena) = (options.backing, kind) {
            self.add_arena(pool, base, bytes).inspect_err(|_| {
                self.close_zones(pool);
                self.pools.remove(pool);
            })?;
        }
        Ok(pool)
    }

    fn add_arena(&mut self, pool: PoolIx, base: Address, bytes: u64) -> Result<()> {
        if bytes > self.policy.largest {
            return Err(Error::TableFull(TableName::SizeClasses));
        }
        let end = base.checked_add(bytes + self.policy.quantum).map(|_| base.0 + bytes);
        let end =
            end.ok_or(Error::OutOfBounds { offset: base.0, size: bytes, available: u64::MAX })?;
        let zone = self.zone_for(pool, bytes);
        let common = self.open_shelf(pool, zone, StreamIx::NIL)?;
        self.add_segment(common, base.0..end).map(drop)
    }
}
