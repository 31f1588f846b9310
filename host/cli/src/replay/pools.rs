//! Keeping a snapshot's private pools apart, as they were in the job.
//!
//! A snapshot does not say which of them belong to graphs. Each is replayed as a graph's, which
//! keeps all its memory until it is released, so that no figure is better than the job could get.

use pagequilt::{PoolId, PoolOptions, Result, RouteId};
use pagequilt_files::snapshot::PrivatePool;
use pagequilt_runtime::Allocator;
use std::collections::{BTreeSet, HashMap};

/// A pool is known here by its index in the job's list.
pub(super) struct Pools<'a> {
    allocator: &'a Allocator,
    /// The pool of each event that allocates in one.
    requests: HashMap<usize, usize>,
    /// How many events have passed when a pool is released, and that pool.
    ends: BTreeSet<(usize, usize)>,
    open: Vec<Option<PoolId>>,
}

impl<'a> Pools<'a> {
    pub(super) fn new(allocator: &'a Allocator, pools: &[PrivatePool]) -> Self {
        let (mut requests, mut ends) = (HashMap::new(), BTreeSet::new());
        for (index, pool) in pools.iter().enumerate() {
            requests.extend(pool.requests.iter().map(|&event| (event, index)));
            ends.extend(pool.gone_after.map(|passed| (passed, index)));
        }
        Self { allocator, requests, ends, open: vec![None; pools.len()] }
    }

    /// Whether something must be done here once this many events have passed.
    pub(super) fn acts_after(&self, passed: usize) -> bool {
        let is_private = |event| self.requests.contains_key(&event);
        is_private(passed - 1) || is_private(passed) || self.ending_after(passed).next().is_some()
    }

    /// Sends requests to the event's pool, if it has one, until [`leave`](Self::leave).
    pub(super) fn enter(&mut self, event: usize) -> Result<Option<RouteId>> {
        let Some(&index) = self.requests.get(&event) else { return Ok(None) };
        let pool = match self.open[index] {
            Some(pool) => pool,
            None => self.create().inspect(|&pool| self.open[index] = Some(pool))?,
        };
        self.allocator.begin_route(pool, None).map(Some)
    }

    pub(super) fn leave(&self, route: Option<RouteId>) -> Result<()> {
        route.map_or(Ok(()), |route| self.allocator.end_route(route))
    }

    pub(super) fn release_after(&mut self, passed: usize) -> Result<()> {
        self.release(self.ending_after(passed).collect())
    }

    pub(super) fn release_all(&mut self) -> Result<()> {
        self.release((0..self.open.len()).collect())
    }

    fn ending_after(&self, passed: usize) -> impl Iterator<Item = usize> {
        self.ends.range((passed, 0)..(passed + 1, 0)).map(|&(_, index)| index)
    }

    /// A capture makes it a graph's pool, and leaves the graph's reference as the only one.
    fn create(&self) -> Result<PoolId> {
        let pool = self.allocator.create_pool(PoolOptions::default())?;
        self.allocator.end_capture(self.allocator.begin_capture(pool)?)?;
        self.allocator.release_pool(pool).map(|()| pool)
    }

    fn release(&mut self, indices: Vec<usize>) -> Result<()> {
        let pools: Vec<_> = indices.into_iter().filter_map(|at| self.open[at].take()).collect();
        if pools.is_empty() {
            return Ok(());
        }
        pools.into_iter().try_for_each(|pool| self.allocator.release_pool(pool))?;
        // The job waited for the device too, when it gave the pool's memory back.
        self.allocator.synchronize()
    }
}
