use super::Checked;
use super::device_fences::FenceGate;
use crate::{Driver, Properties, lock};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

/// The device values of one driver in one process. A HAL keeps one for each library that it loads.
///
/// Values of different GPUs are peers: one's work may use the other's pages once it has access, and
/// its streams may wait for the other's fences. Values of one GPU share the suspension of device
/// fences, and nothing else.
pub struct Family<D: Driver> {
    members: Mutex<Vec<(u8, Weak<Checked<D>>)>>,
    fence_gates: Mutex<BTreeMap<u8, Arc<FenceGate<D>>>>,
}

impl<D: Driver> Default for Family<D> {
    fn default() -> Self {
        Self { members: Mutex::default(), fence_gates: Mutex::default() }
    }
}

impl<D: Driver> fmt::Debug for Family<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Family").finish_non_exhaustive()
    }
}

impl<D: Driver> Family<D> {
    /// Wraps a driver, as a member.
    ///
    /// # Safety
    ///
    /// `properties` are true of the driver's device. All members have one address space, and their
    /// drivers take each other's events, streams and mappings as [`Driver`] says.
    pub unsafe fn open(self: &Arc<Self>, driver: D, properties: Properties) -> Arc<Checked<D>> {
        let ordinal = properties.ordinal;
        let device = Arc::new(Checked::within(self.clone(), driver, properties));
        let mut members = lock(&self.members);
        members.retain(|(_, member)| member.strong_count() > 0);
        members.push((ordinal, Arc::downgrade(&device)));
        device
    }

    pub(super) fn fence_gate(&self, ordinal: u8) -> Arc<FenceGate<D>> {
        lock(&self.fence_gates).entry(ordinal).or_default().clone()
    }
}

impl<D: Driver> Checked<D> {
    /// The first peer that has something, and that thing. Holding the peer keeps it from teardown.
    pub(super) fn find_in_peers<T>(
        &self,
        find: impl Fn(&Self) -> Option<T>,
    ) -> Option<(Arc<Self>, T)> {
        // Copied, since a peer whose last holder is here is torn down, and that may wait.
        let members = lock(&self.family.members).clone();
        let peers = members.iter().filter(|(ordinal, _)| *ordinal != self.properties.ordinal);
        peers.filter_map(|(_, peer)| peer.upgrade()).find_map(|peer| {
            let found = find(&peer)?;
            Some((peer, found))
        })
    }
}
