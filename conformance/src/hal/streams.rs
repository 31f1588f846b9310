use super::UNKNOWN_HANDLES;
use crate::rig::{Held, Rig};
use crate::step::{OTHER_WORD, Step, WORD, beside, refused};
use pagequilt::hal::{FenceHandle, StreamHandle};

cases! { "streams":
    the_device_describes_itself,
    handles_are_distinct_and_not_zero,
    a_fence_passes_only_after_its_work,
    a_stream_is_idle_only_after_its_work,
    a_host_wait_ends_after_the_work,
    a_device_wait_orders_streams_even_once_its_fence_is_released,
    synchronizing_a_stream_waits_for_its_work,
    synchronizing_the_device_waits_for_every_stream,
    work_and_fences_outlive_their_stream,
    handles_work_on_any_thread,
    unknown_handles_are_refused(misuse),
}

/// Queues a fill on a lagging stream, and has `order` put a second stream's read after it.
pub(super) fn reader_sees_the_fill(
    rig: &Rig,
    order: impl FnOnce(StreamHandle, StreamHandle) -> Step,
) -> Step {
    const BYTES: u64 = 4096;
    let (transfer, writer, reader) = (rig.transfer()?, rig.stream()?, rig.stream()?);
    let at = rig.buffer(BYTES)?;
    transfer.write(reader, &OTHER_WORD.to_le_bytes(), at)?;
    rig.lag(writer)?;
    transfer.fill(writer, at, BYTES, WORD)?;
    order(writer, reader)?;
    rig.expect_fill(reader, at, BYTES, WORD)
}

fn the_device_describes_itself(rig: &Rig) -> Step {
    let (ordinal, total) = (rig.device.ordinal(), rig.device.total_bytes());
    let free = rig.device.free_bytes()?;
    ensure!(ordinal < 64, "the ordinal is {ordinal}");
    ensure!(total > 0 && free <= total, "{free} bytes are free of {total}");
    Ok(())
}

fn handles_are_distinct_and_not_zero(rig: &Rig) -> Step {
    let (first, second) = (rig.stream()?, rig.stream()?);
    ensure!(first != second && first.0 != 0 && second.0 != 0, "got {first:?} and {second:?}");
    ensure!(!rig.streams().is_capturing(first)?, "a new stream is capturing");
    let (first, second) = (rig.fence(first)?, rig.fence(first)?);
    ensure!(first != second && first.0 != 0 && second.0 != 0, "got {first:?} and {second:?}");
    Ok(())
}

fn a_fence_passes_only_after_its_work(rig: &Rig) -> Step {
    reader_sees_the_fill(rig, |writer, _| {
        let fence = rig.fence(writer)?;
        if !rig.streams().fence_passed(fence)? {
            rig.streams().synchronize_stream(writer)?;
            ensure!(rig.streams().fence_passed(fence)?, "an idle stream's fence has not passed");
        }
        Ok(())
    })
}

/// A device that never says "idle" is within its rights.
fn a_stream_is_idle_only_after_its_work(rig: &Rig) -> Step {
    reader_sees_the_fill(rig, |writer, _| {
        if !rig.streams().is_idle(writer)? {
            rig.streams().synchronize_stream(writer)?;
        }
        Ok(())
    })
}

fn a_host_wait_ends_after_the_work(rig: &Rig) -> Step {
    reader_sees_the_fill(rig, |writer, _| {
        let fence = rig.fence(writer)?;
        rig.streams().wait_on_host(fence)?;
        ensure!(rig.streams().fence_passed(fence)?, "the wait ended before the fence passed");
        Ok(())
    })
}

fn a_device_wait_orders_streams_even_once_its_fence_is_released(rig: &Rig) -> Step {
    reader_sees_the_fill(rig, |writer, reader| {
        let fence = rig.fence(writer)?;
        rig.streams().wait_on_device(reader, fence)?;
        rig.give_back(Held::Fence(fence))?;
        // A HAL that recycles events records this one into the event that was just released.
        rig.fence(rig.stream()?).map(drop)
    })
}

fn synchronizing_a_stream_waits_for_its_work(rig: &Rig) -> Step {
    reader_sees_the_fill(rig, |writer, _| Ok(rig.streams().synchronize_stream(writer)?))
}

fn synchronizing_the_device_waits_for_every_stream(rig: &Rig) -> Step {
    reader_sees_the_fill(rig, |_, _| Ok(rig.streams().synchronize_device()?))
}

fn work_and_fences_outlive_their_stream(rig: &Rig) -> Step {
    reader_sees_the_fill(rig, |writer, _| {
        let fence = rig.fence(writer)?;
        rig.give_back(Held::Stream(writer))?;
        Ok(rig.streams().wait_on_host(fence)?)
    })
}

fn handles_work_on_any_thread(rig: &Rig) -> Step {
    reader_sees_the_fill(rig, |writer, reader| {
        let fence = beside(|| rig.fence(writer), || Ok(()))?;
        beside(|| Ok(rig.streams().wait_on_device(reader, fence)?), || Ok(()))
    })
}

fn unknown_handles_are_refused(rig: &Rig) -> Step {
    let (streams, live, stale) = (rig.streams(), rig.stream()?, rig.stream()?);
    let (live_fence, stale_fence) = (rig.fence(live)?, rig.fence(live)?);
    rig.give_back(Held::Stream(stale))?;
    rig.give_back(Held::Fence(stale_fence))?;
    for stream in UNKNOWN_HANDLES.map(StreamHandle).into_iter().chain([stale]) {
        refused(streams.is_capturing(stream))?;
        refused(streams.record_fence(stream))?;
        refused(streams.wait_on_device(stream, live_fence))?;
        refused(streams.synchronize_stream(stream))?;
        refused(streams.release_stream(stream))?;
    }
    for fence in UNKNOWN_HANDLES.map(FenceHandle).into_iter().chain([stale_fence]) {
        refused(streams.fence_passed(fence))?;
        refused(streams.wait_on_device(live, fence))?;
        refused(streams.wait_on_host(fence))?;
        streams.release_fence(fence);
    }
    Ok(streams.wait_on_host(live_fence)?)
}
