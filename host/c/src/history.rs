//! The history of events.

use crate::arguments::{pointer, required};
use crate::handles::{pagequilt_allocator, pagequilt_stream};
use crate::registry::{ask, with};
use crate::status::{boundary, pagequilt_status};
use pagequilt_runtime::inspect::{Event, EventKind};
use std::ffi::c_void;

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
    /// Zero.
    pub reserved: u32,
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
        reserved: 0,
    })
}

/// Starts or stops recording into a ring of the last `capacity_history` events. Starting clears it.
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
    boundary(|| {
        let mut events = Vec::new();
        let visit = ask(allocator, |allocator| {
            required(visit, "visit").inspect(|_| allocator.drain_history(&mut events))
        })?;
        // SAFETY: the caller gave this function for this context.
        events.iter().filter_map(describe).for_each(|event| unsafe { visit(context, &event) });
        Ok(())
    })
}
