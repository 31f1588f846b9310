//! What a device can do.

use super::Allocator;
use crate::backing::pools::has_trait;
use crate::hal::Device;
use crate::platform::Platform;
use crate::{Feature, Result};

impl<P: Platform> Allocator<P> {
    /// Whether the device, with these settings, has a feature. A pool's backing may still lack it.
    ///
    #[doc = example!()]
    /// assert!(allocator.supports(Feature::Pause)?);
    /// assert!(!allocator.supports(Feature::Multicast)?);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline(never)]
    pub fn supports(&self, feature: Feature) -> Result<bool> {
        let vm = self.device().virtual_memory();
        Ok(match (feature, vm) {
            (Feature::PeerAccess, Some(vm)) => self.checked(vm.reachable_peers())?.0 != 0,
            (Feature::Pause, Some(_)) => self.unmerged(|heap| heap.settings().can_pause()),
            (Feature::Caching, _) => !self.unmerged(|heap| heap.settings().config().guard),
            (Feature::Graphs, _) => true,
            _ => has_trait(self.device(), feature),
        })
    }
}
