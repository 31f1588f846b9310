use super::Checked;
use crate::Driver;
use pagequilt::hal::{GraphHandle, Graphs, Result, StreamHandle};

impl<D: Driver> Graphs for Checked<D> {
    fn begin_capture(&self, stream: StreamHandle) -> Result<()> {
        // SAFETY: `on_stream` keeps the stream alive.
        self.on_stream(stream, "begin_capture", |driver, it| unsafe { driver.begin_capture(it) })
    }

    fn end_capture(&self, stream: StreamHandle) -> Result<GraphHandle> {
        let stream = self.streams.get(stream.0, "end_capture")?;
        // SAFETY: the clone keeps the stream alive.
        let graph = self.relaxed(|driver| unsafe { driver.end_capture(&stream.inner) })?;
        Ok(GraphHandle(self.graphs.insert(graph)))
    }

    fn launch(&self, graph: GraphHandle, stream: StreamHandle) -> Result<()> {
        let graph = self.graphs.get(graph.0, "launch")?;
        // SAFETY: a graph is not destroyed while a clone of it exists.
        self.on_stream(stream, "launch", |driver, it| unsafe { driver.launch_graph(*graph, it) })
    }

    fn release_graph(&self, graph: GraphHandle) -> Result<()> {
        self.graphs.destroy(graph.0, "release_graph", |&graph| {
            // SAFETY: no other call has the graph, or can find it.
            self.relaxed(|driver| unsafe { driver.destroy_graph(graph) })
        })
    }
}
