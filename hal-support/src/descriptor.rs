//! Owning a descriptor that came through the device traits.
//!
//! [`Sharing::export_page`](pagequilt::hal::Sharing::export_page) gives a bare number, and a HAL in
//! safe code could give one that something else owns, so closing it would be unsound. A HAL proves
//! that the descriptor was its to give by passing it through [`hand_over`].
//!
//! ```
//! use pagequilt::hal::OsHandle;
//! use pagequilt_hal_support::descriptor::{hand_over, receive};
//! use std::{fs::File, io};
//!
//! let export = || io::Result::Ok(hand_over(File::open("/dev/null")?.into()));
//! assert!(receive(export, |&handle| handle)?.1.is_some());
//! let lie = || export().map(|_| OsHandle(1));
//! assert!(receive(lie, |&handle| handle)?.1.is_none());
//! # Ok::<(), io::Error>(())
//! ```

use pagequilt::hal::OsHandle;
use std::cell::Cell;
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};

thread_local! {
    static HANDED_OVER: Cell<Option<OsHandle>> = const { Cell::new(None) };
}

/// Gives up a descriptor, as the result of `export_page` on this thread.
pub fn hand_over(descriptor: OwnedFd) -> OsHandle {
    let handle = OsHandle(descriptor.into_raw_fd());
    HANDED_OVER.set(Some(handle));
    handle
}

/// Runs a call that exports a page, and owns the descriptor in its result if that is the one which
/// was last [handed over](hand_over) during the call. Any other must be left open.
pub fn receive<T, E>(
    export: impl FnOnce() -> Result<T, E>,
    handle_of: impl FnOnce(&T) -> OsHandle,
) -> Result<(T, Option<OwnedFd>), E> {
    HANDED_OVER.set(None);
    let exported = export()?;
    let handed_over = HANDED_OVER.take().filter(|&handle| handle == handle_of(&exported));
    // SAFETY: its owner gave it up during the call, and taking the note makes this its only taker.
    Ok((exported, handed_over.map(|handle| unsafe { OwnedFd::from_raw_fd(handle.0) })))
}
