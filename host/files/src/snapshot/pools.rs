//! Which of a job's requests went to private pools: those of graphs, and `MemPool`s.

use super::{Action, Entry, Snapshot};
use foldhash::HashMap;
use std::collections::BTreeMap;

type PoolId = (u64, u64);
const DEFAULT_POOL: PoolId = (0, 0);

/// A pool whose memory the job's other requests could not use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PrivatePool {
    /// Its id in the snapshot.
    pub id: (u64, u64),
    /// The indices of the trace's events that allocate in it.
    pub requests: Vec<usize>,
    /// How many events had passed when its memory was gone, if that was before the snapshot.
    pub gone_after: Option<usize>,
}

/// Follows a history, entry by entry.
pub(super) struct PoolFinder {
    /// The private pools' final segments, by address.
    segments: BTreeMap<u64, FinalSegment>,
    pools: BTreeMap<PoolId, PrivatePool>,
}

struct FinalSegment {
    bytes: u64,
    pool: PoolId,
    /// The entry that created it. Before that, its addresses may have been another pool's.
    since: Option<usize>,
}

impl PoolFinder {
    pub(super) fn new(snapshot: &Snapshot, device: usize) -> Self {
        let entries = snapshot.history(device).iter().enumerate();
        let created: HashMap<u64, usize> = entries
            .filter(|(_, entry)| entry.action == Action::SegmentAlloc)
            .map(|(index, entry)| (entry.address, index))
            .collect();
        let private = snapshot.segments_on(device).filter(|segment| segment.pool != DEFAULT_POOL);
        let segments = private.map(|segment| {
            let since = created.get(&segment.address).copied();
            (segment.address, FinalSegment { bytes: segment.bytes, pool: segment.pool, since })
        });
        Self { segments: segments.collect(), pools: BTreeMap::new() }
    }

    /// `index` is the entry's in the history, or `None` for a block that is older. `events` counts
    /// the trace's events so far, the entry's own included.
    pub(super) fn note(&mut self, entry: &Entry, index: Option<usize>, events: usize) {
        let pool = entry.pool.or_else(|| self.pool_at(entry.address, index));
        let Some(id) = pool.filter(|&id| id != DEFAULT_POOL) else { return };
        if entry.action == Action::Alloc {
            let new = PrivatePool { id, requests: Vec::new(), gone_after: None };
            self.pools.entry(id).or_insert(new).requests.push(events - 1);
        }
        if let Some(pool) = self.pools.get_mut(&id) {
            pool.gone_after = Some(events);
        }
    }

    /// Entries before PyTorch 2.12 name no pool, so only the pools that are left can be found.
    fn pool_at(&self, address: u64, index: Option<usize>) -> Option<PoolId> {
        let (start, segment) = self.segments.range(..=address).next_back()?;
        (address - start < segment.bytes && index >= segment.since).then_some(segment.pool)
    }

    pub(super) fn finish(mut self) -> Vec<PrivatePool> {
        for segment in self.segments.values() {
            if let Some(pool) = self.pools.get_mut(&segment.pool) {
                pool.gone_after = None;
            }
        }
        self.pools.into_values().collect()
    }
}
