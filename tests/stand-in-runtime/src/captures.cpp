// Captures and graphs. The mock captures single streams, so the work of one that joins a capture
// goes to the stream that began it. The order in which it was issued is one that the graph allows.

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime.h"

using namespace stand_in;

struct CUgraph_st {
  size_t nodes = 0;
  // Shared with its instances, which may outlive it.
  std::shared_ptr<CUgraphExec_st> in_driver;
};

namespace {

struct Capture {
  // The first began it.
  std::vector<cudaStream_t> streams;
  std::unique_ptr<CUgraph_st> graph = std::make_unique<CUgraph_st>();
  bool broken = false;
};

std::recursive_mutex mutex;
auto& captures = *new std::map<uint64_t, Capture>;
uint64_t last_capture = 0;

std::shared_ptr<CUgraphExec_st> end_in_driver(cudaStream_t stream) {
  CUgraph graph = nullptr;
  CUgraphExec instance = nullptr;
  if (cuStreamEndCapture(stream, &graph) != CUDA_SUCCESS) return nullptr;
  check(cuGraphInstantiateWithFlags(&instance, graph, 0));
  check(cuGraphDestroy(graph));
  return {instance, [](CUgraphExec last) { on_device([&] { check(cuGraphExecDestroy(last)); }); }};
}

cudaError_t describe(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                     cudaGraph_t* graph, size_t* dependencies) {
  return on_device([&] {
    std::lock_guard lock(mutex);
    const uint64_t found = capture_of(stream);
    *status = cudaStreamCaptureStatusNone;
    if (!found) return;
    const Capture& capture = captures[found];
    *status = capture.broken ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    if (id) *id = found;
    if (graph) *graph = capture.graph.get();
    if (dependencies) *dependencies = 0;
  });
}

CUgraph_st* graph_behind(cudaGraphExec_t instance) {
  return reinterpret_cast<CUgraph_st*>(instance);
}

}  // namespace

uint64_t stand_in::capture_of(cudaStream_t stream) {
  std::lock_guard lock(mutex);
  for (const auto& [id, capture] : captures) {
    if (std::count(capture.streams.begin(), capture.streams.end(), stream)) return id;
  }
  return 0;
}

void stand_in::join_capture(cudaStream_t stream, uint64_t capture) {
  std::lock_guard lock(mutex);
  if (capture_of(stream) == capture) return;
  require(captures.count(capture), cudaErrorInvalidValue);
  require(!capture_of(stream), cudaErrorStreamCaptureMerge);
  require(stream, cudaErrorStreamCaptureImplicit);
  // So that the driver too says that it is capturing.
  check(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  captures[capture].streams.push_back(stream);
}

cudaStream_t stand_in::stream_for_work(cudaStream_t stream) {
  std::lock_guard lock(mutex);
  const uint64_t id = capture_of(stream);
  if (!id) return stream;
  Capture& capture = captures[id];
  require(!capture.broken, cudaErrorStreamCaptureInvalidated);
  capture.graph->nodes++;
  return capture.streams.front();
}

void stand_in::forbid_capture_on(cudaStream_t stream) {
  std::lock_guard lock(mutex);
  const uint64_t id = capture_of(stream);
  if (id) captures[id].broken = true;
  require(!id, cudaErrorStreamCaptureUnsupported);
}

void stand_in::forbid_any_capture() {
  std::lock_guard lock(mutex);
  for (auto& [id, capture] : captures) capture.broken = true;
  require(captures.empty(), cudaErrorStreamCaptureUnsupported);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return on_device([&] {
    auto exchanged = static_cast<CUstreamCaptureMode>(*mode);
    check(cuThreadExchangeStreamCaptureMode(&exchanged));
    *mode = static_cast<cudaStreamCaptureMode>(exchanged);
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return on_device([&] {
    std::lock_guard lock(mutex);
    require(stream, cudaErrorStreamCaptureUnsupported);
    require(!capture_of(stream), cudaErrorIllegalState);
    check(cuStreamBeginCapture(stream, static_cast<CUstreamCaptureMode>(mode)));
    captures[++last_capture].streams = {stream};
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return on_device([&] {
    std::lock_guard lock(mutex);
    *graph = nullptr;
    const uint64_t id = capture_of(stream);
    require(id, cudaErrorIllegalState);
    require(captures[id].streams.front() == stream, cudaErrorStreamCaptureUnmatched);
    Capture capture = std::move(captures.extract(id).mapped());
    for (cudaStream_t each : capture.streams) {
      auto captured = end_in_driver(each);
      capture.broken |= !captured;
      if (each == stream) capture.graph->in_driver = captured;
    }
    require(!capture.broken, cudaErrorStreamCaptureInvalidated);
    *graph = capture.graph.release();
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return describe(stream, status, nullptr, nullptr, nullptr);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependencies) {
  return describe(stream, status, id, graph, dependencies);
}

// Nodes are counted, and have no handles.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return on_device([&] {
    require(!nodes, cudaErrorNotSupported);
    *count = graph->nodes;
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return on_device([&] { delete graph; });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* instance, cudaGraph_t graph, unsigned long long) {
  return on_device([&] { *instance = reinterpret_cast<cudaGraphExec_t>(new CUgraph_st(*graph)); });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* instance, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(instance, graph, flags);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) {
  return cudaGraphDestroy(graph_behind(instance));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
  return on_device([&] {
    check(cuGraphLaunch(graph_behind(instance)->in_driver.get(), stream_for_work(stream)));
  });
}
