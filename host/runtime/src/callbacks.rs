//! Which of the program's callbacks this thread is inside. A callback may call its allocator, and
//! without this a request from there could call it again until the stack ran out.

use crate::Os;
use std::cell::Cell;
use std::ptr::null;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Callback {
    Reclaim,
    /// The `allocate` of the custom backing with this key.
    TakeSegment(u64),
    /// The release hook, or a custom backing's `free`.
    ReleaseSegment,
    /// The destructor of a custom backing.
    DropBacking,
}

/// One link of a list that runs through the thread's stack, innermost first.
struct Frame {
    platform: *const Os,
    callback: Callback,
    outer: *const Frame,
}

thread_local! {
    /// It needs no destructor, so it still works while the thread ends.
    static INNERMOST: Cell<*const Frame> = const { Cell::new(null()) };
}

/// Unlinks a frame, also when its callback panics.
struct Linked<'a>(&'a Frame);

impl Drop for Linked<'_> {
    fn drop(&mut self) {
        INNERMOST.set(self.0.outer);
    }
}

pub(crate) fn run<R>(platform: &Os, callback: Callback, call: impl FnOnce() -> R) -> R {
    let frame = Frame { platform, callback, outer: INNERMOST.get() };
    let linked = Linked(&frame);
    INNERMOST.set(linked.0);
    call()
}

/// Whether this thread is inside such a callback of this platform's allocator, at any depth.
pub(crate) fn is_inside(platform: &Os, wanted: impl Fn(Callback) -> bool) -> bool {
    let mut next = INNERMOST.get();
    // SAFETY: a frame is in the list only while the `run` that owns it is on this thread's stack.
    while let Some(frame) = unsafe { next.as_ref() } {
        if std::ptr::eq(frame.platform, platform) && wanted(frame.callback) {
            return true;
        }
        next = frame.outer;
    }
    false
}
