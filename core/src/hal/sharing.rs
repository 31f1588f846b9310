use super::{PageHandle, Result, StreamHandle};
use crate::Address;
use core::time::Duration;

/// A POSIX file descriptor that names a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OsHandle(pub i32);

/// Passing pages to other processes. A page's memory lives while any handle or descriptor names it.
pub trait Sharing {
    /// Opens a new descriptor, which the caller owns and closes, for a page that was created
    /// [exportable](super::PageFlags::EXPORTABLE).
    fn export_page(&self, page: PageHandle) -> Result<OsHandle>;

    /// Takes a handle to the page, of size `bytes`, behind a descriptor. The caller still owns the
    /// descriptor, and keeps it open until access to the page's mapping has been granted.
    fn import_page(&self, descriptor: OsHandle, bytes: u64) -> Result<PageHandle>;
}

/// One-bit signals in aligned 32-bit words that several ranks map. A signal orders the sender's
/// earlier work before the receiver's later work.
pub trait Signals {
    /// Queues: wait until the word is 0, then make it 1.
    fn put_signal(&self, stream: StreamHandle, word: Address, timeout: Duration) -> Result<()>;

    /// Queues: wait until the word is 1, then make it 0.
    fn wait_signal(&self, stream: StreamHandle, word: Address, timeout: Duration) -> Result<()>;

    /// Waits for the stream. Fails with [`TimedOut`](super::ErrorKind::TimedOut) if one of its
    /// signals gave up since the last call; the device stays usable. Until then, each signal after
    /// the one that gave up is tried only once, so that time-outs do not add up.
    fn finish_signals(&self, stream: StreamHandle) -> Result<()>;
}
