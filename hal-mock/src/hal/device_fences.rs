use crate::{Call, MockDevice, ViolationKind};
use pagequilt::hal::{DeviceFences, ErrorKind, FenceHandle, Result};

/// A capture begun on the mock stands for the program's own, so it suspends nothing: a fence that
/// meets it breaks it. Suspending and resuming reach no driver, and count as no call.
impl DeviceFences for MockDevice {
    fn record_device_fence(&self) -> Result<FenceHandle> {
        let mut driver = self.enter(Call::RecordDeviceFence)?;
        if !self.has_device_fences() {
            return Err(driver.error(ErrorKind::Unsupported));
        }
        if driver.context().fence_suspensions > 0 {
            return Err(driver.error(ErrorKind::Capture));
        }
        driver.forbid_any_capture()?;
        let points = driver.world.mark_all(self.index);
        Ok(driver.add_fence(points))
    }

    fn suspend_device_fences(&self) {
        self.with_context(|context| context.fence_suspensions += 1);
    }

    fn resume_device_fences(&self) {
        self.with_context(|context| match context.fence_suspensions.checked_sub(1) {
            Some(left) => context.fence_suspensions = left,
            None => {
                let detail = "resume_device_fences: they are not suspended".into();
                context.record(ViolationKind::BadArgument, true, detail);
            }
        });
    }
}
