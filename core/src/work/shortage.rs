//! What a miss reports when it cannot grow.

use super::{Attempt, Target};
use crate::TableName;
use crate::books::{Heap, Kind, Need, PoolIx, Scope, StreamIx};
use crate::hal::DriverError;
use crate::platform::Storage;

/// What stands in a request's way.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shortage {
    pub(crate) requested: u64,
    pub(crate) bytes: u64,
    /// The total when the search began.
    pub(crate) reserved: u64,
    pub(crate) stream: StreamIx,
    pub(crate) pool: PoolIx,
    /// The idle memory whose release would help.
    pub(crate) scope: Scope,
    /// Set if it is not memory that is short.
    pub(crate) lack: Option<Lack>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Lack {
    Slots(TableName),
    Addresses(DriverError),
}

impl<S: Storage> Heap<S> {
    pub(super) fn shortage(
        &self,
        target: Target<'_>,
        need: &Need,
        attempt: &Attempt,
        bytes: u64,
    ) -> Shortage {
        let lends = need.kind == Kind::Paged && !self.pools[need.pool].shareable;
        let page_size = if lends { self.zones[need.zone].page_size } else { 0 };
        let own_limit = self.pool_room(need.pool) < attempt.room(self, need);
        let lacks_shelf = matches!(target, Target::Request(_)) && self.lacks_only_a_shelf(need);
        Shortage {
            requested: if let Target::Request(request) = target {
                request.bytes
            } else {
                need.size
            },
            bytes: bytes.max(1),
            reserved: attempt.reserved,
            stream: need.stream,
            pool: need.pool,
            scope: Scope::Unmovable { page_size, pool: own_limit.then_some(need.pool) },
            lack: lacks_shelf.then_some(Lack::Slots(TableName::FreeLists)),
        }
    }
}
