//! Uses on other streams that the allocator is not told of, as PyTorch's rule allows.
//!
//! Any stream may have work queued on a block at its free. The program only orders the next write
//! of the block's own stream, in the same pool, after that work. It does so as late as it can: once
//! the allocator has handed out the next block, so that no fence of that stream covers the reader
//! by luck.

use crate::shadow::{Data, Place, Shadow};
use pagequilt::hal::{Probe, StreamHandle};

/// A stream that reads memory without saying so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reader {
    Registered(Place),
    /// A stream that the allocator never sees.
    Unseen,
}

/// A reader that may still be using memory which `owner` has freed in `pool`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Straggler {
    owner: Place,
    pool: Place,
    reader: Reader,
}

impl Shadow {
    fn handle_of(&self, reader: Reader) -> StreamHandle {
        match reader {
            Reader::Registered(stream) => self.streams[stream].handle,
            Reader::Unseen => self.unseen,
        }
    }

    /// Orders a reader after the filling of a range, if there is one that may read it now.
    pub(crate) fn join_undeclared(&mut self, owner: Place, pool: Place, nth: u8) -> Option<Reader> {
        if nth % 4 == 3 {
            let joined = !self.is_capturing(owner) && self.order(self.unseen, owner).is_ok();
            return joined.then_some(Reader::Unseen);
        }
        let stream = self.stream(nth / 4)?;
        self.join_readers(owner, pool, stream).then_some(Reader::Registered(stream))
    }

    pub(crate) fn use_undeclared(&mut self, block: u8, reader: u8) {
        let Some(block) = self.block(block) else { return };
        let Data { stream: owner, pool, word: Some(_), .. } = self.blocks[block].data else {
            return;
        };
        let reader = self.join_undeclared(owner, pool, reader);
        self.blocks[block].data.undeclared.extend(reader);
        self.read(&self.blocks[block].data);
    }

    pub(crate) fn read_undeclared(&self, data: &Data, word: u32) {
        for &reader in &data.undeclared {
            if !matches!(reader, Reader::Registered(stream) if !self.is_open(stream)) {
                let _ = self.device.check(self.handle_of(reader), data.address, data.len, word);
            }
        }
    }

    /// Some of what `owner` has in `pool` is about to be freed under these readers.
    pub(crate) fn leave_behind(&mut self, owner: Place, pool: Place, readers: &[Reader]) {
        for &reader in readers {
            let straggler = Straggler { owner, pool, reader };
            if !self.stragglers.contains(&straggler) {
                self.stragglers.push(straggler);
            }
        }
    }

    /// Orders `owner` after the readers of what it has freed. Returns whether it may now write.
    pub(crate) fn await_stragglers(&mut self, owner: Place, pool: Place) -> bool {
        let waiter = self.streams[owner].handle;
        let due = |straggler: &Straggler| (straggler.owner, straggler.pool) == (owner, pool);
        while let Some(at) = self.stragglers.iter().position(due) {
            let ordered = match self.stragglers[at].reader {
                Reader::Registered(stream) if self.is_capturing(stream) => return false,
                Reader::Registered(stream) => self.order(waiter, stream),
                Reader::Unseen => self.order_handles(waiter, self.unseen),
            };
            if ordered.is_err() {
                return false;
            }
            self.stragglers.swap_remove(at);
        }
        true
    }
}
