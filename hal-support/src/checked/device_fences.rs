//! A fence behind all streams breaks any capture that it meets, so it is recorded only under the
//! gate's lock, with nothing suspended and no watched stream capturing. Suspending takes the same
//! lock, so once that returns no record is under way. The calls made under it do not wait.

use super::streams::Stream;
use super::{Checked, require};
use crate::{Driver, lock};
use pagequilt::hal::{DeviceFences, DriverError, ErrorKind, FenceHandle, Result};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

const CALL: &str = "record_device_fence";

/// Shared by all the values of one GPU.
pub(super) struct FenceGate<D: Driver>(Mutex<Captures<D>>);

struct Captures<D: Driver> {
    suspensions: u64,
    /// By handle, the streams that can be asked at any time whether they are capturing.
    watched: BTreeMap<u64, Arc<Stream<D>>>,
}

impl<D: Driver> Default for FenceGate<D> {
    fn default() -> Self {
        Self(Mutex::new(Captures { suspensions: 0, watched: BTreeMap::new() }))
    }
}

impl<D: Driver> FenceGate<D> {
    pub(super) fn watch(&self, handle: u64, stream: Arc<Stream<D>>) {
        lock(&self.0).watched.insert(handle, stream);
    }

    /// Once this returns, no record touches the stream.
    pub(super) fn unwatch(&self, handle: u64) {
        let stream = lock(&self.0).watched.remove(&handle);
        // Outside the lock: a stream that is dropped in a capture resumes fences.
        drop(stream);
    }

    fn suspend(&self) {
        lock(&self.0).suspensions += 1;
    }

    fn resume(&self) {
        let mut captures = lock(&self.0);
        captures.suspensions = captures.suspensions.saturating_sub(1);
    }
}

/// Suspends device fences while it lives.
pub(super) struct Suspension<D: Driver>(Arc<FenceGate<D>>);

impl<D: Driver> Suspension<D> {
    pub(super) fn new(gate: &Arc<FenceGate<D>>) -> Self {
        gate.suspend();
        Self(gate.clone())
    }
}

impl<D: Driver> Drop for Suspension<D> {
    fn drop(&mut self) {
        self.0.resume();
    }
}

impl<D: Driver> DeviceFences for Checked<D> {
    fn record_device_fence(&self) -> Result<FenceHandle> {
        require(self.properties.device_events, CALL)?;
        self.relay_peer_streams(CALL)?;
        let in_capture = Err(DriverError::new(ErrorKind::Capture, CALL, 0));
        self.new_fence(None, |event| {
            self.direct(|driver| {
                let captures = lock(&self.fence_gate.0);
                if captures.suspensions > 0 {
                    return in_capture;
                }
                for stream in captures.watched.values() {
                    // SAFETY: a watched stream lives until it is unwatched, which takes this lock.
                    if unsafe { driver.is_capturing(&stream.inner) }? {
                        return in_capture;
                    }
                }
                // SAFETY: events live as long as `self`, and no fence has this one.
                unsafe { driver.record_device_event(event) }
            })
        })
    }

    fn suspend_device_fences(&self) {
        self.fence_gate.suspend();
    }

    fn resume_device_fences(&self) {
        self.fence_gate.resume();
    }
}
