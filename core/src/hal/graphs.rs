use super::{Result, StreamHandle};

/// Captured work that can be replayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GraphHandle(pub u64);

/// Graph capture and replay. The allocator only needs to be told of a capture; these calls let one
/// test or example capture on any device.
pub trait Graphs {
    /// Starts to capture the stream's work instead of running it, in the driver's global mode.
    fn begin_capture(&self, stream: StreamHandle) -> Result<()>;

    /// Ends the capture, on the thread that began it. Fails if something broke the capture; the
    /// stream stops capturing either way.
    fn end_capture(&self, stream: StreamHandle) -> Result<GraphHandle>;

    /// Queues a replay.
    fn launch(&self, graph: GraphHandle, stream: StreamHandle) -> Result<()>;

    /// Gives up a graph. Queued replays still run.
    fn release_graph(&self, graph: GraphHandle) -> Result<()>;
}
