//! Allocating and freeing.

use crate::arguments::{self, Versioned, pointer, read_versioned, required, unknown};
use crate::handles::{pagequilt_allocator, pagequilt_lease, pagequilt_pool, pagequilt_stream};
use crate::registry::{Memory, ending, with};
use crate::status::{Outcome, pagequilt_status};
use pagequilt_runtime::{Request, Tag, Wait};
use std::ffi::c_void;
use std::mem::MaybeUninit;

/// The request does whatever it takes.
pub const PAGEQUILT_WAIT_ANYTHING: u32 = 0;
/// The request may call the driver, but the thread never waits for queued work.
pub const PAGEQUILT_WAIT_NO_HOST_WAIT: u32 = 1;
/// The request takes only cached memory, with no driver call.
pub const PAGEQUILT_WAIT_CACHED_ONLY: u32 = 2;

pub(crate) fn wait_policy(wait: u32) -> Outcome<Wait> {
    match wait {
        PAGEQUILT_WAIT_ANYTHING => Ok(Wait::Anything),
        PAGEQUILT_WAIT_NO_HOST_WAIT => Ok(Wait::NoHostWait),
        PAGEQUILT_WAIT_CACHED_ONLY => Ok(Wait::CachedOnly),
        other => Err(unknown("wait", other)),
    }
}

/// A request with all its options. Zero is the default of each.
#[repr(C)]
#[derive(Debug, Default)]
pub struct pagequilt_request {
    /// The struct's sizeof.
    pub struct_size: usize,
    /// How many bytes.
    pub size: u64,
    /// The stream whose work will use the block.
    pub stream: pagequilt_stream,
    /// The pool to take it from, instead of the one that the stream is routed to.
    pub pool: pagequilt_pool,
    /// A power of two up to 1 GiB. A block is always aligned to the `quantum` setting.
    pub alignment: u64,
    /// A label for listings and the out-of-memory message: a number, or up to eight characters.
    pub tag: u64,
    /// One of PAGEQUILT_WAIT_*.
    pub wait: u32,
    /// Must be zero.
    pub reserved: u32,
}

// SAFETY: it is `repr(C)`, and all numbers.
unsafe impl Versioned for pagequilt_request {
    const FIRST_SIZE: usize = 56;
}

/// Allocates `size` bytes for work that is queued on `stream` from now on. A request for 0 bytes
/// gets an address of its own.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_allocate(
    allocator: pagequilt_allocator,
    size: u64,
    stream: pagequilt_stream,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> pagequilt_status {
    with(allocator, |allocator| {
        let address = required(address, "address")?;
        address.write(pointer(allocator.allocate(size, stream.into())?.address()));
        Ok(())
    })
}

/// Allocates with a pool, an alignment, a tag or a wait policy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_allocate_with(
    allocator: pagequilt_allocator,
    request: *const pagequilt_request,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> pagequilt_status {
    // SAFETY: the caller passes its struct.
    unsafe { allocate_as(allocator, request, address, |request| request) }
}

/// As pagequilt_allocate_with, but it fails at the limit rather than spill to host memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_allocate_on_device(
    allocator: pagequilt_allocator,
    request: *const pagequilt_request,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> pagequilt_status {
    // SAFETY: the caller passes its struct.
    unsafe { allocate_as(allocator, request, address, Request::on_device) }
}

/// `request` is null, or a struct of the size that it states.
#[inline(always)]
unsafe fn allocate_as(
    allocator: pagequilt_allocator,
    request: *const pagequilt_request,
    address: Option<&mut MaybeUninit<*mut c_void>>,
    options: impl FnOnce(Request) -> Request,
) -> pagequilt_status {
    with(allocator, |allocator| {
        let address = required(address, "address")?;
        // SAFETY: the caller passes its struct.
        let asked = unsafe { read_versioned(request, "request") }?;
        if asked.reserved != 0 {
            return Err(unknown("reserved", asked.reserved));
        }
        let wait = wait_policy(asked.wait)?;
        let mut request = Request::new(asked.size, asked.stream.into())
            .aligned(asked.alignment.max(1))
            .tagged(Tag(asked.tag))
            .waiting(wait);
        if let Some(pool) = asked.pool.into() {
            request = request.in_pool(pool);
        }
        address.write(pointer(allocator.allocate_with(options(request))?.address()));
        Ok(())
    })
}

/// Frees a block, without waiting and without touching any stream. The stream that allocated it may
/// reuse it at once, and others once the work queued so far has ended.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_free(
    allocator: pagequilt_allocator,
    address: *mut c_void,
) -> pagequilt_status {
    ending(allocator, |instance| match &instance.memory {
        Memory::Device(allocator) => Ok(allocator.free_address(arguments::address(address))?),
        Memory::Pinned(pinned) => Ok(pinned.free(arguments::address(address))?),
    })
}

/// Frees a block whose last use is on `stream`, and fences that stream unless it is long-lived.
/// Other streams can then have the block even if this one is destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_free_on(
    allocator: pagequilt_allocator,
    address: *mut c_void,
    stream: pagequilt_stream,
) -> pagequilt_status {
    ending(allocator, |allocator| {
        Ok(allocator.free_on(allocator.block_at(arguments::address(address))?, stream.into())?)
    })
}

/// Notes that work on `stream` uses the block too, so that after its free it is not reused until
/// that work has ended. Ordering that work after the block's own is the caller's job.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_record_stream(
    allocator: pagequilt_allocator,
    address: *const c_void,
    stream: pagequilt_stream,
) -> pagequilt_status {
    with(allocator, |allocator| {
        let block = allocator.block_at(arguments::address(address))?;
        Ok(allocator.record_stream(&block, stream.into())?)
    })
}

/// Keeps a live block's memory from being reused or moved, even after its free, until the lease is
/// ended. It is for work that the allocator cannot see, such as a graph's.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_lease_begin(
    allocator: pagequilt_allocator,
    address: *const c_void,
    lease: Option<&mut MaybeUninit<pagequilt_lease>>,
) -> pagequilt_status {
    with(allocator, |allocator| {
        let lease = required(lease, "lease")?;
        lease.write(allocator.lease(&allocator.block_at(arguments::address(address))?)?.into());
        Ok(())
    })
}

/// Ends a lease, once the work that it stood for has ended.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_lease_end(
    allocator: pagequilt_allocator,
    lease: pagequilt_lease,
) -> pagequilt_status {
    ending(allocator, |allocator| Ok(allocator.end_lease(lease.into())?))
}

/// Gives the size that a live block was allocated with.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_block_size(
    allocator: pagequilt_allocator,
    address: *const c_void,
    size: Option<&mut MaybeUninit<u64>>,
) -> pagequilt_status {
    with(allocator, |allocator| {
        required(size, "size")?.write(allocator.block_at(arguments::address(address))?.size());
        Ok(())
    })
}
