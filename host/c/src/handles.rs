//! Handles: numbers that are checked on every use, in a type each.

use pagequilt_runtime::share::LeaseId;
use pagequilt_runtime::{CaptureId, GrowableId, PoolId, RouteId, StreamId};

/// An allocator for one device.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct pagequilt_allocator {
    /// Opaque.
    pub id: u64,
}

/// A stream that an allocator knows.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct pagequilt_stream {
    /// Opaque.
    pub id: u64,
}

/// Memory with one lifetime and one backing.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct pagequilt_pool {
    /// Opaque.
    pub id: u64,
}

/// A scope in which requests go to a pool.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct pagequilt_route {
    /// Opaque.
    pub id: u64,
}

/// A declared graph capture.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct pagequilt_capture {
    /// Opaque.
    pub id: u64,
}

/// A record of a graph pool's live blocks.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct pagequilt_checkpoint {
    /// Opaque.
    pub id: u64,
}

/// A buffer that grows and shrinks at a fixed address.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct pagequilt_growable {
    /// Opaque.
    pub id: u64,
}

/// What keeps a block in place for work that the allocator cannot see.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct pagequilt_lease {
    /// Opaque.
    pub id: u64,
}

macro_rules! stands_for {
    ($($handle:ident $id:ident)*) => {$(
        impl From<$id> for $handle {
            fn from(id: $id) -> Self {
                Self { id: id.to_bits() }
            }
        }

        impl From<$handle> for $id {
            fn from(handle: $handle) -> Self {
                Self::from_bits(handle.id)
            }
        }

        impl From<$handle> for Option<$id> {
            fn from(handle: $handle) -> Self {
                (handle.id != 0).then(|| handle.into())
            }
        }
    )*};
}

stands_for! {
    pagequilt_stream StreamId
    pagequilt_pool PoolId
    pagequilt_route RouteId
    pagequilt_capture CaptureId
    pagequilt_growable GrowableId
    pagequilt_lease LeaseId
}
