//! Streams of other GPUs that use this one's blocks.

use crate::hal::StreamHandle;
use crate::{Allocator, Device, Error, Feature, Result, StreamId, StreamOptions};

impl Allocator {
    /// Registers a stream of `peer`, the allocator of another GPU, so that
    /// [`record_stream`](pagequilt::Allocator::record_stream) here can name it. Queue no work
    /// through the new id, and retire it before the stream is destroyed.
    ///
    /// # Errors
    ///
    /// If the GPUs are of different vendors, or the stream was adopted as one that its owner may
    /// destroy at any time.
    pub fn register_peer_stream(&self, peer: &Self, stream: StreamId) -> Result<StreamId> {
        let handle = adopt(self.device(), peer.device(), peer.stream_handle(stream)?)?;
        self.register_stream(handle, StreamOptions::default())
            .inspect_err(|_| _ = self.device().streams().release_stream(handle))
    }
}

fn adopt(own: &Device, peer: &Device, stream: StreamHandle) -> Result<StreamHandle> {
    match (own, peer, stream) {
        #[cfg(feature = "mock")]
        (Device::Mock(own), Device::Mock(_), stream) => Ok(own.adopt_peer_stream(stream)?),
        #[cfg(feature = "cuda")]
        (Device::Cuda(own), Device::Cuda(_), stream) => Ok(own.adopt_peer_stream(stream)?),
        #[cfg(feature = "hip")]
        (Device::Hip(own), Device::Hip(_), stream) => Ok(own.adopt_peer_stream(stream)?),
        _ => Err(Error::Unsupported(Feature::PeerAccess)),
    }
}
