//! Under `--lag step`, a fence on a stream with no work passes by itself, as on a GPU.
//!
//! The mock's manual lag holds back even that fence. An allocator could then never learn that the
//! trace had waited for a stream, since it records its fences later, when it misses.

use pagequilt::hal::StreamHandle;
use pagequilt_runtime::mock::{Call, MockDevice};
use std::sync::{Mutex, PoisonError};

/// In force until it is dropped.
pub(super) struct IdleFencesPass(MockDevice);

impl IdleFencesPass {
    pub(super) fn install(device: &MockDevice, streams: Vec<StreamHandle>) -> Self {
        let (mock, were_idle) = (device.clone(), Mutex::new(Vec::new()));
        // The hook runs before each call, so all that an idle stream has gained is that fence.
        device.set_hook(move |call| {
            let mut were_idle = were_idle.lock().unwrap_or_else(PoisonError::into_inner);
            were_idle.drain(..).for_each(|stream| mock.finish(stream));
            if call == Call::RecordFence {
                were_idle.extend(streams.iter().filter(|&&stream| mock.queued(stream) == 0));
            }
        });
        Self(device.clone())
    }
}

impl Drop for IdleFencesPass {
    fn drop(&mut self) {
        self.0.clear_hook();
    }
}
