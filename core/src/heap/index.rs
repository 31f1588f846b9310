//! The links between tables. They are all that the heap's parts know of each other.

use crate::table::index;

index!(pub BlockIx);
index!(
    /// A TLSF free list.
    pub ListIx
);
index!(
    /// `NIL` is nobody: the owner of the shared lists. Its slot stands for the whole device.
    pub StreamIx
);
index!(pub(crate) HoldIx);
index!(pub PoolIx);
index!(pub ZoneIx);
index!(pub RegionIx);

impl PoolIx {
    pub(crate) const DEFAULT: Self = Self(1);
}
