//! Device work: all that is done under the slow lock. The fast lock is taken only in short spells,
//! and never across a driver call. Nothing here waits for queued work.
//!
//! The roots of the slow path are `#[inline(never)]`, so that a crate reuses the copy that its
//! dependency has compiled for the same platform.

mod attempt;
mod check;
mod fences;
mod guard;
mod mappings;
mod miss;
mod moves;
mod ordered;
mod paged;
mod pages;
mod pause;
mod release;
mod segments;
mod share;
mod shortage;
mod spares;
mod target;
mod teardown;
mod thrift;

pub(crate) use attempt::Attempt;
pub(crate) use mappings::{MappingSlot, Mappings};
pub(crate) use miss::{Growth, Step};
pub(crate) use pause::Saves;
pub(crate) use segments::CustomSegment;
pub(crate) use share::{ImportSlot, Imports, MirrorSlot};
pub(crate) use shortage::{Lack, Shortage};
pub(crate) use target::Target;
pub(crate) use teardown::twice;

use crate::books::Heap;
use crate::hal::{self, Device, ErrorKind, StreamHandle, Streams, VirtualMemory};
use crate::platform::{Lock, Platform, Storage};
use crate::{Address, Error, Feature, Result};

pub(crate) type Books<P> = <P as Platform>::FastLock<Heap<<P as Platform>::Storage>>;

/// What the slow lock guards.
pub(crate) struct Workshop<S: Storage> {
    pub(crate) mappings: Mappings<S>,
    pub(crate) imports: Imports<S>,
    /// For the allocator's own copies and frees; created on first use.
    pub(crate) service_stream: Option<StreamHandle>,
    /// A guarded block and a byte beside it that was overwritten, for the next free to report.
    pub(crate) overrun: Option<(Address, Address)>,
}

/// The holder of the slow lock.
pub(crate) struct Work<'a, P: Platform> {
    pub(crate) device: &'a P::Device,
    pub(crate) books: &'a Books<P>,
    pub(crate) shop: &'a mut Workshop<P::Storage>,
}

/// Takes the fast lock for anything but a hit or a free: every free block is then on its shelf.
pub(crate) fn look<P: Platform, R>(
    books: &Books<P>,
    action: impl FnOnce(&mut Heap<P::Storage>) -> R,
) -> R {
    books.with(|heap| {
        heap.merge_recent();
        action(heap)
    })
}

/// Passes a driver's answer on, and remembers a sticky error.
pub(crate) fn heed<P: Platform, T>(books: &Books<P>, answer: hal::Result<T>) -> Result<T> {
    answer.map_err(|error| {
        if error.kind() == ErrorKind::DeviceLost {
            books.with(Heap::lose_device);
        }
        error.into()
    })
}

pub(crate) fn is_out_of_memory(error: &Error) -> bool {
    matches!(error, Error::Driver(error) if error.kind() == ErrorKind::OutOfMemory)
}

impl<'a, P: Platform> Work<'a, P> {
    pub(crate) fn heap<R>(&self, action: impl FnOnce(&mut Heap<P::Storage>) -> R) -> R {
        look::<P, R>(self.books, action)
    }

    pub(crate) fn heed<T>(&self, answer: hal::Result<T>) -> Result<T> {
        heed::<P, T>(self.books, answer)
    }

    pub(crate) fn streams(&self) -> &'a dyn Streams {
        self.device.streams()
    }

    pub(crate) fn vm(&self) -> Result<&'a dyn VirtualMemory> {
        self.device.virtual_memory().ok_or(Error::Unsupported(Feature::VirtualMemory))
    }

    pub(crate) fn service_stream(&mut self) -> Result<StreamHandle> {
        match self.shop.service_stream {
            Some(stream) => Ok(stream),
            None => {
                Ok(*self.shop.service_stream.insert(self.heed(self.streams().create_stream())?))
            }
        }
    }
}
