//! Open scopes: routes that send requests to a pool, and declared captures.

use super::shelves::ShelfIx;
use super::{CLASSES, Heap, Kind, PoolIx};
use crate::ids::fresh_stamp;
use crate::platform::Storage;
use crate::{CaptureId, Error, Feature, PoolId, Result, RouteId, StreamId, TableName};

const SCOPES: usize = 32;
const FULL: Error = Error::TableFull(TableName::Scopes);

#[derive(Clone, Copy, Debug)]
struct Route {
    id: RouteId,
    /// `None` routes every stream.
    stream: Option<StreamId>,
}

/// Each scope holds a reference to its pool, whose slot its id carries.
#[derive(Debug, Default)]
pub(crate) struct Routes {
    /// Oldest first.
    routes: heapless::Vec<Route, SCOPES>,
    captures: heapless::Vec<CaptureId, SCOPES>,
}

impl<S: Storage> Heap<S> {
    /// The pool of the newest route that covers `stream`.
    pub(crate) fn routed_pool(&self, stream: StreamId) -> PoolIx {
        let covers = |route: &&Route| route.stream.is_none_or(|only| only == stream);
        self.routes
            .routes
            .iter()
            .rfind(covers)
            .map_or(PoolIx::DEFAULT, |route| PoolIx(route.id.slot))
    }

    /// Makes each stream's next request look its shelves up again.
    pub(crate) fn forget_routes(&mut self) {
        for stream in self.streams.indices() {
            self.streams[stream].route = [ShelfIx::NIL; CLASSES];
        }
    }

    pub(crate) fn begin_route(
        &mut self,
        pool: PoolId,
        stream: Option<StreamId>,
    ) -> Result<RouteId> {
        let pool = self.pool(pool)?;
        stream.map(|stream| self.stream(stream)).transpose()?;
        let id = RouteId { slot: pool.0, stamp: fresh_stamp() };
        self.routes.routes.push(Route { id, stream }).map_err(|_| FULL)?;
        self.add_reference(pool);
        self.forget_routes();
        Ok(id)
    }

    pub(crate) fn end_route(&mut self, id: RouteId) -> Result<()> {
        let at = self.routes.routes.iter().position(|route| route.id == id);
        self.routes.routes.remove(at.ok_or(Error::UnknownRoute)?);
        self.drop_reference(PoolIx(id.slot));
        self.forget_routes();
        Ok(())
    }

    /// The references to a pool that its open scopes hold.
    pub(crate) fn scopes_on(&self, pool: PoolIx) -> u32 {
        let routes = self.routes.routes.iter().filter(|route| route.id.slot == pool.0).count();
        let changing = self.pools[pool].phase == super::Phase::Changing;
        routes as u32 + u32::from(self.pools[pool].captures) + u32::from(changing)
    }

    pub(crate) fn is_capturing(&self) -> bool {
        !self.routes.captures.is_empty()
    }

    pub(crate) fn open_captures(&self) -> usize {
        self.routes.captures.len()
    }

    pub(crate) fn begin_capture(&mut self, pool: Option<PoolId>) -> Result<CaptureId> {
        self.usable()?;
        let Some(pool) = pool else {
            let id = CaptureId { slot: PoolIx::NIL.0, stamp: fresh_stamp() };
            return self.routes.captures.push(id).map(|()| id).map_err(|_| FULL);
        };
        let pool = self.private_pool(pool)?;
        self.need_active(pool)?;
        if self.pools[pool].kind == Kind::Ordered {
            return Err(Error::Unsupported(Feature::Graphs));
        }
        let id = CaptureId { slot: pool.0, stamp: fresh_stamp() };
        self.routes.captures.push(id).map_err(|_| FULL)?;
        self.add_reference(pool);
        let slot = &mut self.pools[pool];
        (slot.captures, slot.graph, slot.pinned) = (slot.captures + 1, true, true);
        for shelf in self.shelves.indices() {
            if self.zones[self.shelves[shelf].zone].pool == pool {
                self.shelves[shelf].recent_limit = Self::recent_limit(true);
            }
        }
        Ok(id)
    }

    /// Returns the pool, whose reference passes to the caller.
    pub(crate) fn end_capture(&mut self, id: CaptureId) -> Result<Option<PoolIx>> {
        let at = self.routes.captures.iter().position(|&open| open == id);
        self.routes.captures.remove(at.ok_or(Error::UnknownCapture)?);
        let Some(pool) = PoolIx(id.slot).some() else { return Ok(None) };
        self.pools[pool].captures -= 1;
        if !self.keeps_blocks_in_place(pool) {
            self.settle_deferred();
        }
        Ok(Some(pool))
    }
}
