//! The open allocators. Finding one takes no lock and writes nothing, so hits stay cheap.

use crate::handles::pagequilt_allocator;
use crate::status::pagequilt_status::{self, PAGEQUILT_INVALID_HANDLE, PAGEQUILT_TABLE_FULL};
use crate::status::{Failure, Outcome, boundary};
use pagequilt_runtime::inspect::BlockInfo;
use pagequilt_runtime::{Allocator, PoolId};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

const SLOTS: u64 = 1024;

pub(crate) struct Instance {
    allocator: Allocator,
    pub(crate) checkpoints: Mutex<HashMap<u64, (PoolId, Vec<BlockInfo>)>>,
}

impl Deref for Instance {
    type Target = Allocator;

    #[inline(always)]
    fn deref(&self) -> &Allocator {
        &self.allocator
    }
}

struct Slot {
    /// The handle that names the instance, or 0. Set after the instance, and cleared before it.
    id: AtomicU64,
    instance: AtomicPtr<Instance>,
}

static TABLE: [Slot; SLOTS as usize] =
    [const { Slot { id: AtomicU64::new(0), instance: AtomicPtr::new(null_mut()) } };
        SLOTS as usize];

/// A number above zero that no other call gives.
pub(crate) fn fresh_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

pub(crate) fn insert(allocator: Allocator) -> Outcome<pagequilt_allocator> {
    static INSERTING: Mutex<()> = Mutex::new(());
    let _one_at_a_time = INSERTING.lock();
    let vacant = (0..).zip(&TABLE).find(|(_, slot)| slot.instance.load(Acquire).is_null());
    let full = || Failure::new(PAGEQUILT_TABLE_FULL, format_args!("{SLOTS} allocators are open"));
    let (index, slot) = vacant.ok_or_else(full)?;
    let instance = Box::new(Instance { allocator, checkpoints: Mutex::default() });
    let id = fresh_number() * SLOTS + index;
    slot.instance.store(Box::into_raw(instance), Release);
    slot.id.store(id, Release);
    Ok(pagequilt_allocator { id })
}

#[inline(always)]
fn slot_of(handle: pagequilt_allocator) -> Outcome<&'static Slot> {
    let slot = &TABLE[(handle.id % SLOTS) as usize];
    if handle.id != 0 && slot.id.load(Acquire) == handle.id { Ok(slot) } else { Err(closed()) }
}

fn closed() -> Failure {
    Failure::new(PAGEQUILT_INVALID_HANDLE, "the allocator is closed, or was never opened")
}

/// No other thread is in a call on this allocator.
pub(crate) unsafe fn remove(handle: pagequilt_allocator) -> Outcome {
    let slot = slot_of(handle)?;
    slot.id.compare_exchange(handle.id, 0, AcqRel, Acquire).map_err(|_| closed())?;
    // SAFETY: `insert` boxed it, only one thread can clear the id, and nobody is using it.
    drop(unsafe { Box::from_raw(slot.instance.swap(null_mut(), AcqRel)) });
    Ok(())
}

/// Runs the body of an exported function on the allocator that a handle names.
#[inline(always)]
pub(crate) fn with(
    handle: pagequilt_allocator,
    body: impl FnOnce(&Instance) -> Outcome,
) -> pagequilt_status {
    boundary(|| {
        // SAFETY: the instance lives until `remove`, which may not overlap this call.
        body(unsafe { slot_of(handle)?.instance.load(Acquire).as_ref() }.ok_or_else(closed)?)
    })
}
