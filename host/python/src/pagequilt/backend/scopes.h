// The scopes that route one device's requests to pools, and the captures that go with them.
//
// The library must hear of a capture before the driver does, and until the driver has ended it: a
// fence for the whole device would break it.
#pragma once

#include <algorithm>
#include <list>
#include <thread>

#include "pools.h"

namespace pagequilt {

class Scopes {
 public:
  using Covers = std::function<bool(cudaStream_t)>;

  Scopes(pagequilt_allocator allocator, Pools& pools) : allocator_(allocator), pools_(pools) {}

  // The pool for this thread's request on a stream, or no pool.
  pagequilt_pool route(CUDAStream stream) {
    if (C10_LIKELY(!routing_.load(std::memory_order_acquire))) return {};
    std::lock_guard lock(mutex_);
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (scope->covers && scope->covers(stream.stream())) return scope->handle;
    }
    return {};
  }

  bool has_capture() const { return captures_ > 0; }

  // Returns whether the scope is part of a capture.
  bool begin(MempoolId_t id, Covers covers, cudaStream_t current) {
    end_finished_captures();
    // PyTorch says that a scope is a graph's only once the capture has begun, if at all. A graph's
    // is opened just before that, and is the only kind that does not cover the current stream yet.
    const Kind kind = covers(current) ? Kind::kPool : Kind::kGraph;
    Scope scope{kind, current, id, pools_.retain(id), std::move(covers)};
    const bool is_capture = kind == Kind::kGraph || is_capturing(current);
    MempoolId_t serving = id;
    try {
      if (kind == Kind::kGraph) {
        join_enclosing_region(id);
      } else if (is_capture) {
        serving = pools_.during_capture(id, graph_pool_of(current).value_or(id));
        scope.handle = pools_.handle(serving);
      }
      if (is_capture) check(pagequilt_capture_begin(allocator_, scope.handle, &scope.capture));
    } catch (...) {
      pools_.release(id);
      throw;
    }
    if (is_capture) pools_.note_graph_in(serving);
    change([&](Ended&) { scopes_.push_back(std::move(scope)); });
    return is_capture;
  }

  void end(MempoolId_t id) {
    change([&](Ended& ended) {
      const auto scope = newest([&](const Scope& it) {
        return it.pool == id && (it.kind == Kind::kPool || it.kind == Kind::kGraph);
      });
      TORCH_CHECK(scope != scopes_.end(), "pagequilt: no requests are being routed to this pool");
      // A graph swaps scopes around a conditional node, while it goes on capturing.
      if (scope->kind == Kind::kGraph && scope->capture.id != 0 && is_capturing(scope->stream)) {
        scope->kind = Kind::kEndedGraph;
        scope->covers = nullptr;
      } else {
        remove(scope, ended);
      }
      remove_ended_graphs(ended);
    });
  }

  // PyTorch's notice of a capture that has begun, which may have no scope.
  void mark_capture_begin(DeviceIndex device) {
    Scope scope{Kind::kMark, c10::cuda::getCurrentCUDAStream(device).stream()};
    check(pagequilt_capture_declare(allocator_, &scope.capture));
    change([&](Ended&) { scopes_.push_back(std::move(scope)); });
  }

  void mark_capture_end() {
    change([&](Ended& ended) {
      const auto mark = newest([](const Scope& it) { return it.kind == Kind::kMark; });
      if (mark != scopes_.end()) remove(mark, ended);
    });
  }

  // PyTorch may never end the scope or the mark of a capture that failed. That would stop all
  // trimming, and the scope's test would go on reading a graph that may have been destroyed.
  // Returns whether it ended any.
  bool end_finished_captures() {
    return change([&](Ended& ended) {
      for (Scope& scope : scopes_) {
        if (scope.capture.id == 0 || !scope.is_this_threads() || is_capturing(scope.stream)) {
          continue;
        }
        if (scope.kind == Kind::kGraph) scope.covers = nullptr;
        ended.push_back(std::exchange(scope.capture, {}));
      }
      remove_ended_graphs(ended);
    });
  }

 private:
  enum class Kind { kPool, kGraph, kEndedGraph, kMark };

  struct Scope {
    bool is_this_threads() const { return thread == std::this_thread::get_id(); }

    Kind kind;
    cudaStream_t stream;
    MempoolId_t pool{};
    pagequilt_pool handle{};
    Covers covers = nullptr;
    pagequilt_capture capture{};
    std::thread::id thread = std::this_thread::get_id();
  };

  using Position = std::list<Scope>::iterator;
  using Ended = std::vector<pagequilt_capture>;

  // Edits the list under the lock, and then ends the captures that the edit gave up. A pool holds
  // the library's one reference, so a capture leaves none.
  template <typename Edit>
  bool change(Edit edit) {
    Ended ended;
    {
      std::lock_guard lock(mutex_);
      edit(ended);
      routing_ = std::any_of(scopes_.begin(), scopes_.end(),
                             [](const Scope& scope) { return scope.covers != nullptr; });
      captures_ = std::count_if(scopes_.begin(), scopes_.end(),
                                [](const Scope& scope) { return scope.capture.id != 0; });
    }
    for (pagequilt_capture capture : ended) check(pagequilt_capture_abort(allocator_, capture));
    return !ended.empty();
  }

  void join_enclosing_region(MempoolId_t graph) {
    std::lock_guard lock(mutex_);
    const auto outer = newest([](const Scope& it) { return it.kind == Kind::kPool; });
    if (outer != scopes_.end() && outer->is_this_threads()) pools_.join_region(graph, outer->pool);
  }

  // Nothing, if the capture is not one of PyTorch's graphs.
  std::optional<MempoolId_t> graph_pool_of(cudaStream_t capturing) {
    std::lock_guard lock(mutex_);
    const auto graph = newest([&](const Scope& it) {
      return it.kind == Kind::kGraph && it.covers && it.covers(capturing);
    });
    return graph == scopes_.end() ? std::nullopt : std::optional(graph->pool);
  }

  // This thread's newest that matches, or else any thread's.
  template <typename Matches>
  Position newest(Matches matches) {
    auto found = std::find_if(scopes_.rbegin(), scopes_.rend(), [&](const Scope& scope) {
      return scope.is_this_threads() && matches(scope);
    });
    if (found == scopes_.rend()) found = std::find_if(scopes_.rbegin(), scopes_.rend(), matches);
    return found == scopes_.rend() ? scopes_.end() : std::next(found).base();
  }

  Position remove(Position scope, Ended& ended) {
    if (scope->capture.id != 0) ended.push_back(scope->capture);
    return scopes_.erase(scope);
  }

  void remove_ended_graphs(Ended& ended) {
    for (auto scope = scopes_.begin(); scope != scopes_.end();) {
      const bool is_finished = scope->kind == Kind::kEndedGraph && !is_capturing(scope->stream);
      scope = is_finished ? remove(scope, ended) : std::next(scope);
    }
  }

  const pagequilt_allocator allocator_;
  Pools& pools_;
  std::atomic<bool> routing_{false};
  std::atomic<ptrdiff_t> captures_{0};
  std::mutex mutex_;
  std::list<Scope> scopes_;
};

}  // namespace pagequilt
