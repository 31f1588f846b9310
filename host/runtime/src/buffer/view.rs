//! Borrowed parts of a buffer, each tied to the stream that may use it.

use super::Stream;
use super::memory::{Access, Memory};
use crate::{Address, Error, Result};
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

/// A checked range of a buffer. The type around it says whether it may be written.
#[derive(Debug)]
pub(super) struct Window<'a, T> {
    pub(super) memory: &'a Memory,
    pub(super) stream: &'a Stream,
    pub(super) address: u64,
    pub(super) len: usize,
    values: PhantomData<fn(T) -> T>,
}

impl<T> Clone for Window<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Window<'_, T> {}

impl<'a, T> Window<'a, T> {
    pub(super) fn whole(memory: &'a Memory, len: usize) -> Self {
        Self { memory, stream: &memory.home, address: memory.address, len, values: PhantomData }
    }

    pub(super) fn on(self, stream: &'a Stream, access: Access) -> Result<Self> {
        self.memory.order(stream, access).map(|()| Self { stream, ..self })
    }

    pub(super) fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        // In 128 bits, no bound can wrap.
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&start) => start as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        let bytes = |count: u128| (count * size_of::<T>() as u128).try_into().unwrap_or(u64::MAX);
        let (offset, size) = (bytes(start), bytes(end.saturating_sub(start)));
        if start > end || end > self.len as u128 {
            return Err(Error::OutOfBounds { offset, size, available: bytes(self.len as u128) });
        }
        Ok(Self { address: self.address + offset, len: (end - start) as usize, ..self })
    }
}

/// Part of a [`Buffer`](super::Buffer), to read on one stream.
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T>(pub(super) Window<'a, T>);

/// Part of a [`Buffer`](super::Buffer), to read and write on one stream.
#[derive(Debug)]
pub struct ViewMut<'a, T>(pub(super) Window<'a, T>);

macro_rules! accessors {
    ($($view:ident),*) => {$(
        impl<T> $view<'_, T> {
            /// The number of values.
            pub fn len(&self) -> usize {
                self.0.len
            }

            /// Whether it has no values.
            pub fn is_empty(&self) -> bool {
                self.0.len == 0
            }

            /// The first byte.
            pub fn address(&self) -> Address {
                Address(self.0.address)
            }

            /// The stream that may use it.
            pub fn stream(&self) -> &Stream {
                self.0.stream
            }
        }
    )*};
}

accessors!(View, ViewMut);

impl<'a, T> View<'a, T> {
    /// Some of the values, or [`Error::OutOfBounds`].
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'a, T>> {
        self.0.slice(range).map(View)
    }
}

impl<T> ViewMut<'_, T> {
    /// Some of the values, to read, or [`Error::OutOfBounds`].
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        self.0.slice(range).map(View)
    }

    /// Some of the values, or [`Error::OutOfBounds`].
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.0.slice(range).map(ViewMut)
    }
}
