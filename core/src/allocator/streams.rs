//! Registering and retiring streams.

use super::Allocator;
use crate::hal::{Device, StreamHandle};
use crate::platform::{Lock, Platform};
use crate::{Error, Result, StreamId, StreamOptions, TableName};

impl<P: Platform> Allocator<P> {
    /// Creates a stream on the device, and registers it.
    pub fn create_stream(&self) -> Result<StreamId> {
        let streams = self.device().streams();
        let handle = self.heed(streams.create_stream())?;
        self.register_stream(handle, StreamOptions::default())
            .inspect_err(|_| drop(self.heed(streams.release_stream(handle))))
    }

    /// Registers a stream that the HAL has created or adopted. If this succeeds, the allocator owns
    /// the handle, and releases it when the stream is retired. If abandoned streams fill the table,
    /// this waits for the device.
    ///
    #[doc = example!()]
    /// use pagequilt::hal::Device;
    ///
    /// let handle = allocator.device().streams().create_stream()?;
    /// let collective = allocator.register_stream(handle, StreamOptions::default().never_waited_for())?;
    /// allocator.retire_stream(collective)?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn register_stream(
        &self,
        handle: StreamHandle,
        options: StreamOptions,
    ) -> Result<StreamId> {
        let register = || {
            self.work(|work| {
                work.is_capturing(handle)?;
                if work.heap(|heap| heap.streams.available() == 0) {
                    work.poll()?;
                }
                work.heap(|heap| heap.add_stream(handle, options))
            })
        };
        let outcome = register();
        // Only the whole device can vouch for an abandoned stream.
        let relieved = outcome == Err(Error::TableFull(TableName::Streams))
            && self.heap(|heap| heap.has_abandoned_streams() && heap.may_wait_for_every_stream())
            && self.synchronize_device().is_ok();
        if relieved { register() } else { outcome }
    }

    /// Ends a stream's id, without waiting. Its blocks stay live, but no more work may be queued on
    /// them through it. Its slot is reused once its work has ended.
    pub fn retire_stream(&self, stream: StreamId) -> Result<()> {
        self.work(|work| work.retire(stream))
    }

    /// [`retire_stream`](Self::retire_stream) for a stream that its owner may have destroyed: it is
    /// not touched. Its slot, and what no fence covers, wait for the whole device.
    pub fn abandon_stream(&self, stream: StreamId) -> Result<()> {
        self.work(|work| {
            let handle = work.heap(|heap| {
                let stream = heap.end_stream(stream)?;
                heap.streams[stream].foreign = true;
                Ok::<_, Error>(heap.streams[stream].handle())
            })?;
            let _ = self.heed(self.device().streams().release_stream(handle));
            Ok(())
        })
    }

    /// The HAL's handle for a stream, to queue work on it.
    pub fn stream_handle(&self, stream: StreamId) -> Result<StreamHandle> {
        self.books.with(|heap| Ok(heap.streams[heap.stream(stream)?].handle()))
    }
}
