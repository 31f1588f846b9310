//! Buffers that grow and shrink at a fixed address.

use super::Allocator;
use crate::platform::Platform;
use crate::work::Target;
use crate::{Address, Error, GrowableId, GrowableOptions, Result, Span, StreamId, Wait};

impl<P: Platform> Allocator<P> {
    /// Reserves addresses for a buffer, which starts empty. Any thread may grow or shrink it.
    ///
    #[doc = example!()]
    /// let cache = allocator.create_growable(GrowableOptions::new(GIB, stream))?;
    /// let address = allocator.growable_span(cache)?.address();
    /// allocator.grow(&[(cache, 5 * MIB)])?;
    /// assert_eq!(allocator.growable_span(cache)?.address(), address);
    /// allocator.free_growable(cache)?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn create_growable(&self, options: GrowableOptions) -> Result<GrowableId> {
        self.work(|work| {
            let need = work.heap(|heap| heap.plan_growable(&options))?;
            let region = work.reserve(&need, need.alignment, need.size..=need.size, 0)?;
            Ok(work.heap(|heap| heap.name_growable(region, &options)))
        })
    }

    /// The buffer's address and length.
    pub fn growable_span(&self, buffer: GrowableId) -> Result<Span> {
        self.peek(|heap| {
            let region = &heap.regions[heap.growable(buffer)?];
            Ok(Span { address: Address(region.start), size: region.extent })
        })
    }

    /// Makes each buffer at least as long as its length says, with no copy, taking idle pages
    /// before creating any. All or nothing: after an error, every length is as it was.
    ///
    /// Within mapped pages this makes no driver call, so a thread that grows buffers ahead of need
    /// takes the cost off the others.
    pub fn grow(&self, group: &[(GrowableId, u64)]) -> Result<()> {
        let lengthen = |heap: &mut crate::books::Heap<P::Storage>| {
            let mut lacking = None;
            for (at, &(buffer, len)) in group.iter().enumerate().rev() {
                lacking = if heap.extension(buffer, len)?.size > 0 { Some(at) } else { lacking };
            }
            for &(buffer, len) in group.iter().filter(|_| lacking.is_none()) {
                let region = heap.growable(buffer)?;
                heap.regions[region].extent = heap.regions[region].extent.max(len);
            }
            Ok::<_, Error>(lacking)
        };
        // Another thread's failure or shrink can take pages away again, so look until all are there.
        let grow = || {
            while let Some(first) = self.heap(lengthen)? {
                for &(buffer, len) in &group[first..] {
                    self.obtain(Target::Extend(buffer, len), Wait::Anything)?;
                }
            }
            Ok(())
        };
        grow().inspect_err(|_| {
            group.iter().for_each(|&(buffer, _)| drop(self.shrink(buffer, u64::MAX)));
        })
    }

    /// Makes the buffer no longer than `len`, without waiting. The pages past it are reused only
    /// after the work queued so far, on its stream and on those recorded for it.
    pub fn shrink(&self, buffer: GrowableId, len: u64) -> Result<()> {
        self.with_room(Wait::NoHostWait, || {
            self.work(|work| {
                work.heap(|heap| {
                    let region = heap.growable(buffer)?;
                    let len = len.min(heap.regions[region].extent);
                    heap.cut_back(region, len)?;
                    heap.regions[region].extent = len;
                    Ok(())
                })
            })
        })
    }

    /// [`record_stream`](Self::record_stream) for a buffer. It lasts until the buffer is freed.
    pub fn record_growable_stream(&self, buffer: GrowableId, stream: StreamId) -> Result<()> {
        self.heap(|heap| {
            let (region, stream) = (heap.growable(buffer)?, heap.stream(stream)?);
            heap.record_user(region, stream)
        })
    }

    /// Shrinks the buffer to nothing, and ends its id. Its addresses go when its pages have.
    pub fn free_growable(&self, buffer: GrowableId) -> Result<()> {
        self.work(|work| {
            let region = work.heap(|heap| {
                let region = heap.growable(buffer)?;
                heap.end_growable(region);
                Ok::<_, Error>(region)
            })?;
            let _ = work.unreserve_if_empty(region);
            Ok(())
        })
    }
}
