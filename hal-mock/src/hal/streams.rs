use crate::driver::Driver;
use crate::model::{Effect, Point};
use crate::{Call, MockDevice};
use pagequilt::hal::{ErrorKind, FenceHandle, Result, StreamHandle, Streams};
use std::sync::Arc;

impl Driver<'_> {
    fn fence(&mut self, fence: FenceHandle) -> Result<Arc<Point>> {
        self.context().fences.get(&fence.0).cloned().ok_or_else(|| self.unknown(fence))
    }
}

impl Streams for MockDevice {
    fn create_stream(&self) -> Result<StreamHandle> {
        let mut driver = self.enter(Call::CreateStream)?;
        let slot = driver.world.new_stream(self.index);
        Ok(driver.world.new_stream_handle(slot))
    }

    fn release_stream(&self, stream: StreamHandle) -> Result<()> {
        let mut driver = self.enter_unchecked(Call::ReleaseStream);
        let admitted = driver.admit();
        let slot = driver.stream(stream)?;
        driver.context().streams.remove(&stream.0);
        driver.context().books.streams -= 1;
        let stream = &mut driver.world.streams[slot];
        stream.holders -= 1;
        if stream.holders == 0 {
            stream.capture = None;
        }
        admitted
    }

    fn is_capturing(&self, stream: StreamHandle) -> Result<bool> {
        let mut driver = self.enter(Call::IsCapturing)?;
        let slot = driver.stream(stream)?;
        Ok(driver.world.streams[slot].capture.is_some())
    }

    fn is_idle(&self, stream: StreamHandle) -> Result<bool> {
        let mut driver = self.enter(Call::IsIdle)?;
        let slot = driver.uncaptured_stream(stream)?;
        if !driver.world.streams[slot].queue.is_empty() {
            return Ok(false);
        }
        driver.synchronize(slot).map(|_| true)
    }

    fn record_fence(&self, stream: StreamHandle) -> Result<FenceHandle> {
        let mut driver = self.enter(Call::RecordFence)?;
        let slot = driver.uncaptured_stream(stream)?;
        let point = driver.world.mark(slot);
        let handle = driver.world.new_handle();
        driver.context().fences.insert(handle, point);
        driver.context().books.fences += 1;
        Ok(FenceHandle(handle))
    }

    fn fence_passed(&self, fence: FenceHandle) -> Result<bool> {
        let mut driver = self.enter(Call::FencePassed)?;
        let point = driver.fence(fence)?;
        Ok(!driver.world.is_hidden(&point) && driver.world.observe(&point))
    }

    fn wait_on_device(&self, stream: StreamHandle, fence: FenceHandle) -> Result<()> {
        let mut driver = self.enter(Call::WaitOnDevice)?;
        let point = driver.fence(fence)?;
        let slot = driver.uncaptured_stream(stream)?;
        driver.world.enqueue(slot, Effect::Wait(point));
        Ok(())
    }

    fn wait_on_host(&self, fence: FenceHandle) -> Result<()> {
        let mut driver = self.enter(Call::WaitOnHost)?;
        let point = driver.fence(fence)?;
        if driver.world.is_hidden(&point) {
            return Err(driver.error(ErrorKind::Capture));
        }
        driver.wait_for(&point).map(drop)
    }

    fn release_fence(&self, fence: FenceHandle) {
        let mut driver = self.enter_unchecked(Call::ReleaseFence);
        match driver.context().fences.remove(&fence.0) {
            Some(_) => driver.context().books.fences -= 1,
            None => _ = driver.unknown(fence),
        }
    }

    fn synchronize_stream(&self, stream: StreamHandle) -> Result<()> {
        let mut driver = self.enter(Call::SynchronizeStream)?;
        let slot = driver.uncaptured_stream(stream)?;
        driver.synchronize(slot).map(drop)
    }

    fn synchronize_device(&self) -> Result<()> {
        self.enter(Call::SynchronizeDevice)?.synchronize_device().map(drop)
    }
}
