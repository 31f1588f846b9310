//! The open allocators. Finding one takes no lock and writes nothing, so hits stay cheap.
//!
//! Nothing here takes a lock, so a forked child can open allocators of its own.

use crate::handles::pagequilt_allocator;
use crate::sharing::Sharing;
use crate::status::pagequilt_status::{self, *};
use crate::status::{Failure, Outcome, boundary};
use pagequilt_runtime::inspect::BlockInfo;
use pagequilt_runtime::pinned::RawPinnedAllocator;
use pagequilt_runtime::share::ImportId;
use pagequilt_runtime::{Address, Allocator, PoolId, StreamId};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

const SLOTS: u64 = 1024;

pub(crate) enum Memory {
    Device(Arc<Allocator>),
    Pinned(Box<RawPinnedAllocator>),
}

impl Memory {
    #[inline(always)]
    fn allocator(&self) -> &Arc<Allocator> {
        match self {
            Self::Device(allocator) => allocator,
            Self::Pinned(pinned) => core_of(pinned),
        }
    }
}

#[cold]
fn core_of(pinned: &RawPinnedAllocator) -> &Arc<Allocator> {
    pinned.allocator()
}

pub(crate) struct Instance {
    pub(crate) memory: Memory,
    pub(crate) sharing: Sharing,
    pub(crate) checkpoints: Mutex<HashMap<u64, (PoolId, Vec<BlockInfo>)>>,
    pub(crate) imports: Mutex<HashMap<Address, ImportId>>,
    /// Those that the pluggable pair has met, by their native address.
    pub(crate) pluggable_streams: Mutex<HashMap<usize, StreamId>>,
}

impl Deref for Instance {
    type Target = Allocator;

    #[inline(always)]
    fn deref(&self) -> &Allocator {
        self.memory.allocator()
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

/// For each slot, the handle that named it before this process was forked, or 0.
static INHERITED: [AtomicU64; SLOTS as usize] = [const { AtomicU64::new(0) }; SLOTS as usize];

/// Runs in a forked child, where another thread's lock may stay held for ever. Its parent's handles
/// then fail the check that every call makes anyway, so that hits pay nothing for this.
extern "C" fn disown_all() {
    for (slot, inherited) in TABLE.iter().zip(&INHERITED) {
        if slot.id.load(Relaxed) != 0 {
            inherited.store(slot.id.swap(0, Relaxed), Relaxed);
        }
    }
}

fn is_inherited(handle: pagequilt_allocator) -> bool {
    handle.id != 0 && INHERITED[(handle.id % SLOTS) as usize].load(Relaxed) == handle.id
}

/// A number above zero that no other call gives.
pub(crate) fn fresh_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

pub(crate) fn insert(allocator: impl Into<Arc<Allocator>>) -> Outcome<pagequilt_allocator> {
    insert_memory(Memory::Device(allocator.into()))
}

pub(crate) fn insert_memory(memory: Memory) -> Outcome<pagequilt_allocator> {
    static WATCHING_FORKS: AtomicBool = AtomicBool::new(false);
    if !WATCHING_FORKS.load(Acquire) {
        // SAFETY: the handler touches only atomics, and does no harm if two threads register it.
        let code = unsafe { libc::pthread_atfork(None, None, Some(disown_all)) };
        WATCHING_FORKS.store(code == 0, Release);
    }
    let instance = Box::into_raw(Box::new(Instance {
        sharing: Sharing::new(memory.allocator()),
        memory,
        checkpoints: Mutex::default(),
        imports: Mutex::default(),
        pluggable_streams: Mutex::default(),
    }));
    for (index, slot) in (0..).zip(&TABLE) {
        if slot.instance.compare_exchange(null_mut(), instance, AcqRel, Acquire).is_ok() {
            let id = fresh_number() * SLOTS + index;
            slot.id.store(id, Release);
            return Ok(pagequilt_allocator { id });
        }
    }
    // SAFETY: it was boxed above, and no slot has it.
    drop(unsafe { Box::from_raw(instance) });
    Err(Failure::new(PAGEQUILT_TABLE_FULL, format_args!("{SLOTS} allocators are open: close one")))
}

#[inline(always)]
fn open_slot(handle: pagequilt_allocator) -> Option<&'static Slot> {
    let slot = &TABLE[(handle.id % SLOTS) as usize];
    (handle.id != 0 && slot.id.load(Acquire) == handle.id).then_some(slot)
}

pub(crate) fn is_open(handle: pagequilt_allocator) -> bool {
    open_slot(handle).is_some()
}

/// The result is not kept past the exported function that asks for it.
#[inline(always)]
fn instance_of<'a>(handle: pagequilt_allocator) -> Option<&'a Instance> {
    // SAFETY: the instance lives until `remove`, which may not overlap another call on it.
    unsafe { open_slot(handle)?.instance.load(Acquire).as_ref() }
}

#[cold]
fn not_open(handle: pagequilt_allocator) -> Failure {
    if is_inherited(handle) {
        let message = "the allocator belongs to the parent of this forked process: start workers \
                       by spawning them, or open the allocator after the fork";
        return Failure::new(PAGEQUILT_FORKED, message);
    }
    Failure::new(PAGEQUILT_INVALID_HANDLE, "the allocator is closed, or was never opened")
}

#[cold]
fn nothing_to_end(handle: pagequilt_allocator) -> Outcome {
    if is_inherited(handle) { Ok(()) } else { Err(not_open(handle)) }
}

/// No other thread is in a call on this allocator.
pub(crate) unsafe fn remove(handle: pagequilt_allocator) -> Outcome {
    let Some((slot, instance)) = open_slot(handle).zip(instance_of(handle)) else {
        return nothing_to_end(handle);
    };
    if instance.is_in_callback() {
        let message = "an allocator cannot be closed from inside one of its callbacks";
        return Err(Failure::new(PAGEQUILT_IN_CALLBACK, message));
    }
    slot.id.compare_exchange(handle.id, 0, AcqRel, Acquire).map_err(|_| not_open(handle))?;
    // SAFETY: `insert` boxed it, only one thread can clear the id, and nobody is using it.
    drop(unsafe { Box::from_raw(slot.instance.swap(null_mut(), AcqRel)) });
    Ok(())
}

/// Runs `body` on the allocator that a handle names.
#[inline(always)]
pub(crate) fn ask<T>(
    handle: pagequilt_allocator,
    body: impl FnOnce(&Instance) -> Outcome<T>,
) -> Outcome<T> {
    body(instance_of(handle).ok_or_else(|| not_open(handle))?)
}

/// Runs the body of an exported function on the allocator that a handle names.
#[inline(always)]
pub(crate) fn with(
    handle: pagequilt_allocator,
    body: impl FnOnce(&Instance) -> Outcome,
) -> pagequilt_status {
    boundary(|| ask(handle, body))
}

/// [`with`], for a function that ends something. A forked child's destructors call these, so there
/// they succeed and do nothing.
#[inline(always)]
pub(crate) fn ending(
    handle: pagequilt_allocator,
    body: impl FnOnce(&Instance) -> Outcome,
) -> pagequilt_status {
    boundary(|| instance_of(handle).map_or_else(|| nothing_to_end(handle), body))
}
