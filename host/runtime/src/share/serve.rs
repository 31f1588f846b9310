//! The exporter's side of a connection.

use super::transport::Deadline;
use super::{Exported, Message, Result, ShareError, Transport, open_page, process_number};
use crate::Allocator;
use crate::fork::Birthplace;
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;

/// The blocks behind one ticket. The ticket and each import share it, and the last to let go ends
/// the leases.
#[derive(Debug)]
pub(super) struct LeasedBlocks {
    pub(super) allocator: Arc<Allocator>,
    pub(super) blocks: Vec<Exported>,
}

impl Drop for LeasedBlocks {
    fn drop(&mut self) {
        self.blocks.iter().for_each(|block| drop(self.allocator.end_lease(block.lease)));
    }
}

#[derive(Debug, Default)]
pub(super) struct Tickets {
    /// Good for any number of imports.
    pub(super) reusable: HashMap<u64, Arc<LeasedBlocks>>,
    /// Good for one.
    pub(super) one_time: HashMap<u64, Arc<LeasedBlocks>>,
    pub(super) connections: usize,
}

/// An exporter's tickets, which it shares with the threads that serve importers.
#[derive(Debug)]
pub(super) struct Registry {
    birthplace: Birthplace,
    tickets: Mutex<Tickets>,
    pub(super) changed: Condvar,
}

impl Registry {
    pub(super) fn new() -> Self {
        Self { birthplace: Birthplace::here(), tickets: Mutex::default(), changed: Condvar::new() }
    }

    /// Fails in a forked child, where a thread of the parent may hold the lock for ever.
    pub(super) fn tickets(&self) -> Result<MutexGuard<'_, Tickets>> {
        self.birthplace.require_here()?;
        Ok(self.tickets.lock())
    }

    /// Answers an importer, on a thread of its own, until it has gone.
    pub(super) fn serve(self: &Arc<Self>, transport: Box<dyn Transport>) -> Result<()> {
        self.tickets()?.connections += 1;
        let session =
            Session { transport, held: HashMap::new(), guard: ConnectionGuard(self.clone()) };
        std::thread::Builder::new().name("pagequilt-export".into()).spawn(|| session.run())?;
        Ok(())
    }
}

/// Counts as one open connection until it is dropped.
struct ConnectionGuard(Arc<Registry>);

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        self.0.tickets.lock().connections -= 1;
        self.0.changed.notify_all();
    }
}

/// One importer's connection.
struct Session {
    transport: Box<dyn Transport>,
    /// By token, one reference for each import that has not been released.
    held: HashMap<u64, Vec<Arc<LeasedBlocks>>>,
    /// Dropped last, so that the exporter is idle only once the leases and the socket are gone.
    guard: ConnectionGuard,
}

impl Session {
    fn run(mut self) {
        loop {
            let outcome = match self.handle_next_request() {
                Err(error @ (ShareError::Closed | ShareError::Io(_))) => Err(error),
                Err(error) => self.send_message(&Message::failure(&error)),
                Ok(()) => Ok(()),
            };
            match outcome {
                Ok(()) => {}
                Err(ShareError::Closed) => return,
                // The importer may be alive and using the blocks, so they are never reused.
                Err(_) => return self.abandon_leases(),
            }
        }
    }

    fn abandon_leases(&mut self) {
        std::mem::forget(std::mem::take(&mut self.held));
    }

    fn send_message(&mut self, message: &Message) -> Result<()> {
        self.transport.send_message(message, None, Deadline::NEVER)
    }

    fn handle_next_request(&mut self) -> Result<()> {
        match self.transport.receive_message(Deadline::NEVER)?.0 {
            Message::Request { token } => self.grant(token),
            Message::Want { token, block, page } => {
                let leased = self.held.get(&token).and_then(|grants| grants.first());
                let leased = leased.ok_or(ShareError::Unexpected)?;
                let block = leased.blocks.get(block as usize).ok_or(ShareError::Unexpected)?;
                let descriptor = open_page(&leased.allocator, block.lease, page)?;
                self.transport.send_message(
                    &Message::Done,
                    Some(descriptor.as_fd()),
                    Deadline::NEVER,
                )
            }
            Message::Release { token } => {
                let mut grants = self.held.remove(&token).ok_or(ShareError::Unexpected)?;
                grants.pop();
                if !grants.is_empty() {
                    self.held.insert(token, grants);
                }
                self.send_message(&Message::Done)
            }
            _ => Err(ShareError::Unexpected),
        }
    }

    fn grant(&mut self, token: u64) -> Result<()> {
        let leased = {
            let mut tickets = self.guard.0.tickets.lock();
            tickets.one_time.remove(&token).or_else(|| tickets.reusable.get(&token).cloned())
        };
        let Some(leased) = leased else {
            return self
                .send_message(&Message::failure("the ticket is spent, withdrawn or another's"));
        };
        self.held.entry(token).or_default().push(leased.clone());
        self.send_message(&Message::Grant {
            exporter: process_number(),
            blocks: leased.blocks.len() as u32,
        })?;
        (leased.blocks.iter()).try_for_each(|it| {
            self.send_message(&Message::Block { layout: it.layout, tag: it.tag })
        })
    }
}
