//! Pools and routes.

use super::Allocator;
use crate::heap::{Heap, PoolIx, View, lifetimes};
use crate::platform::Platform;
use crate::{Error, PoolId, PoolOptions, Result, RouteId, StreamId, backing};

impl<P: Platform> Allocator<P> {
    /// The pool that serves requests that are not routed elsewhere.
    #[inline(never)]
    pub fn default_pool(&self) -> PoolId {
        self.unmerged(|heap| heap.pools().id_of(PoolIx::DEFAULT))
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
    #[inline(never)]
    pub fn create_pool(&self, options: PoolOptions) -> Result<PoolId> {
        let lacks_slot = || self.view(|view| view.pools().draining() && view.pools().is_full());
        if lacks_slot() {
            self.poll()?;
        }
        let drains_at_a_wait = |view: View<'_, P::Storage>| {
            view.pools().awaits_replays()
                || view.timeline().awaits_all_streams()
                || !view.settings().unmaps_freely()
        };
        if lacks_slot() && self.view(drains_at_a_wait) {
            match self.synchronize() {
                Err(Error::Capturing) => {}
                outcome => outcome.and_then(|()| self.poll())?,
            }
        }
        self.locked(|heap| {
            backing::pools::create(heap, self.device(), &options)
                .map(|pool| heap.pools().id_of(pool))
        })
    }

    /// Adds a reference to a pool that still has one.
    #[inline(never)]
    pub fn retain_pool(&self, pool: PoolId) -> Result<()> {
        self.heap(|heap| {
            heap.pools().find_private(pool).map(|pool| heap.pools_mut().add_reference(pool))
        })
    }

    /// Drops a reference. After the last, the pool's blocks stay live, and its memory goes back as
    /// they are freed: at a [`poll`](Self::poll), a [`trim`](Self::trim) or the limit. A graph's
    /// pool also waits until the device has been [synchronised](Self::synchronize).
    #[inline(never)]
    pub fn release_pool(&self, pool: PoolId) -> Result<()> {
        self.end_scope(|heap| lifetimes::release_pool(heap, pool))
    }

    /// Sends requests on `stream`, or on every stream, to `pool` until the route is ended. Routes
    /// nest: the newest that covers a stream wins. A route keeps its pool from being released.
    #[inline(never)]
    pub fn begin_route(&self, pool: PoolId, stream: Option<StreamId>) -> Result<RouteId> {
        self.heap(|heap| lifetimes::begin_route(heap, pool, stream))
    }

    /// Ends a route. Routes may end in any order.
    #[inline(never)]
    pub fn end_route(&self, route: RouteId) -> Result<()> {
        self.end_scope(|heap| lifetimes::end_route(heap, route))
    }

    /// Runs a change that may release a pool, and gives back what that leaves idle.
    pub(super) fn end_scope(
        &self,
        change: impl FnOnce(&mut Heap<P::Storage>) -> Result<()>,
    ) -> Result<()> {
        if self.locked(|heap| change(heap).map(|()| heap.pools().draining()))? {
            // The change has been made; what cannot be given back now stays for a later poll.
            let _ = self.poll();
        }
        Ok(())
    }
}
