//! The importer's side of a connection. Closing it ends every lease that was taken over it.

use super::transport::{Deadline, Received};
use super::{Layout, Message, Result, ShareError, Transport};
use crate::Tag;
use parking_lot::Mutex;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub(super) struct Connection {
    transport: Mutex<Box<dyn Transport>>,
    /// Set once a reply is missing or late, since the next one could be taken for it. The connection
    /// stays open, because closing it would end the leases of other imports.
    broken: AtomicBool,
}

/// What an exporter lends under one ticket.
pub(super) struct Grant {
    pub(super) exporter: u64,
    pub(super) blocks: Vec<(Layout, Tag)>,
}

impl Connection {
    pub(super) fn new(transport: impl Transport + 'static) -> Self {
        Self { transport: Mutex::new(Box::new(transport)), broken: false.into() }
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken.load(Ordering::Relaxed)
    }

    /// Sends one request. `read` gets the first message of the reply, and may receive more.
    fn round_trip<T>(
        &self,
        request: &Message,
        timeout: Duration,
        read: impl FnOnce(Received, &mut dyn Transport) -> Result<T>,
    ) -> Result<T> {
        let mut transport = self.transport.lock();
        if self.is_broken() {
            return Err(ShareError::Broken);
        }
        let deadline = Deadline::after(timeout);
        let reply = (transport.send_message(request, None, deadline))
            .and_then(|()| read(transport.receive_message(deadline)?, &mut **transport));
        let still_in_sync =
            matches!(reply, Ok(_) | Err(ShareError::Refused(_) | ShareError::OutOfDescriptors));
        self.broken.store(!still_in_sync, Ordering::Relaxed);
        reply
    }

    pub(super) fn request(&self, token: u64, timeout: Duration) -> Result<Grant> {
        self.round_trip(&Message::Request { token }, timeout, |(reply, _), transport| {
            let Message::Grant { exporter, blocks } = reply else {
                return Err(ShareError::Unexpected);
            };
            let blocks =
                (0..blocks).map(|_| match transport.receive_message(Deadline::after(timeout))?.0 {
                    Message::Block { layout, tag } => Ok((layout, tag)),
                    _ => Err(ShareError::Unexpected),
                });
            Ok(Grant { exporter, blocks: blocks.collect::<Result<_>>()? })
        })
    }

    pub(super) fn fetch(&self, want: &Message, timeout: Duration) -> Result<OwnedFd> {
        self.round_trip(want, timeout, |reply, _| match reply {
            (Message::Done, Some(descriptor)) => Ok(descriptor),
            _ => Err(ShareError::Unexpected),
        })
    }

    /// If the exporter cannot be told, the leases end when the connection is closed.
    pub(super) fn release(&self, token: u64, timeout: Duration) {
        let _ = self.round_trip(&Message::Release { token }, timeout, |reply, _| match reply.0 {
            Message::Done => Ok(()),
            _ => Err(ShareError::Unexpected),
        });
    }
}
