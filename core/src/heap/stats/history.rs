//! A fixed-size ring of the latest events.

use crate::inspect::{Event, EventKind};
use crate::platform::Storage;
use crate::table::take_table;
use crate::{Address, Result, StreamId, Tag};
use bytemuck::{Pod, Zeroable};

/// In the order of their declaration, which a slot stores.
const KINDS: [EventKind; 9] = {
    use EventKind::*;
    [Allocate, Free, Use, Map, Unmap, SegmentAllocate, SegmentFree, Synchronize, OutOfMemory]
};

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct EventSlot {
    address: u64,
    size: u64,
    stream: u64,
    tag: u64,
    kind: u64,
}

pub(super) struct History<S: Storage> {
    on: bool,
    ring: S::Table<EventSlot>,
    /// Events since recording started, overwritten ones included.
    recorded: u64,
}

impl<S: Storage> History<S> {
    pub(super) fn new(storage: &mut S, capacity: u32) -> Result<Self> {
        Ok(Self { on: false, ring: take_table(storage, capacity as usize)?, recorded: 0 })
    }

    #[inline(always)]
    pub(super) fn is_on(&self) -> bool {
        self.on
    }

    /// Starting forgets what was recorded before; stopping keeps it.
    pub(super) fn record(&mut self, on: bool) {
        if on && !self.on {
            self.recorded = 0;
        }
        self.on = on && !self.ring.is_empty();
    }

    pub(super) fn clear(&mut self) {
        self.recorded = 0;
    }

    /// Oldest first.
    pub(super) fn events(&self) -> impl Iterator<Item = Event> {
        let len = self.ring.len() as u64;
        (self.recorded.saturating_sub(len)..self.recorded).map(move |number| {
            let slot = &self.ring[(number % len) as usize];
            Event {
                kind: KINDS[slot.kind as usize],
                address: Address(slot.address),
                size: slot.size,
                stream: (slot.stream != 0).then_some(StreamId::from_bits(slot.stream)),
                tag: Tag(slot.tag),
            }
        })
    }

    pub(super) fn push(&mut self, event: Event) {
        if self.on {
            let at = (self.recorded % self.ring.len() as u64) as usize;
            self.ring[at] = EventSlot {
                address: event.address.0,
                size: event.size,
                stream: event.stream.map_or(0, StreamId::to_bits),
                tag: event.tag.0,
                kind: event.kind as u64,
            };
            self.recorded += 1;
        }
    }
}
