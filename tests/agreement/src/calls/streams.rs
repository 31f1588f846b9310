use crate::twins::{Twins, held, retire};

pub(super) fn create_stream(twins: &mut Twins<'_>) -> Option<()> {
    let gpu = twins.gpu();
    let made = twins.call(gpu, "create_stream", (), |it, _| it.streams().create_stream())?;
    twins.streams.push(held(gpu, made, 0));
    Some(())
}

pub(super) fn adopt_peer_stream(twins: &mut Twins<'_>) -> Option<()> {
    let stream = twins.stream(None)?;
    let gpu = 1 - twins.caller(&stream);
    let (mock, adopt) = (&twins.mocks[gpu], twins.adopt);
    let made = twins.call(gpu, "adopt_peer_stream", stream, |_, side| match side {
        0 => mock.adopt_peer_stream(stream.twin[0]),
        _ => adopt(gpu, stream.twin[1]),
    })?;
    twins.adopted.push(made[0]);
    twins.streams.push(held(gpu, made, 0));
    Some(())
}

/// Not during a capture, which on a driver lasts until the last fence on its stream is released.
pub(super) fn release_stream(twins: &mut Twins<'_>) -> Option<()> {
    let stream = twins.stream(None).filter(|_| twins.capturing.is_empty())?;
    let gpu = twins.caller(&stream);
    twins.call(gpu, "release_stream", stream, |it, side| {
        it.streams().release_stream(stream.twin[side])
    })?;
    retire(&mut twins.streams, stream.twin);
    Some(())
}

pub(super) fn ask_a_stream(twins: &mut Twins<'_>) -> Option<()> {
    let stream = twins.stream(None)?;
    let (gpu, twin) = (twins.caller(&stream), stream.twin);
    let asked =
        twins.call(gpu, "is_capturing", stream, |it, side| it.streams().is_capturing(twin[side]));
    asked.inspect(|&[mock, real]| twins.agree(mock, real));
    twins.call(gpu, "is_idle", stream, |it, side| it.streams().is_idle(twin[side]));
    twins.call(gpu, "synchronize_stream", stream, |it, side| {
        it.streams().synchronize_stream(twin[side])
    })?;
    Some(())
}

pub(super) fn record_fence(twins: &mut Twins<'_>) -> Option<()> {
    let stream = twins.stream(None)?;
    let gpu = twins.caller(&stream);
    let made = twins.call(gpu, "record_fence", stream, |it, side| {
        it.streams().record_fence(stream.twin[side])
    })?;
    twins.fences.push(held(gpu, made, 0));
    // When a fence passes is not compared, and on ROCm it decides whether a capture hides it.
    twins.call(gpu, "synchronize_stream", stream, |it, side| {
        it.streams().synchronize_stream(stream.twin[side])
    });
    if twins.adopted.contains(&stream.twin[0]) {
        twins.call(gpu, "wait_on_host", made, |it, side| it.streams().wait_on_host(made[side]));
    }
    Some(())
}

pub(super) fn record_device_fence(twins: &mut Twins<'_>) -> Option<()> {
    let gpu = twins.gpu();
    twins.mocks[gpu].profile().has_device_fences().then_some(())?;
    let made = twins.call(gpu, "record_device_fence", (), |it, _| {
        it.device_fences().unwrap().record_device_fence()
    })?;
    twins.fences.push(held(gpu, made, 0));
    Some(())
}

pub(super) fn suspend_or_resume(twins: &mut Twins<'_>) -> Option<()> {
    let gpu = twins.gpu();
    let suspends = twins.suspensions[gpu] == 0 || twins.rarely();
    for device in twins.devices(gpu) {
        let fences = device.device_fences()?;
        if suspends { fences.suspend_device_fences() } else { fences.resume_device_fences() }
    }
    let count = &mut twins.suspensions[gpu];
    *count = if suspends { *count + 1 } else { *count - 1 };
    Some(())
}

pub(super) fn ask_a_fence(twins: &mut Twins<'_>) -> Option<()> {
    let fence = twins.one_of(|twins| &twins.fences, None)?;
    let (gpu, twin) = (twins.caller(&fence), fence.twin);
    twins.call(gpu, "wait_on_host", fence, |it, side| it.streams().wait_on_host(twin[side]));
    let [mock, real] =
        twins.call(gpu, "fence_passed", fence, |it, side| it.streams().fence_passed(twin[side]))?;
    twins.agree(mock, real);
    Some(())
}

pub(super) fn wait_on_device(twins: &mut Twins<'_>) -> Option<()> {
    let (stream, fence) = (twins.stream(None)?, twins.one_of(|twins| &twins.fences, None)?);
    let gpu = twins.caller(&stream);
    twins.call(gpu, "wait_on_device", (stream, fence), |it, side| {
        it.streams().wait_on_device(stream.twin[side], fence.twin[side])
    })?;
    Some(())
}

pub(super) fn release_fence(twins: &mut Twins<'_>) -> Option<()> {
    let fence = twins.one_of(|twins| &twins.fences, None)?;
    let gpu = twins.caller(&fence);
    twins.call(gpu, "release_fence", fence, |it, side| {
        it.streams().release_fence(fence.twin[side]);
        Ok(())
    });
    (gpu == fence.gpu).then(|| retire(&mut twins.fences, fence.twin))
}

pub(super) fn synchronize_device(twins: &mut Twins<'_>) -> Option<()> {
    let gpu = twins.gpu();
    twins.call(gpu, "synchronize_device", (), |it, _| it.streams().synchronize_device())?;
    Some(())
}

pub(super) fn begin_capture(twins: &mut Twins<'_>) -> Option<()> {
    let stream = twins.stream(None)?;
    let gpu = twins.caller(&stream);
    twins.call(gpu, "begin_capture", stream, |it, side| {
        it.graphs().unwrap().begin_capture(stream.twin[side])
    })?;
    twins.capturing.push(stream);
    super::work::fill_on(twins, stream)
}

pub(super) fn end_capture(twins: &mut Twins<'_>) -> Option<()> {
    let stream = twins.capturing.last().copied().or_else(|| twins.stream(None))?;
    let gpu = twins.caller(&stream);
    let made = twins.call(gpu, "end_capture", stream, |it, side| {
        it.graphs().unwrap().end_capture(stream.twin[side])
    })?;
    twins.capturing.pop();
    twins.graphs.push(held(gpu, made, 0));
    Some(())
}

pub(super) fn release_graph(twins: &mut Twins<'_>) -> Option<()> {
    let graph = twins.one_of(|twins| &twins.graphs, None)?;
    let gpu = twins.caller(&graph);
    twins.call(gpu, "release_graph", graph, |it, side| {
        it.graphs().unwrap().release_graph(graph.twin[side])
    })?;
    retire(&mut twins.graphs, graph.twin);
    Some(())
}
