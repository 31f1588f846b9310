//! Checked names for what an allocator keeps.

use core::fmt;
use core::sync::atomic::{AtomicU32, Ordering};

/// A number that no other stream, pool or allocator of this process has. Never zero.
pub(crate) fn fresh_stamp() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    loop {
        let stamp = NEXT.fetch_add(1, Ordering::Relaxed);
        if stamp != 0 {
            return stamp;
        }
    }
}

macro_rules! checked_id {
    ($(#[$doc:meta])* $name:ident, $noun:literal) => {
        $(#[$doc])*
        ///
        /// Using it after its end, or with another allocator, is an error.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct $name {
            pub(crate) slot: u32,
            pub(crate) stamp: u32,
        }

        impl $name {
            /// The id as a number, for a foreign interface. Never zero.
            pub const fn to_bits(self) -> u64 {
                (self.stamp as u64) << 32 | self.slot as u64
            }

            /// The id behind [`to_bits`](Self::to_bits). Any other number names nothing.
            pub const fn from_bits(bits: u64) -> Self {
                // Ended slots have stamp 0, which therefore must match no slot.
                let stamp = (bits >> 32) as u32;
                Self { slot: if stamp == 0 { u32::MAX } else { bits as u32 }, stamp }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, concat!($noun, " {}"), self.slot)
            }
        }
    };
}

checked_id!(
    /// A registered stream.
    StreamId, "stream"
);
checked_id!(
    /// A pool.
    PoolId, "pool"
);
checked_id!(
    /// A scope in which requests go to a pool.
    RouteId, "route to pool"
);
checked_id!(
    /// A declared graph capture.
    CaptureId, "capture into pool"
);
checked_id!(
    /// A buffer that grows and shrinks at a fixed address.
    GrowableId, "growable buffer"
);
checked_id!(
    /// What keeps a block's memory in place for another device or process.
    LeaseId, "lease"
);
checked_id!(
    /// Another process's block, mapped in this one.
    ImportId, "import"
);
