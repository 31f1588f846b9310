//! Collective calls. In each round every rank sends one message to every other. A rank that has
//! failed sends its error instead, so that no rank is left waiting and all stay in step.

use super::transport::{Deadline, Received};
use super::{Message, MessageError, Result, ShareError, SymmetricMemory, Transport};
use std::collections::BTreeMap;
use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::Duration;

/// One rank's connections to the others. All ranks make the same calls, in the same order.
///
/// If one rank fails at its own part of a call, the call fails for all and the group goes on. If a
/// rank is late, dies or sends a malformed message, the group is [broken](ShareError::Broken) for
/// good.
pub struct Group {
    rank: u32,
    ranks: u32,
    timeout: Duration,
    pub(super) links: BTreeMap<u32, Box<dyn Transport>>,
}

impl Group {
    /// The most that one rank can give to an [`all_gather`](Self::all_gather).
    pub const MAX_PART_BYTES: usize = Message::MAX_PAYLOAD;

    /// Forms a group over the program's own transports: one to each other rank, in their order.
    /// This call, and each later one, waits at most `timeout` for the others.
    pub fn over(rank: u32, links: Vec<Box<dyn Transport>>, timeout: Duration) -> Result<Self> {
        let ranks = u32::try_from(links.len() + 1).unwrap_or(u32::MAX);
        let mut group = Self::unconnected(rank, ranks, timeout)?;
        group.links = group.others().zip(links).collect();
        group.handshake(group.deadline())?;
        Ok(group)
    }

    pub(super) fn unconnected(rank: u32, ranks: u32, timeout: Duration) -> Result<Self> {
        if rank >= ranks || ranks > SymmetricMemory::MAX_RANKS {
            return Err(ShareError::BadRank { rank, ranks });
        }
        Ok(Self { rank, ranks, timeout, links: BTreeMap::new() })
    }

    /// This rank's number.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> u32 {
        self.ranks
    }

    /// Gives every rank's `data`, in order of rank: a ticket, say, or nothing, for a barrier on the
    /// host. Each part is at most [`MAX_PART_BYTES`](Self::MAX_PART_BYTES).
    pub fn all_gather(&mut self, data: &[u8]) -> Result<Vec<Vec<u8>>> {
        let deadline = self.deadline();
        if data.len() > Self::MAX_PART_BYTES {
            return Err(self.fail_round(MessageError::Oversized.into(), deadline));
        }
        let mut parts =
            self.round(&Message::Data(data.to_vec()), None, deadline, |_, received| {
                if let Message::Data(part) = received.0 {
                    Ok(part)
                } else {
                    Err(ShareError::Unexpected)
                }
            })?;
        parts.insert(self.rank as usize, data.to_vec());
        Ok(parts)
    }

    pub(super) fn others(&self) -> impl Iterator<Item = u32> + use<> {
        (0..self.rank).chain(self.rank + 1..self.ranks)
    }

    pub(super) fn deadline(&self) -> Deadline {
        Deadline::after(self.timeout)
    }

    pub(super) fn hello(&self) -> Message {
        Message::Hello { rank: self.rank, ranks: self.ranks }
    }

    pub(super) fn handshake(&mut self, deadline: Deadline) -> Result<()> {
        let (hello, ranks) = (self.hello(), self.ranks);
        let greeted =
            self.round(&hello, None, deadline, |rank, it| check_hello(&it.0, rank, ranks));
        greeted.map(drop)
    }

    /// Sends `message` to every other rank, and gives what `read` makes of theirs, in order.
    pub(super) fn round<T>(
        &mut self,
        message: &Message,
        descriptor: Option<BorrowedFd<'_>>,
        deadline: Deadline,
        mut read: impl FnMut(u32, Received) -> Result<T>,
    ) -> Result<Vec<T>> {
        if self.links.len() + 1 != self.ranks as usize {
            return Err(ShareError::Broken);
        }
        for (&rank, link) in &mut self.links {
            match link.send_message(message, descriptor, deadline) {
                // A rank that has closed its end may have sent its error first: read that below.
                Ok(()) | Err(ShareError::Closed) => {}
                Err(error) => return Err(self.abort(error.of_rank(rank))),
            }
        }
        let (mut answers, mut refusal) = (Vec::new(), None);
        for (&rank, link) in &mut self.links {
            match link.receive_message(deadline).and_then(|received| read(rank, received)) {
                Ok(answer) => answers.push(answer),
                Err(error @ ShareError::Refused(_)) => {
                    refusal = refusal.or(Some(error.of_rank(rank)))
                }
                Err(error) => return Err(self.abort(error.of_rank(rank))),
            }
        }
        refusal.map_or(Ok(answers), Err)
    }

    /// Takes part in a round by sending this rank's error, and returns that error.
    pub(super) fn fail_round(&mut self, error: ShareError, deadline: Deadline) -> ShareError {
        let _ = self.round(&Message::failure(&error), None, deadline, |_, _| Ok(()));
        error
    }

    /// Sends the error and closes the links, so that no other rank waits for its time-out.
    pub(super) fn abort(&mut self, error: ShareError) -> ShareError {
        let reason = Message::failure(&error);
        for mut link in std::mem::take(&mut self.links).into_values() {
            let _ = link.send_message(&reason, None, Deadline::after(Duration::ZERO));
        }
        error
    }
}

pub(super) fn check_hello(message: &Message, from: u32, ours: u32) -> Result<()> {
    match *message {
        Message::Hello { ranks: theirs, .. } if theirs != ours => {
            Err(ShareError::CountMismatch { ours, theirs })
        }
        Message::Hello { rank, .. } if rank == from => Ok(()),
        _ => Err(ShareError::Unexpected),
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank, self.ranks)
    }
}
