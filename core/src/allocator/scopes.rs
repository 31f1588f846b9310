//! Routes and captures that end when they are dropped, so that an early return leaves none open.

use super::Allocator;
use crate::platform::Platform;
use crate::{CaptureId, PoolId, Result, RouteId, StreamId};

/// A [route](Allocator::begin_route) that ends when it is dropped.
#[derive(Debug)]
#[must_use = "the route ends when this is dropped"]
pub struct RouteGuard<'a, P: Platform> {
    allocator: &'a Allocator<P>,
    route: RouteId,
}

impl<P: Platform> Drop for RouteGuard<'_, P> {
    fn drop(&mut self) {
        // Ending fails only for a route that has ended, and nobody else has this one's id.
        let _ = self.allocator.end_route(self.route);
    }
}

/// A [capture](Allocator::begin_capture) that is aborted if it is dropped unfinished.
#[derive(Debug)]
#[must_use = "the capture is aborted when this is dropped"]
pub struct CaptureGuard<'a, P: Platform> {
    allocator: &'a Allocator<P>,
    capture: Option<CaptureId>,
}

impl<P: Platform> CaptureGuard<'_, P> {
    /// [Ends](Allocator::end_capture) a capture that made a graph.
    pub fn finish(mut self) -> Result<()> {
        self.capture.take().map_or(Ok(()), |capture| self.allocator.end_capture(capture))
    }
}

impl<P: Platform> Drop for CaptureGuard<'_, P> {
    fn drop(&mut self) {
        let _ = self.capture.map(|capture| self.allocator.abort_capture(capture));
    }
}

impl<P: Platform> Allocator<P> {
    /// [`begin_route`](Self::begin_route), until the guard is dropped.
    pub fn scoped_route(
        &self,
        pool: PoolId,
        stream: Option<StreamId>,
    ) -> Result<RouteGuard<'_, P>> {
        Ok(RouteGuard { allocator: self, route: self.begin_route(pool, stream)? })
    }

    /// [`begin_capture`](Self::begin_capture), until the guard is finished or dropped. End the
    /// driver's capture first.
    ///
    #[doc = example!()]
    /// let pool = allocator.create_pool(PoolOptions::default())?;
    /// let capture = allocator.scoped_capture(pool)?;
    /// let route = allocator.scoped_route(pool, Some(stream))?;
    /// // The driver's capture begins, work is queued, and the capture ends.
    /// drop(route);
    /// capture.finish()?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn scoped_capture(&self, pool: PoolId) -> Result<CaptureGuard<'_, P>> {
        Ok(CaptureGuard { allocator: self, capture: Some(self.begin_capture(pool)?) })
    }
}
