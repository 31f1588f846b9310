//! Another GPU's streams, as far as ordering needs them.
//!
//! A driver records an event only on a stream of the event's own device. So each has a relay here,
//! which waits for it, and its fences are the relay's. They then outlive the peer.

use super::Checked;
use super::streams::Stream;
use crate::status::refused;
use crate::{CallMode, Driver};
use pagequilt::hal::{Result, StreamHandle};
use std::sync::Arc;

pub(super) struct PeerStream<D: Driver> {
    pub(super) stream: Arc<Stream<D>>,
    pub(super) relay: Arc<Stream<D>>,
    /// The peer's, after its stream so that it outlives it.
    pub(super) driver: Arc<D>,
}

impl<D: Driver> Checked<D> {
    /// Gives a handle here to a peer's stream, for the functions of
    /// [`Streams`](pagequilt::hal::Streams) alone. A synchronisation of this device, and a device
    /// fence, then cover that stream too.
    ///
    /// Refuses a stream that the peer neither created nor was given as lasting.
    pub fn adopt_peer_stream(&self, stream: StreamHandle) -> Result<StreamHandle> {
        const CALL: &str = "adopt_peer_stream";
        let lasting = |peer: &Self| peer.streams.get(stream.0, CALL).ok().filter(|it| it.lasting);
        let (peer, stream) = self.find_in_peers(lasting).ok_or(refused(CALL))?;
        // SAFETY: the call takes no handle.
        let relay = self.relaxed(|driver| unsafe { driver.create_stream() })?;
        let (relay, driver) = (Arc::new(Stream::new(relay, true)), peer.driver.clone());
        Ok(StreamHandle(self.peer_streams.insert(PeerStream { stream, relay, driver })))
    }

    /// Makes the relay wait for the work that is queued on the peer's stream now.
    pub(super) fn relay(&self, peer: &PeerStream<D>, call: &'static str) -> Result<()> {
        // SAFETY: `peer` keeps both streams alive. The event is destroyed once, after its last use,
        // and a wait that is queued on an event outlives it.
        peer.stream.unless_capturing(&peer.driver, CallMode::Relaxed, call, |theirs, it| unsafe {
            let event = theirs.create_event()?;
            let relayed = theirs
                .record_event(event, it)
                .and_then(|()| self.direct(|ours| ours.wait_on_device(&peer.relay.inner, event)));
            relayed.and(theirs.destroy_event(event))
        })
    }

    /// For a call that must cover every stream that this device has a handle to.
    pub(super) fn relay_peer_streams(&self, call: &'static str) -> Result<()> {
        self.peer_streams.values().iter().try_for_each(|peer| self.relay(peer, call))
    }
}
