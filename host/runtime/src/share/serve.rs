//! The exporter's side of a connection. Leases end as the last holder of their offer lets go.

use super::transport::Deadline;
use super::{Exported, Message, Result, ShareError, Transport, open_page, process_number};
use crate::Allocator;
use parking_lot::{Condvar, Mutex};
use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;

/// The blocks behind one ticket.
#[derive(Debug)]
pub(super) struct Offer {
    pub(super) allocator: Arc<Allocator>,
    pub(super) blocks: Vec<Exported>,
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.blocks.iter().for_each(|block| drop(self.allocator.end_lease(block.lease)));
    }
}

#[derive(Debug, Default)]
pub(super) struct Tickets {
    /// Good for any number of imports.
    pub(super) standing: HashMap<u64, Arc<Offer>>,
    /// Good for one.
    pub(super) single: HashMap<u64, Arc<Offer>>,
    pub(super) connections: usize,
}

/// What an exporter shares with its threads.
#[derive(Debug, Default)]
pub(super) struct Desk {
    pub(super) tickets: Mutex<Tickets>,
    pub(super) changed: Condvar,
}

impl Desk {
    /// Answers an importer, on a thread of its own, until it has gone.
    pub(super) fn serve(self: &Arc<Self>, transport: Box<dyn Transport>) -> Result<()> {
        self.tickets.lock().connections += 1;
        let session = Session { transport, held: HashMap::new(), desk: Seat(self.clone()) };
        std::thread::Builder::new().name("pagequilt-export".into()).spawn(|| session.run())?;
        Ok(())
    }
}

/// Counts among the desk's connections.
struct Seat(Arc<Desk>);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.tickets.lock().connections -= 1;
        self.0.changed.notify_all();
    }
}

/// The seat is dropped last, so that an idle exporter has nothing left to close.
struct Session {
    transport: Box<dyn Transport>,
    /// An offer for each time that this importer was granted it.
    held: HashMap<u64, Vec<Arc<Offer>>>,
    desk: Seat,
}

impl Session {
    fn run(mut self) {
        loop {
            let outcome = match self.answer_next() {
                Err(error @ (ShareError::Closed | ShareError::Io(_))) => Err(error),
                Err(error) => self.say(&Message::failure(&error)),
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

    fn say(&mut self, message: &Message) -> Result<()> {
        self.transport.say(message, None, Deadline::NEVER)
    }

    fn answer_next(&mut self) -> Result<()> {
        match self.transport.hear(Deadline::NEVER)?.0 {
            Message::Request { token } => self.grant(token),
            Message::Want { token, block, page } => {
                let offer = self.held.get(&token).and_then(|offers| offers.first());
                let offer = offer.ok_or(ShareError::Unexpected)?;
                let block = offer.blocks.get(block as usize).ok_or(ShareError::Unexpected)?;
                let descriptor = open_page(&offer.allocator, block.lease, page)?;
                self.transport.say(&Message::Done, Some(descriptor.as_fd()), Deadline::NEVER)
            }
            Message::Release { token } => {
                let mut offers = self.held.remove(&token).ok_or(ShareError::Unexpected)?;
                offers.pop();
                if !offers.is_empty() {
                    self.held.insert(token, offers);
                }
                self.say(&Message::Done)
            }
            _ => Err(ShareError::Unexpected),
        }
    }

    fn grant(&mut self, token: u64) -> Result<()> {
        let offer = {
            let mut tickets = self.desk.0.tickets.lock();
            tickets.single.remove(&token).or_else(|| tickets.standing.get(&token).cloned())
        };
        let Some(offer) = offer else {
            return self.say(&Message::failure("the ticket is spent, withdrawn or another's"));
        };
        self.held.entry(token).or_default().push(offer.clone());
        self.say(&Message::Grant {
            exporter: process_number(),
            blocks: offer.blocks.len() as u32,
        })?;
        (offer.blocks.iter())
            .try_for_each(|it| self.say(&Message::Block { layout: it.layout, tag: it.tag }))
    }
}
