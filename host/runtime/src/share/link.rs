//! The importer's side of a connection. Closing it ends every lease that was taken over it.

use super::transport::{Deadline, Received};
use super::{Layout, Message, Result, ShareError, Transport};
use crate::Tag;
use parking_lot::Mutex;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub(super) struct Link {
    transport: Mutex<Box<dyn Transport>>,
    /// An answer may be missing or late. The link stays open, as other imports rely on it.
    broken: AtomicBool,
}

/// What an exporter lends under one ticket.
pub(super) struct Grant {
    pub(super) exporter: u64,
    pub(super) blocks: Vec<(Layout, Tag)>,
}

impl Link {
    pub(super) fn new(transport: impl Transport + 'static) -> Self {
        Self { transport: Mutex::new(Box::new(transport)), broken: false.into() }
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken.load(Ordering::Relaxed)
    }

    /// Asks one thing. `read` gets the first message of the answer, and may hear more.
    fn ask<T>(
        &self,
        question: &Message,
        timeout: Duration,
        read: impl FnOnce(Received, &mut dyn Transport) -> Result<T>,
    ) -> Result<T> {
        let mut transport = self.transport.lock();
        if self.is_broken() {
            return Err(ShareError::Broken);
        }
        let deadline = Deadline::after(timeout);
        let answer = (transport.say(question, None, deadline))
            .and_then(|()| read(transport.hear(deadline)?, &mut **transport));
        let in_step =
            matches!(answer, Ok(_) | Err(ShareError::Refused(_) | ShareError::OutOfDescriptors));
        self.broken.store(!in_step, Ordering::Relaxed);
        answer
    }

    pub(super) fn request(&self, token: u64, timeout: Duration) -> Result<Grant> {
        self.ask(&Message::Request { token }, timeout, |(answer, _), transport| {
            let Message::Grant { exporter, blocks } = answer else {
                return Err(ShareError::Unexpected);
            };
            let blocks = (0..blocks).map(|_| match transport.hear(Deadline::after(timeout))?.0 {
                Message::Block { layout, tag } => Ok((layout, tag)),
                _ => Err(ShareError::Unexpected),
            });
            Ok(Grant { exporter, blocks: blocks.collect::<Result<_>>()? })
        })
    }

    pub(super) fn fetch(&self, want: &Message, timeout: Duration) -> Result<OwnedFd> {
        self.ask(want, timeout, |answer, _| match answer {
            (Message::Done, Some(descriptor)) => Ok(descriptor),
            _ => Err(ShareError::Unexpected),
        })
    }

    /// If the exporter cannot be told, the leases end when the link is closed.
    pub(super) fn release(&self, token: u64, timeout: Duration) {
        let _ = self.ask(&Message::Release { token }, timeout, |answer, _| match answer.0 {
            Message::Done => Ok(()),
            _ => Err(ShareError::Unexpected),
        });
    }
}
