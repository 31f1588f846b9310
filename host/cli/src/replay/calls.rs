//! Counts of the calls that the allocator made to the driver.

use serde::{Serialize, Serializer};
use std::ops::Index;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A kind of call, named after the method of the device traits.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Call {
    CreatePage,
    Map,
    Unmap,
    ReleasePage,
    GrantAccess,
    RevokeAccess,
    Reserve,
    Unreserve,
    Allocate,
    Free,
    AllocateOn,
    FreeOn,
    TrimTo,
    RecordFence,
    RecordDeviceFence,
    /// Also the question whether a stream is idle.
    FencePassed,
    WaitOnDevice,
    /// Also the synchronisation of a stream or the device.
    WaitOnHost,
}

impl Call {
    const ALL: [Self; 18] = [
        Self::CreatePage,
        Self::Map,
        Self::Unmap,
        Self::ReleasePage,
        Self::GrantAccess,
        Self::RevokeAccess,
        Self::Reserve,
        Self::Unreserve,
        Self::Allocate,
        Self::Free,
        Self::AllocateOn,
        Self::FreeOn,
        Self::TrimTo,
        Self::RecordFence,
        Self::RecordDeviceFence,
        Self::FencePassed,
        Self::WaitOnDevice,
        Self::WaitOnHost,
    ];
}

#[derive(Default)]
pub(super) struct Counters([AtomicU64; Call::ALL.len()]);

impl Counters {
    pub(super) fn add(&self, call: Call) {
        self.0[call as usize].fetch_add(1, Relaxed);
    }

    pub(super) fn read(&self) -> Calls {
        Calls(self.0.each_ref().map(|count| count.load(Relaxed)))
    }
}

/// How often each call was made, failures included.
#[derive(Clone, Copy, Default)]
pub(crate) struct Calls([u64; Call::ALL.len()]);

impl Calls {
    /// The slow calls: those that take, map, unmap or give back memory. A plain segment is created
    /// and released as a page is.
    pub(crate) fn slow_by_kind(&self) -> [(&'static str, u64); 4] {
        [
            ("create", self[Call::CreatePage] + self[Call::Allocate]),
            ("map", self[Call::Map]),
            ("unmap", self[Call::Unmap]),
            ("release", self[Call::ReleasePage] + self[Call::Free]),
        ]
    }

    pub(crate) fn slow(&self) -> u64 {
        self.slow_by_kind().iter().map(|&(_, count)| count).sum()
    }

    /// The requests and frees that were passed to the driver's own pool.
    pub(crate) fn ordered(&self) -> u64 {
        self[Call::AllocateOn] + self[Call::FreeOn]
    }
}

impl Index<Call> for Calls {
    type Output = u64;

    fn index(&self, call: Call) -> &u64 {
        &self.0[call as usize]
    }
}

impl Serialize for Calls {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(Call::ALL.map(|call| (call, self[call])))
    }
}
