//! How messages and descriptors travel.

use super::{Message, Result, ShareError};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

/// What [`Transport::receive`] gives.
#[derive(Debug)]
#[non_exhaustive]
pub struct Packet {
    /// One whole message.
    pub bytes: Vec<u8>,
    /// This process's copy of the descriptor that was sent with it.
    pub descriptor: Option<OwnedFd>,
}

impl Packet {
    /// The most bytes that a transport must carry in one packet.
    pub const MAX_BYTES: usize = 512;

    /// What has been received.
    pub fn new(bytes: Vec<u8>, descriptor: Option<OwnedFd>) -> Self {
        Self { bytes, descriptor }
    }
}

/// A connection between two processes that delivers packets whole and in order.
///
/// A call that runs out of time fails with [`ShareError::TimedOut`]; `Duration::MAX` never does.
/// Once the other end is dropped or its process dies, and only then, calls fail with
/// [`ShareError::Closed`], after what was sent has been received. That is what ends its leases.
///
/// Between threads, a pair of channels will do:
///
/// ```
/// use pagequilt_runtime::share::{Group, Packet, ShareError, Transport};
/// use std::os::fd::BorrowedFd;
/// use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
/// use std::time::Duration;
///
/// struct Channels(Sender<Packet>, Receiver<Packet>);
///
/// impl Transport for Channels {
///     fn send(&mut self, bytes: &[u8], descriptor: Option<BorrowedFd<'_>>, _: Duration)
///     -> Result<(), ShareError> {
///         let copy = descriptor.map(|it| it.try_clone_to_owned()).transpose()?;
///         self.0.send(Packet::new(bytes.to_vec(), copy)).map_err(|_| ShareError::Closed)
///     }
///
///     fn receive(&mut self, timeout: Duration) -> Result<Packet, ShareError> {
///         self.1.recv_timeout(timeout).map_err(|error| match error {
///             RecvTimeoutError::Timeout => ShareError::TimedOut,
///             RecvTimeoutError::Disconnected => ShareError::Closed,
///         })
///     }
/// }
///
/// let gather = |rank: u32, link: Channels| {
///     Group::over(rank, vec![Box::new(link)], Duration::MAX)?.all_gather(&[rank as u8])
/// };
/// let ((to_one, from_zero), (to_zero, from_one)) = (channel(), channel());
/// std::thread::spawn(move || gather(1, Channels(to_zero, from_zero)));
/// assert_eq!(gather(0, Channels(to_one, from_one))?, [[0], [1]]);
/// # Ok::<(), ShareError>(())
/// ```
pub trait Transport: Send {
    /// Sends at most [`Packet::MAX_BYTES`], and a copy of the descriptor.
    fn send(
        &mut self,
        bytes: &[u8],
        descriptor: Option<BorrowedFd<'_>>,
        timeout: Duration,
    ) -> Result<()>;

    /// Waits for the next packet.
    fn receive(&mut self, timeout: Duration) -> Result<Packet>;
}

/// A message, and the descriptor that came with it.
pub(super) type Received = (Message, Option<OwnedFd>);

/// The end of a time-out, unless that is beyond the clock.
#[derive(Clone, Copy, Debug)]
pub(super) struct Deadline(Option<Instant>);

impl Deadline {
    pub(super) const NEVER: Self = Self(None);

    pub(super) fn after(timeout: Duration) -> Self {
        Self(Instant::now().checked_add(timeout))
    }

    pub(super) fn left(self) -> Duration {
        self.0.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()))
    }

    /// Sleeps a little, before another try at something that cannot be waited for.
    pub(super) fn pause(self) -> Result<()> {
        match self.left() {
            Duration::ZERO => Err(ShareError::TimedOut),
            left => {
                std::thread::sleep(left.min(Duration::from_millis(1)));
                Ok(())
            }
        }
    }
}

impl dyn Transport + '_ {
    pub(super) fn send_message(
        &mut self,
        message: &Message,
        descriptor: Option<BorrowedFd<'_>>,
        deadline: Deadline,
    ) -> Result<()> {
        self.send(&message.to_bytes(), descriptor, deadline.left())
    }

    /// A [`Message::Failed`] becomes [`ShareError::Refused`].
    pub(super) fn receive_message(&mut self, deadline: Deadline) -> Result<Received> {
        let packet = self.receive(deadline.left())?;
        match Message::parse(&packet.bytes)? {
            Message::Failed(reason) => Err(ShareError::Refused(reason)),
            message => Ok((message, packet.descriptor)),
        }
    }
}
