use crate::model::Capture;
use crate::{Call, MockDevice, ViolationKind};
use pagequilt::hal::{ErrorKind, GraphHandle, Graphs, Result, StreamHandle};
use std::thread;

impl Graphs for MockDevice {
    fn begin_capture(&self, stream: StreamHandle) -> Result<()> {
        let mut driver = self.enter(Call::BeginCapture)?;
        let slot = driver.stream(stream)?;
        let capture = &mut driver.world.streams[slot].capture;
        if capture.is_some() {
            return Err(driver.refuse(ViolationKind::BadArgument, "the stream is capturing"));
        }
        *capture =
            Some(Capture { work: Vec::new(), thread: thread::current().id(), broken: false });
        Ok(())
    }

    fn end_capture(&self, stream: StreamHandle) -> Result<GraphHandle> {
        let mut driver = self.enter_unchecked(Call::EndCapture);
        let admitted = driver.admit();
        let slot = driver.stream(stream)?;
        let capture = driver.world.streams[slot].capture.take();
        admitted?;
        let Some(capture) = capture else {
            return Err(driver.refuse(ViolationKind::BadArgument, "the stream is not capturing"));
        };
        let elsewhere = capture.thread != thread::current().id();
        if elsewhere {
            driver.report(ViolationKind::BrokenCapture, "the capture began on another thread");
        }
        if elsewhere || capture.broken {
            return Err(driver.error(ErrorKind::Capture));
        }
        let handle = driver.world.new_handle();
        driver.context().graphs.insert(handle, capture.work.into());
        driver.context().books.graphs += 1;
        Ok(GraphHandle(handle))
    }

    /// The replay uses whatever memory is behind the captured addresses now.
    fn launch(&self, graph: GraphHandle, stream: StreamHandle) -> Result<()> {
        let mut driver = self.enter(Call::Launch)?;
        let work = driver.context().graphs.get(&graph.0).cloned();
        let work = work.ok_or_else(|| driver.unknown(graph))?;
        driver.submit(stream, &work)
    }

    fn release_graph(&self, graph: GraphHandle) -> Result<()> {
        let mut driver = self.enter(Call::ReleaseGraph)?;
        driver.context().graphs.remove(&graph.0).ok_or_else(|| driver.unknown(graph))?;
        driver.context().books.graphs -= 1;
        Ok(())
    }
}
