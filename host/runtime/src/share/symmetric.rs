//! Symmetric memory, once its ranks have met: tables and signals.

use super::rendezvous::Resources;
use super::{Result, ShareError};
use crate::hal::{ErrorKind, Signals, StreamHandle};
use crate::{Address, Error, Feature, Span, StreamId};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// A buffer of one size on every rank of a [`Group`](super::Group), all of which every rank can
/// read and write.
///
/// It outlives its group and the other ranks. Dropping it waits for the device; during a capture
/// that cannot be done, and its memory stays until the allocator is dropped.
#[derive(Debug)]
pub struct SymmetricMemory {
    pub(super) rank: u32,
    pub(super) buffers: Vec<Span>,
    pub(super) pads: Vec<Span>,
    pub(super) tables: [Span; 2],
    /// A signal that comes after its time-out would let a later barrier pass early.
    pub(super) timed_out: AtomicBool,
    pub(super) resources: Resources,
}

impl SymmetricMemory {
    /// How many independent sets of signals there are.
    pub const CHANNELS: u32 = 32;
    /// The most ranks that a group can have.
    pub const MAX_RANKS: u32 = 72;
    /// The size of a signal pad. Word `channel * ranks + sender` is that sender's signal.
    pub const PAD_BYTES: u64 = 4 * (Self::CHANNELS * Self::MAX_RANKS) as u64;

    /// This rank's number.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> u32 {
        self.buffers.len() as u32
    }

    /// This rank's own buffer.
    pub fn buffer(&self) -> Span {
        self.buffers[self.rank as usize]
    }

    /// Every rank's buffer, at this rank's addresses.
    pub fn buffers(&self) -> &[Span] {
        &self.buffers
    }

    /// Every rank's signal pad, at this rank's addresses.
    pub fn pads(&self) -> &[Span] {
        &self.pads
    }

    /// The addresses of [`buffers`](Self::buffers), in device memory: a `void *const[ranks]`.
    pub fn buffer_table(&self) -> Span {
        self.tables[0]
    }

    /// The addresses of [`pads`](Self::pads), in device memory: a `uint32_t *const[ranks]`.
    pub fn pad_table(&self) -> Span {
        self.tables[1]
    }

    /// Queues a signal to rank `to`, which orders the stream's work so far before what follows that
    /// rank's wait. It first waits, for at most `timeout`, until the last one has been taken.
    pub fn put_signal(
        &self,
        stream: StreamId,
        to: u32,
        channel: u32,
        timeout: Duration,
    ) -> Result<()> {
        let ((signals, stream), word) = (self.signals(stream)?, self.word(to, channel, self.rank)?);
        Ok(signals.put_signal(stream, word, timeout)?)
    }

    /// Queues a wait, of at most `timeout`, for a signal from rank `from`.
    pub fn wait_signal(
        &self,
        stream: StreamId,
        from: u32,
        channel: u32,
        timeout: Duration,
    ) -> Result<()> {
        let ((signals, stream), word) =
            (self.signals(stream)?, self.word(self.rank, channel, from)?);
        Ok(signals.wait_signal(stream, word, timeout)?)
    }

    /// Queues a signal to every other rank, then a wait of at most `timeout` for each of theirs.
    /// Once [`finish`](Self::finish) has reported a time-out, barriers are refused.
    pub fn barrier(&self, stream: StreamId, channel: u32, timeout: Duration) -> Result<()> {
        self.word(self.rank, channel, self.rank)?;
        if self.timed_out.load(Ordering::Relaxed) {
            return Err(ShareError::Broken);
        }
        let others = || (1..self.ranks()).map(|step| (self.rank + step) % self.ranks());
        others().try_for_each(|rank| self.put_signal(stream, rank, channel, timeout))?;
        others().try_for_each(|rank| self.wait_signal(stream, rank, channel, timeout))
    }

    /// Waits for the stream. Fails with [`ShareError::TimedOut`] if one of its signals gave up
    /// since the last call; the work after that signal ran all the same. That may be a signal of
    /// other memory on the same stream, so after a time-out trust none that the stream signalled.
    pub fn finish(&self, stream: StreamId) -> Result<()> {
        let (signals, stream) = self.signals(stream)?;
        match signals.finish_signals(stream) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                self.timed_out.store(true, Ordering::Relaxed);
                Err(ShareError::TimedOut)
            }
            outcome => Ok(outcome?),
        }
    }

    fn signals(&self, stream: StreamId) -> Result<(&dyn Signals, StreamHandle)> {
        let allocator = &self.resources.allocator;
        let signals = allocator.device().signals().ok_or(Error::Unsupported(Feature::Signals))?;
        Ok((signals, allocator.stream_handle(stream)?))
    }

    fn word(&self, receiver: u32, channel: u32, sender: u32) -> Result<Address> {
        let (rank, ranks) = (receiver.max(sender), self.ranks());
        if rank >= ranks {
            return Err(ShareError::BadRank { rank, ranks });
        }
        if channel >= Self::CHANNELS {
            return Err(ShareError::BadChannel(channel));
        }
        let offset = 4 * u64::from(channel * ranks + sender);
        Ok(self.pads[receiver as usize].range(offset, 4)?.address())
    }
}
