//! A pinned block as an owning slice.

use super::RawPinnedAllocator;
use crate::owned::Access;
use crate::typed::{Pod, Stream, View, ViewMut};
use crate::{Address, Allocator, Result, StreamId};
use std::marker::PhantomData;
use std::sync::Arc;

/// The least that a block is aligned to, whatever the settings.
const SMALLEST_QUANTUM: usize = 16;

/// `len` values of type `T` in pinned host memory.
///
/// Copies are queued and return at once, and a slice waits for those that it conflicts with.
/// Dropping the buffer never waits: its memory is reused only after its copies have ended.
///
/// No copy can begin while a slice is borrowed.
///
/// ```compile_fail,E0502
/// # use pagequilt_runtime::{pinned::PinnedBuffer, typed::View};
/// fn race(mut buffer: PinnedBuffer<f32>, results: View<f32>) {
///     let values = buffer.as_slice().unwrap();
///     buffer.copy_from(0, &results).unwrap();
///     println!("{values:?}");
/// }
/// ```
#[derive(Debug)]
pub struct PinnedBuffer<T> {
    address: Address,
    len: usize,
    home: Arc<RawPinnedAllocator>,
    values: PhantomData<T>,
}

static_assertions::assert_impl_all!(PinnedBuffer<f32>: Send, Sync);

fn bytes_of<T>(count: usize) -> u64 {
    count.saturating_mul(size_of::<T>()) as u64
}

fn name_of(stream: &Stream) -> (&Allocator, StreamId) {
    (stream.allocator(), stream.id())
}

impl<T: Pod> PinnedBuffer<T> {
    #[inline]
    pub(super) fn new(home: &Arc<RawPinnedAllocator>, len: usize) -> Result<Self> {
        let address = match align_of::<T>() {
            ..=SMALLEST_QUANTUM => home.allocate(bytes_of::<T>(len))?,
            alignment => home.ask_core(bytes_of::<T>(len), alignment as u64)?,
        };
        Ok(Self { address, len, home: home.clone(), values: PhantomData })
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no values.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first byte, for the CPU and the device alike. After queueing work of your own on it, call
    /// [`record_use`](Self::record_use).
    pub fn address(&self) -> Address {
        self.address
    }

    fn first(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address.0 as usize)
    }

    /// The values, once the work that writes them has ended.
    pub fn as_slice(&self) -> Result<&[T]> {
        self.home.wait_to(self.address, Access::Read)?;
        // SAFETY: the block is ours, aligned, and mapped in this process; any bytes are a `T`; no
        // work writes it, and none is queued while `self` is borrowed.
        Ok(unsafe { std::slice::from_raw_parts(self.first(), self.len) })
    }

    /// The values, once all work on them has ended.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.home.wait_to(self.address, Access::Write)?;
        // SAFETY: as for `as_slice`, and no work reads it either.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.first(), self.len) })
    }

    /// Queues, on the view's stream, a copy that fills it with the values from index `start` on.
    pub fn copy_to(&self, start: usize, to: &mut ViewMut<'_, T>) -> Result<()> {
        let (at, view) = (to.ptr_mut()?, to.as_view());
        let from = (self.address, bytes_of::<T>(start));
        self.home.copy_to_device(from, at, bytes_of::<T>(view.len()), name_of(view.stream()))
    }

    /// Queues, on the view's stream, a copy of all its values to index `start` on.
    pub fn copy_from(&mut self, start: usize, from: &View<'_, T>) -> Result<()> {
        let (to, bytes) = ((self.address, bytes_of::<T>(start)), bytes_of::<T>(from.len()));
        self.home.copy_from_device(to, from.ptr()?, bytes, name_of(from.stream()))
    }

    /// Notes that the work queued so far on a stream of `allocator` may read or write the buffer.
    pub fn record_use(&mut self, allocator: &Allocator, stream: StreamId) -> Result<()> {
        self.home.record_use(self.address, allocator, stream)
    }
}

impl<T> Drop for PinnedBuffer<T> {
    #[inline]
    fn drop(&mut self) {
        // Only guard mode can fail the free of a live block, and pinned memory has none.
        _ = self.home.free(self.address);
    }
}
