//! The pair of functions that PyTorch's `CUDAPluggableAllocator` loads.

use crate::arguments::{self, pointer, required};
use crate::handles::pagequilt_allocator;
use crate::registry::{self, with};
use crate::status::{Failure, Outcome, boundary, pagequilt_status};
use crate::streams::adopt;
use pagequilt_runtime::{Allocator, Device, DeviceChoice, StreamId};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

static ALLOCATORS: Mutex<BTreeMap<c_int, pagequilt_allocator>> = Mutex::new(BTreeMap::new());

/// By device and native stream.
static STREAMS: Mutex<BTreeMap<(c_int, usize), StreamId>> = Mutex::new(BTreeMap::new());

fn get_or_insert<K: Ord, V: Copy>(
    map: &Mutex<BTreeMap<K, V>>,
    key: K,
    create: impl FnOnce() -> Outcome<V>,
) -> Outcome<V> {
    match map.lock().entry(key) {
        Entry::Occupied(entry) => Ok(*entry.get()),
        Entry::Vacant(entry) => Ok(*entry.insert(create()?)),
    }
}

fn allocator_of(device: c_int) -> Outcome<pagequilt_allocator> {
    get_or_insert(&ALLOCATORS, device, || {
        let ordinal = device.try_into().map_err(|_| Failure::argument("`device` is negative"))?;
        let device = Device::open(DeviceChoice::Cuda(ordinal))
            .or_else(|no_cuda| Device::open(DeviceChoice::Hip(ordinal)).map_err(|_| no_cuda))?;
        registry::insert(Allocator::builder().build(device)?)
    })
}

/// Gives the allocator behind the pluggable pair for one GPU, to trim it or read its statistics.
/// It is opened on first use, with the environment's settings. Do not close it.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_pluggable_allocator(
    device: c_int,
    allocator: Option<&mut MaybeUninit<pagequilt_allocator>>,
) -> pagequilt_status {
    boundary(|| {
        required(allocator, "allocator")?.write(allocator_of(device)?);
        Ok(())
    })
}

/// Allocates for a native stream of a GPU, or returns null and sets the last error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_pluggable_alloc(
    size: usize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    let mut address = null_mut();
    boundary(|| {
        with(allocator_of(device)?, |allocator| {
            // SAFETY: the stream lives during this call, and is touched only during such calls.
            let adopt = || unsafe { adopt(allocator, stream, 0) };
            let stream = get_or_insert(&STREAMS, (device, stream.addr()), adopt)?;
            address = pointer(allocator.allocate(size as u64, stream)?.address());
            Ok(())
        });
        Ok(())
    });
    address
}

/// Frees what pagequilt_pluggable_alloc gave. The size and the stream are not used. A bad address
/// only sets the last error.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_pluggable_free(
    address: *mut c_void,
    _size: usize,
    device: c_int,
    _stream: *mut c_void,
) {
    boundary(|| {
        with(allocator_of(device)?, |allocator| {
            Ok(allocator.free_address(arguments::address(address))?)
        });
        Ok(())
    });
}
