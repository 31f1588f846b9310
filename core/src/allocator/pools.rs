//! Pools and routes.

use super::Allocator;
use crate::books::PoolIx;
use crate::platform::Platform;
use crate::{Error, PoolId, PoolOptions, Result, RouteId, StreamId};

impl<P: Platform> Allocator<P> {
    /// The pool that serves requests that are not routed elsewhere.
    pub fn default_pool(&self) -> PoolId {
        self.peek(|heap| heap.pool_id(PoolIx::DEFAULT))
    }

    /// Creates a pool with one reference. If only the released pools of graphs stand in its way,
    /// it waits for the device, which ends their replays and frees their slots.
    ///
    #[doc = example!()]
    /// let pool = allocator.create_pool(PoolOptions::default().limit(64 * MIB))?;
    /// let route = allocator.begin_route(pool, Some(stream))?;
    /// let block = allocator.allocate(MIB, stream)?;
    /// allocator.end_route(route)?;
    /// assert_eq!(allocator.pool_stats(pool)?.allocated_bytes, MIB);
    /// allocator.free(block)?;
    /// allocator.release_pool(pool)?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn create_pool(&self, options: PoolOptions) -> Result<PoolId> {
        let crowded = || self.heap(|heap| heap.draining && heap.pools.available() == 0);
        if crowded() {
            self.poll()?;
        }
        let waits = |heap: &mut crate::books::Heap<P::Storage>| {
            heap.awaits_replays() || heap.awaits_all_streams() || !heap.unmaps_freely()
        };
        if crowded() && self.heap(waits) {
            match self.synchronize() {
                Err(Error::Capturing) => {}
                outcome => outcome.and_then(|()| self.poll())?,
            }
        }
        self.work(|work| {
            work.heap(|heap| {
                heap.create_pool(self.device(), &options, false).map(|pool| heap.pool_id(pool))
            })
        })
    }

    /// Adds a reference to a pool that still has one.
    pub fn retain_pool(&self, pool: PoolId) -> Result<()> {
        self.heap(|heap| heap.private_pool(pool).map(|pool| heap.add_reference(pool)))
    }

    /// Drops a reference. After the last, the pool's blocks stay live, and its memory goes back as
    /// they are freed: at a [`poll`](Self::poll), a [`trim`](Self::trim) or the limit. A graph's
    /// pool also waits until the device has been [synchronised](Self::synchronize).
    pub fn release_pool(&self, pool: PoolId) -> Result<()> {
        self.end_scope(|heap| {
            let pool = heap.private_pool(pool)?;
            // The references of open routes, captures and pauses are not the caller's to drop.
            if heap.pools[pool].references <= heap.scopes_on(pool) {
                return Err(Error::UnknownPool);
            }
            heap.drop_reference(pool);
            Ok(())
        })
    }

    /// Sends requests on `stream`, or on every stream, to `pool` until the route is ended. Routes
    /// nest: the newest that covers a stream wins. A route keeps its pool from being released.
    pub fn begin_route(&self, pool: PoolId, stream: Option<StreamId>) -> Result<RouteId> {
        self.heap(|heap| heap.begin_route(pool, stream))
    }

    /// Ends a route. Routes may end in any order.
    pub fn end_route(&self, route: RouteId) -> Result<()> {
        self.end_scope(|heap| heap.end_route(route))
    }

    /// Runs a change that may release a pool, and gives back what that leaves idle.
    pub(super) fn end_scope(
        &self,
        change: impl FnOnce(&mut crate::books::Heap<P::Storage>) -> Result<()>,
    ) -> Result<()> {
        if self.work(|work| work.heap(|heap| change(heap).map(|()| heap.draining)))? {
            // The change has been made; what cannot be given back now stays for a later poll.
            let _ = self.poll();
        }
        Ok(())
    }
}
