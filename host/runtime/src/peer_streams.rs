//! Streams of other GPUs that use this one's blocks.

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
        let theirs = peer.stream_handle(stream)?;
        let handle = match (self.device(), peer.device()) {
            (Device::Mock(own), Device::Mock(_)) => own.adopt_peer_stream(theirs)?,
            (Device::Cuda(own), Device::Cuda(_)) => own.adopt_peer_stream(theirs)?,
            (Device::Hip(own), Device::Hip(_)) => own.adopt_peer_stream(theirs)?,
            _ => return Err(Error::Unsupported(Feature::PeerAccess)),
        };
        self.register_stream(handle, StreamOptions::default())
            .inspect_err(|_| _ = self.device().streams().release_stream(handle))
    }
}
