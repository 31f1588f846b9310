use super::UNKNOWN_HANDLES;
use crate::rig::{Held, Rig};
use crate::step::{OTHER_WORD, Step, WORD, beside, refused};
use pagequilt::Address;
use pagequilt::hal::{GraphHandle, StreamHandle};

cases! { "graphs":
    captured_work_runs_at_each_launch_and_not_before,
    a_queued_replay_outlives_its_graph,
    a_replay_uses_the_page_that_is_mapped_then,
    other_calls_leave_a_capture_intact,
    a_broken_capture_fails_and_ends(misuse),
    a_graph_whose_memory_is_gone_is_not_launched(misuse),
    unknown_graphs_are_refused(misuse),
}

const BYTES: u64 = 256;

fn capture_fill(rig: &Rig, stream: StreamHandle, at: Address) -> Step<GraphHandle> {
    rig.capture(stream, || Ok(rig.transfer()?.fill(stream, at, BYTES, WORD)?))
}

fn captured_work_runs_at_each_launch_and_not_before(rig: &Rig) -> Step {
    let (graphs, transfer) = (rig.graphs()?, rig.transfer()?);
    let (captured, other) = (rig.stream()?, rig.stream()?);
    let (from, to) = (rig.buffer(BYTES)?, rig.buffer(BYTES)?);
    transfer.fill(captured, to, BYTES, OTHER_WORD)?;
    let graph = rig.capture(captured, || {
        ensure!(rig.streams().is_capturing(captured)?, "the stream is not capturing");
        ensure!(!rig.streams().is_capturing(other)?, "another stream is capturing");
        transfer.fill(captured, from, BYTES, WORD)?;
        Ok(transfer.copy(captured, from, to, BYTES)?)
    })?;
    ensure!(graph.0 != 0, "the handle is zero");
    ensure!(!rig.streams().is_capturing(captured)?, "the stream is still capturing");
    rig.expect_fill(captured, to, BYTES, OTHER_WORD)?;
    for stream in [captured, other] {
        transfer.fill(stream, to, BYTES, OTHER_WORD)?;
        graphs.launch(graph, stream)?;
        rig.expect_fill(stream, to, BYTES, WORD)?;
    }
    Ok(())
}

fn a_queued_replay_outlives_its_graph(rig: &Rig) -> Step {
    let (stream, at) = (rig.stream()?, rig.buffer(BYTES)?);
    let graph = capture_fill(rig, stream, at)?;
    rig.transfer()?.fill(stream, at, BYTES, OTHER_WORD)?;
    rig.lag(stream)?;
    rig.graphs()?.launch(graph, stream)?;
    rig.give_back(Held::Graph(graph))?;
    rig.expect_fill(stream, at, BYTES, WORD)
}

fn a_replay_uses_the_page_that_is_mapped_then(rig: &Rig) -> Step {
    let (stream, size) = (rig.stream()?, rig.granule()?);
    let at = rig.place(rig.reserve(size)?, size, rig.page(size)?)?;
    let graph = capture_fill(rig, stream, at)?;
    rig.give_back(Held::Mapping(at, size))?;
    rig.place(at, size, rig.page(size)?)?;
    rig.transfer()?.fill(stream, at, BYTES, OTHER_WORD)?;
    rig.graphs()?.launch(graph, stream)?;
    rig.expect_fill(stream, at, BYTES, WORD)
}

fn other_calls_leave_a_capture_intact(rig: &Rig) -> Step {
    let (transfer, stream, at) = (rig.transfer()?, rig.stream()?, rig.buffer(BYTES)?);
    transfer.fill(stream, at, BYTES, OTHER_WORD)?;
    rig.streams().synchronize_stream(stream)?;
    let what_a_miss_does = || {
        let other = rig.stream()?;
        let fence = rig.fence(other)?;
        rig.streams().fence_passed(fence)?;
        rig.streams().is_idle(other)?;
        rig.streams().wait_on_device(rig.stream()?, fence)?;
        rig.streams().wait_on_host(fence)?;
        rig.streams().synchronize_stream(other)?;
        rig.give_back(Held::Fence(fence))?;
        rig.give_back(Held::Stream(other))?;
        rig.device.free_bytes()?;
        rig.buffer(BYTES)?;
        if rig.device.virtual_memory().is_some() {
            let size = rig.granule()?;
            let (base, page) = (rig.reserve(size)?, rig.page(size)?);
            rig.give_back(Held::Mapping(rig.place(base, size, page)?, size))?;
            rig.give_back(Held::Page(page))?;
            rig.give_back(Held::Reservation(base, size))?;
        }
        Ok(())
    };
    let graph = rig.capture(stream, || {
        beside(what_a_miss_does, what_a_miss_does)?;
        Ok(transfer.fill(stream, at, BYTES, WORD)?)
    })?;
    rig.graphs()?.launch(graph, stream)?;
    rig.expect_fill(stream, at, BYTES, WORD)
}

fn a_broken_capture_fails_and_ends(rig: &Rig) -> Step {
    let (graphs, transfer) = (rig.graphs()?, rig.transfer()?);
    let (stream, at) = (rig.stream()?, rig.buffer(BYTES)?);
    graphs.begin_capture(stream)?;
    // This breaks the capture, whatever it returns.
    _ = rig.streams().synchronize_device();
    let still_capturing = rig.streams().is_capturing(stream);
    let ended = rig.hold(graphs.end_capture(stream), Held::Graph);
    ensure!(still_capturing?, "a broken capture does not count as one");
    ensure!(ended.is_err(), "a broken capture gave a graph");
    ensure!(!rig.streams().is_capturing(stream)?, "the stream is still capturing");
    transfer.fill(stream, at, BYTES, WORD)?;
    rig.expect_fill(stream, at, BYTES, WORD)
}

fn a_graph_whose_memory_is_gone_is_not_launched(rig: &Rig) -> Step {
    let (graphs, host, stream) = (rig.graphs()?, rig.host_memory()?, rig.stream()?);
    let (at, buffer) = (rig.buffer(BYTES)?, rig.hold(host.allocate_host(BYTES), Held::Host)?);
    let saves = rig.capture(stream, || Ok(host.save(stream, at, buffer, 0, BYTES)?))?;
    rig.give_back(Held::Host(buffer))?;
    refused(graphs.launch(saves, stream))?;
    if rig.device.plain_memory().is_some() {
        let fills = capture_fill(rig, stream, at)?;
        rig.give_back(Held::Plain(at, BYTES))?;
        refused(graphs.launch(fills, stream))?;
    }
    Ok(())
}

fn unknown_graphs_are_refused(rig: &Rig) -> Step {
    let (graphs, stream) = (rig.graphs()?, rig.stream()?);
    let stale = capture_fill(rig, stream, rig.buffer(BYTES)?)?;
    refused(graphs.launch(stale, StreamHandle(0)))?;
    refused(graphs.begin_capture(StreamHandle(0)))?;
    ensure!(graphs.end_capture(stream).is_err(), "a capture ended twice");
    rig.give_back(Held::Graph(stale))?;
    for graph in UNKNOWN_HANDLES.map(GraphHandle).into_iter().chain([stale]) {
        refused(graphs.launch(graph, stream))?;
        refused(graphs.release_graph(graph))?;
    }
    Ok(())
}
