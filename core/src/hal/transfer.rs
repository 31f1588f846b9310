use super::{Result, StreamHandle};
use crate::Address;
use core::time::Duration;

/// Fills and copies. A range may cross page borders.
pub trait Transfer {
    /// Queues a fill of any range: the byte at address `a` becomes byte `a % 4` of
    /// `word.to_le_bytes()`.
    fn fill(&self, stream: StreamHandle, at: Address, bytes: u64, word: u32) -> Result<()>;

    /// Queues a copy between ranges that do not overlap.
    fn copy(&self, stream: StreamHandle, from: Address, to: Address, bytes: u64) -> Result<()>;

    /// Copies to the host after the stream's queued work, and waits for the copy.
    fn read(&self, stream: StreamHandle, from: Address, to: &mut [u8]) -> Result<()>;

    /// Copies from the host after the stream's queued work, and waits for the copy.
    fn write(&self, stream: StreamHandle, from: &[u8], to: Address) -> Result<()>;
}

/// A buffer of pinned host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HostHandle(pub u64);

/// Pinned host memory, where a paused pool's contents wait.
pub trait HostMemory {
    /// Takes pinned host memory.
    fn allocate_host(&self, bytes: u64) -> Result<HostHandle>;

    /// Gives back a buffer that no queued copy uses.
    fn free_host(&self, buffer: HostHandle) -> Result<()>;

    /// Queues a copy from the device to `offset` in the buffer.
    fn save(
        &self,
        stream: StreamHandle,
        from: Address,
        to: HostHandle,
        offset: u64,
        bytes: u64,
    ) -> Result<()>;

    /// Queues a copy from `offset` in the buffer to the device.
    fn restore(
        &self,
        stream: StreamHandle,
        from: HostHandle,
        offset: u64,
        to: Address,
        bytes: u64,
    ) -> Result<()>;
}

/// Queued checks, which show that no other block's work wrote to a block. The allocator does not
/// use them; the conformance suite and `pagequilt replay --verify` do.
pub trait Probe {
    /// Queues a check that a range holds what [`Transfer::fill`] with `word` puts there.
    fn check(&self, stream: StreamHandle, at: Address, bytes: u64, word: u32) -> Result<()>;

    /// Queues work that takes about this long, so that the stream lags behind the host.
    fn delay(&self, stream: StreamHandle, duration: Duration) -> Result<()>;

    /// Waits for the device, and gives a count that is zero only if every check so far passed.
    fn mismatches(&self) -> Result<u64>;
}
