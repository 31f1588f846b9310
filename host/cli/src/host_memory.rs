//! Ending with the cause when the host's memory runs out, where Rust would abort with a size.
#![allow(unsafe_code, reason = "a global allocator has no safe form")]

use crate::text::warn;
use std::alloc::{GlobalAlloc, Layout, System};

#[global_allocator]
static ALLOCATOR: Explaining = Explaining;

struct Explaining;

// SAFETY: every call goes to `System` unchanged, and `checked` does not unwind.
unsafe impl GlobalAlloc for Explaining {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` needs.
        checked(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as for `alloc`.
        checked(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: `old` came from `System`, as all that this allocator hands out does.
        checked(unsafe { System.realloc(old, layout, bytes) })
    }

    unsafe fn dealloc(&self, old: *mut u8, layout: Layout) {
        // SAFETY: as for `realloc`.
        unsafe { System.dealloc(old, layout) }
    }
}

fn checked(memory: *mut u8) -> *mut u8 {
    if memory.is_null() {
        // Standard error has no buffer, so this allocates nothing.
        warn(
            "this input needs more host memory than the process may have; check its limit on \
             addresses (`ulimit -v`), or record a shorter history",
        );
        std::process::exit(2);
    }
    memory
}
