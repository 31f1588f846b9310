use super::streams::reader_sees_the_fill;
use crate::rig::{Held, Rig};
use crate::step::{Step, WORD, beside, fails_with};
use pagequilt::hal::{DeviceFences, ErrorKind, FenceHandle};

cases! { "device_fences":
    a_fence_passes_only_after_every_streams_work,
    a_host_wait_ends_after_a_released_streams_work,
    a_device_wait_orders_a_stream_after_the_others,
    suspension_is_counted,
    a_suspended_fence_leaves_a_capture_intact,
    an_earlier_fence_can_be_watched_during_a_capture,
}

fn fence(rig: &Rig) -> Step<FenceHandle> {
    rig.hold(rig.device_fences()?.record_device_fence(), Held::Fence)
}

/// Resumes however a case ends.
struct Suspension<'a>(&'a dyn DeviceFences);

impl<'a> Suspension<'a> {
    fn new(fences: &'a dyn DeviceFences) -> Self {
        fences.suspend_device_fences();
        Self(fences)
    }
}

impl Drop for Suspension<'_> {
    fn drop(&mut self) {
        self.0.resume_device_fences();
    }
}

fn a_fence_passes_only_after_every_streams_work(rig: &Rig) -> Step {
    reader_sees_the_fill(rig, |_, _| {
        let fence = fence(rig)?;
        if !rig.streams().fence_passed(fence)? {
            rig.streams().synchronize_device()?;
            ensure!(rig.streams().fence_passed(fence)?, "an idle device's fence has not passed");
        }
        Ok(())
    })
}

fn a_host_wait_ends_after_a_released_streams_work(rig: &Rig) -> Step {
    reader_sees_the_fill(rig, |writer, _| {
        rig.give_back(Held::Stream(writer))?;
        Ok(rig.streams().wait_on_host(fence(rig)?)?)
    })
}

fn a_device_wait_orders_a_stream_after_the_others(rig: &Rig) -> Step {
    reader_sees_the_fill(rig, |_, reader| Ok(rig.streams().wait_on_device(reader, fence(rig)?)?))
}

fn suspension_is_counted(rig: &Rig) -> Step {
    let (_stream, fences) = (rig.stream()?, rig.device_fences()?);
    for suspension in [Suspension::new(fences), Suspension::new(fences)] {
        fails_with(ErrorKind::Capture, fences.record_device_fence())?;
        drop(suspension);
    }
    fence(rig).map(drop)
}

/// Declares a capture, runs `meanwhile` inside it on two threads, and replays the graph.
fn leaves_a_capture_intact(rig: &Rig, meanwhile: impl Fn() -> Step + Sync) -> Step {
    const BYTES: u64 = 256;
    let (stream, at) = (rig.stream()?, rig.buffer(BYTES)?);
    let _suspension = Suspension::new(rig.device_fences()?);
    let graph = rig.capture(stream, || {
        beside(&meanwhile, &meanwhile)?;
        Ok(rig.transfer()?.fill(stream, at, BYTES, WORD)?)
    })?;
    rig.graphs()?.launch(graph, stream)?;
    rig.expect_fill(stream, at, BYTES, WORD)
}

fn a_suspended_fence_leaves_a_capture_intact(rig: &Rig) -> Step {
    leaves_a_capture_intact(rig, || {
        fails_with(ErrorKind::Capture, rig.device_fences()?.record_device_fence())
    })
}

fn an_earlier_fence_can_be_watched_during_a_capture(rig: &Rig) -> Step {
    let (busy, waiter) = (rig.stream()?, rig.stream()?);
    rig.lag(busy)?;
    let fence = fence(rig)?;
    leaves_a_capture_intact(rig, || {
        rig.streams().fence_passed(fence)?;
        rig.streams().wait_on_device(waiter, fence)?;
        Ok(rig.streams().wait_on_host(fence)?)
    })
}
