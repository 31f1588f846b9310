//! What a request has learnt and tried so far.

use super::CustomSegment;
use crate::books::{Heap, Need};
use crate::hal::Quirks;
use crate::platform::Storage;
use crate::{Address, Error, Result, Wait};

/// What a request remembers while it holds no lock.
#[derive(Debug, Default)]
pub(crate) struct Attempt {
    pub(crate) wait: Wait,
    /// What the device turned out to allow, if that is less than the limit.
    ceiling: Option<u64>,
    pub(crate) device_full: bool,
    pub(crate) misaligned: bool,
    /// Under `cross_stream:wait`: grow only within the slack, as other streams may have memory.
    pub(crate) frugal: bool,
    pub(super) next_lender: u32,
    /// The total when the latest search began.
    pub(super) reserved: u64,
    pub(super) started: bool,
    pub(super) met_limit: bool,
    pub(super) collected: bool,
    pub(super) synchronized: bool,
    /// The error at hand is the driver's refusal to reserve addresses.
    pub(super) out_of_addresses: bool,
    /// The times that the device refused, since memory was last released or waited for.
    pub(super) refusals: u8,
    /// A segment from the embedder's function, not yet in the books.
    pub(crate) custom: Option<(CustomSegment, Address)>,
}

impl Attempt {
    pub(crate) fn new(wait: Wait) -> Self {
        Self { wait, ..Self::default() }
    }

    /// Time has passed, so all is worth trying again.
    pub(crate) fn restart(&mut self) {
        (self.ceiling, self.next_lender, self.refusals) = (None, 0, 0);
    }

    pub(crate) fn note_device_full(&mut self, ceiling: u64) {
        self.ceiling = Some(ceiling.min(self.ceiling.unwrap_or(u64::MAX)));
        self.refusals = self.refusals.saturating_add(1);
        self.device_full = true;
    }

    /// The driver refused a segment or a page of `bytes`. A smaller one may still do.
    pub(crate) fn note_refusal(&mut self, reserved: u64, bytes: u64) {
        self.note_device_full(reserved + bytes - 1);
    }

    pub(super) fn take_address_refusal(&mut self) -> bool {
        core::mem::take(&mut self.out_of_addresses)
    }

    pub(crate) fn device_refused(&self) -> bool {
        self.refusals > 0
    }

    /// How many more bytes may be taken from the device.
    pub(crate) fn room<S: Storage>(&self, heap: &Heap<S>, need: &Need) -> u64 {
        let frugal = if self.frugal { heap.slack_ceiling(need.size) } else { u64::MAX };
        let ceiling = heap.policy.limit.min(self.ceiling.unwrap_or(u64::MAX)).min(frugal);
        ceiling.saturating_sub(heap.tally.reserved())
    }

    /// [`room`](Self::room), within the pool's own limit too.
    pub(crate) fn room_in_pool<S: Storage>(&self, heap: &Heap<S>, need: &Need) -> u64 {
        self.room(heap, need).min(heap.pool_room(need.pool))
    }

    pub(crate) fn may_map<S: Storage>(&self, heap: &Heap<S>) -> Result<()> {
        let stalls = self.wait < Wait::Anything && heap.has_quirk(Quirks::MAP_STALLS);
        if stalls { Err(Error::WouldBlock) } else { Ok(()) }
    }

    pub(crate) fn may_unmap<S: Storage>(&self, heap: &Heap<S>) -> Result<()> {
        let stalls = self.wait < Wait::Anything && !heap.unmaps_freely();
        if stalls { Err(Error::WouldBlock) } else { self.may_map(heap) }
    }
}
