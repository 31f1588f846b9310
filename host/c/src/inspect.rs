//! Listings of blocks, and the history.

use crate::arguments::{self, Versioned, pointer, required, write_versioned};
use crate::handles::{pagequilt_allocator, pagequilt_pool, pagequilt_stream};
use crate::registry::with;
use crate::status::pagequilt_status;
use pagequilt_runtime::Error;
use pagequilt_runtime::inspect::{BlockInfo, BlockState, Event, EventKind};
use std::ffi::c_void;

/// The block is allocated.
pub const PAGEQUILT_BLOCK_LIVE: u32 = 0;
/// The block was freed, but another stream may still use it.
pub const PAGEQUILT_BLOCK_PENDING: u32 = 1;
/// The block is cached for reuse.
pub const PAGEQUILT_BLOCK_FREE: u32 = 2;
/// The addresses have no memory behind them.
pub const PAGEQUILT_BLOCK_UNMAPPED: u32 = 3;

/// A block was allocated.
pub const PAGEQUILT_EVENT_ALLOCATE: u32 = 0;
/// A block was freed.
pub const PAGEQUILT_EVENT_FREE: u32 = 1;
/// A block was used on another stream.
pub const PAGEQUILT_EVENT_USE: u32 = 2;
/// Pages came to back a range of addresses.
pub const PAGEQUILT_EVENT_MAP: u32 = 3;
/// Pages left a range of addresses.
pub const PAGEQUILT_EVENT_UNMAP: u32 = 4;
/// A plain segment was taken.
pub const PAGEQUILT_EVENT_SEGMENT_ALLOCATE: u32 = 5;
/// A plain segment was given back.
pub const PAGEQUILT_EVENT_SEGMENT_FREE: u32 = 6;
/// The whole device was synchronised.
pub const PAGEQUILT_EVENT_SYNCHRONIZE: u32 = 7;
/// A request did not fit.
pub const PAGEQUILT_EVENT_OUT_OF_MEMORY: u32 = 8;

/// One range of addresses.
#[repr(C)]
#[derive(Debug, Default)]
pub struct pagequilt_block_info {
    /// The struct's sizeof.
    pub struct_size: usize,
    /// The first byte.
    pub address: *mut c_void,
    /// The bytes that it takes up.
    pub size: u64,
    /// The size that was asked for, if it is live.
    pub requested: u64,
    /// The stream that allocated or owns it, if any.
    pub stream: pagequilt_stream,
    /// Its pool.
    pub pool: pagequilt_pool,
    /// Its label, if it is live.
    pub tag: u64,
    /// The start of its reserved range or plain segment.
    pub region: *mut c_void,
    /// The size of the region's pages, or 0 if it has none.
    pub page_size: u64,
    /// One of PAGEQUILT_BLOCK_*.
    pub state: u32,
    /// 1 if the region serves requests up to 1 MiB, else 0.
    pub small: u32,
}

// SAFETY: it is `repr(C)`, and its numbers and pointers can have any value.
unsafe impl Versioned for pagequilt_block_info {}

impl From<BlockInfo> for pagequilt_block_info {
    fn from(block: BlockInfo) -> Self {
        Self {
            struct_size: size_of::<Self>(),
            address: pointer(block.address),
            size: block.size,
            requested: block.requested,
            stream: block.stream.map(Into::into).unwrap_or_default(),
            pool: block.pool.into(),
            tag: block.tag.0,
            region: pointer(block.region),
            page_size: block.page_size,
            state: match block.state {
                BlockState::Live => PAGEQUILT_BLOCK_LIVE,
                BlockState::Pending => PAGEQUILT_BLOCK_PENDING,
                BlockState::Free => PAGEQUILT_BLOCK_FREE,
                _ => PAGEQUILT_BLOCK_UNMAPPED,
            },
            small: block.small.into(),
        }
    }
}

/// One entry of the history.
#[repr(C)]
#[derive(Debug)]
pub struct pagequilt_event {
    /// The struct's sizeof.
    pub struct_size: usize,
    /// Where it happened, or null.
    pub address: *mut c_void,
    /// To how many bytes; for a block, as requested.
    pub size: u64,
    /// On which stream, if any.
    pub stream: pagequilt_stream,
    /// The block's label.
    pub tag: u64,
    /// One of PAGEQUILT_EVENT_*. Later versions may add kinds.
    pub kind: u32,
}

fn describe(event: &Event) -> Option<pagequilt_event> {
    Some(pagequilt_event {
        struct_size: size_of::<pagequilt_event>(),
        address: pointer(event.address),
        size: event.size,
        stream: event.stream.map(Into::into).unwrap_or_default(),
        tag: event.tag.0,
        kind: match event.kind {
            EventKind::Allocate => PAGEQUILT_EVENT_ALLOCATE,
            EventKind::Free => PAGEQUILT_EVENT_FREE,
            EventKind::Use => PAGEQUILT_EVENT_USE,
            EventKind::Map => PAGEQUILT_EVENT_MAP,
            EventKind::Unmap => PAGEQUILT_EVENT_UNMAP,
            EventKind::SegmentAllocate => PAGEQUILT_EVENT_SEGMENT_ALLOCATE,
            EventKind::SegmentFree => PAGEQUILT_EVENT_SEGMENT_FREE,
            EventKind::Synchronize => PAGEQUILT_EVENT_SYNCHRONIZE,
            EventKind::OutOfMemory => PAGEQUILT_EVENT_OUT_OF_MEMORY,
            _ => return None,
        },
    })
}

/// Describes the block, in any state, that covers `address`. It may look at every block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_lookup(
    allocator: pagequilt_allocator,
    address: *const c_void,
    info: *mut pagequilt_block_info,
) -> pagequilt_status {
    with(allocator, |allocator| {
        let address = arguments::address(address);
        let block = allocator.lookup(address).ok_or(Error::UnknownAddress(address))?;
        // SAFETY: the caller passes its struct.
        unsafe { write_versioned(info, "info", block.into()) }
    })
}

/// Calls `visit`, under no lock, with every block as it was at one moment: region by region, each
/// in address order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_visit_blocks(
    allocator: pagequilt_allocator,
    visit: Option<unsafe extern "C" fn(context: *mut c_void, block: &pagequilt_block_info)>,
    context: *mut c_void,
) -> pagequilt_status {
    with(allocator, |allocator| {
        let (visit, mut blocks) = (required(visit, "visit")?, Vec::new());
        allocator.blocks(&mut blocks);
        // SAFETY: the caller gave this function for this context.
        blocks.into_iter().for_each(|block: BlockInfo| unsafe { visit(context, &block.into()) });
        Ok(())
    })
}

/// Starts or stops recording into a ring of the last million events. Starting clears it.
#[unsafe(no_mangle)]
pub extern "C" fn pagequilt_history_record(
    allocator: pagequilt_allocator,
    on: bool,
) -> pagequilt_status {
    with(allocator, |allocator| {
        allocator.record_history(on);
        Ok(())
    })
}

/// Takes the recorded events out of the ring, and calls `visit`, under no lock, with each in turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagequilt_history_drain(
    allocator: pagequilt_allocator,
    visit: Option<unsafe extern "C" fn(context: *mut c_void, event: &pagequilt_event)>,
    context: *mut c_void,
) -> pagequilt_status {
    with(allocator, |allocator| {
        let (visit, mut events) = (required(visit, "visit")?, Vec::new());
        allocator.drain_history(&mut events);
        // SAFETY: the caller gave this function for this context.
        events.iter().filter_map(describe).for_each(|event| unsafe { visit(context, &event) });
        Ok(())
    })
}
