use super::Checked;
use super::kernels::Flag;
use crate::{CallMode, Driver, Raw, lock};
use pagequilt::hal::{DriverError, ErrorKind, FenceHandle, Result, StreamHandle, Streams};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

pub(super) struct Stream<D: Driver> {
    pub(super) inner: D::Stream,
    /// Where this stream's signals report that they gave up.
    pub(super) timed_out: OnceLock<Flag>,
}

pub(super) struct Fence<D: Driver> {
    pub(super) event: Arc<Raw>,
    /// Kept for drivers whose events point at their stream.
    stream: Arc<Stream<D>>,
    passed: AtomicBool,
}

impl<D: Driver> Checked<D> {
    /// Gives a handle to one of the driver's streams, with no driver call.
    ///
    /// # Safety
    ///
    /// The stream is this device's, is the same on every thread, and lives while it is used.
    pub unsafe fn insert_stream(&self, stream: D::Stream) -> StreamHandle {
        StreamHandle(self.streams.insert(Stream { inner: stream, timed_out: OnceLock::new() }))
    }

    /// Looks at the driver's stream behind a handle.
    pub fn with_stream<T>(
        &self,
        stream: StreamHandle,
        look: impl FnOnce(&D::Stream) -> T,
    ) -> Result<T> {
        Ok(look(&self.streams.get(stream.0, "stream lookup")?.inner))
    }

    /// Makes calls on a stream, which stays alive meanwhile, in the thread's own capture mode.
    pub(super) fn on_stream<T>(
        &self,
        stream: StreamHandle,
        call: &'static str,
        calls: impl FnOnce(&D, &D::Stream) -> Result<T>,
    ) -> Result<T> {
        let stream = self.streams.get(stream.0, call)?;
        self.direct(|driver| calls(driver, &stream.inner))
    }

    /// Makes calls that would break a capture: refused on a capturing stream, else in relaxed mode.
    pub(super) fn outside_capture<T>(
        &self,
        stream: StreamHandle,
        call: &'static str,
        calls: impl FnOnce(&D, &D::Stream) -> Result<T>,
    ) -> Result<T> {
        self.unless_capturing(CallMode::Relaxed, &*self.streams.get(stream.0, call)?, call, calls)
    }

    fn unless_capturing<T>(
        &self,
        mode: CallMode,
        stream: &Stream<D>,
        call: &'static str,
        calls: impl FnOnce(&D, &D::Stream) -> Result<T>,
    ) -> Result<T> {
        self.driver.enter(mode, || {
            // SAFETY: the borrow keeps the stream alive.
            if unsafe { self.driver.is_capturing(&stream.inner) }? {
                return Err(DriverError::new(ErrorKind::Capture, call, 0));
            }
            calls(&self.driver, &stream.inner)
        })
    }

    /// Whether a fence has passed, by `look` unless that is known or would break a capture.
    fn observe(&self, fence: &Fence<D>, look: impl FnOnce(&D) -> Result<bool>) -> Result<bool> {
        if fence.passed.load(Ordering::Acquire) {
            return Ok(true);
        }
        let passed = self.relaxed(|driver| {
            // SAFETY: the fence keeps the stream's value.
            let hidden = unsafe { driver.events_are_hidden(&fence.stream.inner) };
            if hidden { Ok(false) } else { look(driver) }
        })?;
        fence.passed.fetch_or(passed, Ordering::Release);
        Ok(passed)
    }

    fn take_event(&self) -> Result<Arc<Raw>> {
        let mut spare = lock(&self.spare_events);
        if let Some(index) = spare.iter().rposition(|event| Arc::strong_count(event) == 1) {
            return Ok(spare.swap_remove(index));
        }
        drop(spare);
        // SAFETY: the call takes no handle.
        self.relaxed(|driver| unsafe { driver.create_event() }).map(Arc::new)
    }
}

impl<D: Driver> Streams for Checked<D> {
    fn create_stream(&self) -> Result<StreamHandle> {
        // SAFETY: the new stream is this device's, and its value keeps it alive.
        self.relaxed(|driver| unsafe { Ok(self.insert_stream(driver.create_stream()?)) })
    }

    fn release_stream(&self, stream: StreamHandle) -> Result<()> {
        self.streams.remove(stream.0, "release_stream").map(drop)
    }

    fn is_capturing(&self, stream: StreamHandle) -> Result<bool> {
        // SAFETY: `on_stream` keeps the stream alive.
        self.on_stream(stream, "is_capturing", |driver, it| unsafe { driver.is_capturing(it) })
    }

    fn is_idle(&self, stream: StreamHandle) -> Result<bool> {
        // SAFETY: `outside_capture` keeps the stream alive.
        self.outside_capture(stream, "is_idle", |driver, it| unsafe { driver.is_idle(it) })
    }

    fn record_fence(&self, stream: StreamHandle) -> Result<FenceHandle> {
        let stream = self.streams.get(stream.0, "record_fence")?;
        let event = self.take_event()?;
        // SAFETY: events live as long as `self`, and no fence has this one.
        let record = |driver: &D, it: &_| unsafe { driver.record_event(*event, it) };
        match self.unless_capturing(CallMode::Direct, &stream, "record_fence", record) {
            Ok(()) => {
                let fence = Fence { event, stream, passed: AtomicBool::new(false) };
                Ok(FenceHandle(self.fences.insert(fence)))
            }
            Err(error) => {
                lock(&self.spare_events).push(event);
                Err(error)
            }
        }
    }

    fn fence_passed(&self, fence: FenceHandle) -> Result<bool> {
        let fence = self.fences.get(fence.0, "fence_passed")?;
        // SAFETY: events live as long as `self`.
        self.observe(&fence, |driver| unsafe { driver.event_passed(*fence.event) })
    }

    fn wait_on_device(&self, stream: StreamHandle, fence: FenceHandle) -> Result<()> {
        let fence = self.fences.get(fence.0, "wait_on_device")?;
        let stream = self.streams.get(stream.0, "wait_on_device")?;
        // SAFETY: events live as long as `self`.
        self.unless_capturing(CallMode::Direct, &stream, "wait_on_device", |driver, it| unsafe {
            driver.wait_on_device(it, *fence.event)
        })
    }

    fn wait_on_host(&self, fence: FenceHandle) -> Result<()> {
        let fence = self.fences.get(fence.0, "wait_on_host")?;
        // SAFETY: events live as long as `self`.
        let wait = |driver: &D| unsafe { driver.wait_on_host(*fence.event) }.map(|()| true);
        let passed = self.observe(&fence, wait)?;
        passed.then_some(()).ok_or(DriverError::new(ErrorKind::Capture, "wait_on_host", 0))
    }

    fn release_fence(&self, fence: FenceHandle) {
        if let Ok(fence) = self.fences.remove(fence.0, "release_fence") {
            lock(&self.spare_events).push(fence.event.clone());
        }
    }

    fn synchronize_stream(&self, stream: StreamHandle) -> Result<()> {
        // SAFETY: `outside_capture` keeps the stream alive.
        self.outside_capture(stream, "synchronize_stream", |driver, stream| unsafe {
            driver.synchronize_stream(stream)
        })
    }

    fn synchronize_device(&self) -> Result<()> {
        // SAFETY: the call takes no handle.
        self.direct(|driver| unsafe { driver.synchronize_device() })
    }
}
