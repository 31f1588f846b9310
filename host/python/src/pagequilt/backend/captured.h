// Blocks outside a graph's pool that the graph may use after their free.
//
// A graph captures the addresses of what its warm-up left on a side stream, such as cuBLAS's
// workspace, and PyTorch itself may free those while the graph lives. Replays still work there,
// since the memory stays mapped and on that stream until the cache is emptied. So here such a block
// stays pending until then, or until memory runs out or no graph is left.
#pragma once

#include <unordered_set>

#include "marks.h"
#include "pools.h"

namespace pagequilt {

class CapturedBlocks {
 public:
  CapturedBlocks(pagequilt_allocator allocator, Pools& pools, Marks& marks)
      : allocator_(allocator), pools_(pools), marks_(marks) {}

  // For each new block outside PyTorch's pools.
  void note_block(const void* address, CUDAStream stream) {
    if (stream.id() != 0 && !needs_listing_.load(std::memory_order_relaxed)) add_recent(address);
  }

  void note_capture() {
    std::lock_guard lock(mutex_);
    live_.merge(recent_);
    requests_ = 0;
    if (!needs_listing_.exchange(false)) return;
    for (const pagequilt_block_info& block : blocks_of(allocator_)) {
      if (block.state == PAGEQUILT_BLOCK_LIVE && pools_.id_of(block.pool) == MempoolId_t{} &&
          native_stream(allocator_, block.stream) && live_.insert(block.address).second) {
        marks_.add(block.address);
      }
    }
  }

  void before_free(const void* address) {
    std::unique_lock lock(mutex_);
    const bool is_captured = live_.erase(address) != 0;
    if (is_captured || recent_.erase(address) != 0) marks_.remove(address);
    lock.unlock();
    if (is_captured) hold(address);
  }

  // Keeps a block pending after its free.
  void hold(const void* address) {
    pagequilt_lease lease;
    check(pagequilt_lease_begin(allocator_, address, &lease));
    std::lock_guard lock(mutex_);
    leases_.push_back(lease);
  }

  // Lets the freed blocks be reused, and returns whether there were any.
  bool let_go() {
    std::unique_lock lock(mutex_);
    const std::vector<pagequilt_lease> leases = std::exchange(leases_, {});
    lock.unlock();
    for (pagequilt_lease lease : leases) check(pagequilt_lease_end(allocator_, lease));
    return !leases.empty();
  }

  // For when no graph is left.
  void forget() {
    {
      std::lock_guard lock(mutex_);
      if (!live_.empty()) needs_listing_ = true;
      unmark(live_);
    }
    let_go();
  }

 private:
  using Addresses = std::unordered_set<const void*>;

  // Following side streams' blocks one by one spares a run of captures a listing of all blocks
  // each. It stops after this many requests, so that it costs other work nothing.
  static constexpr int kMostRecentRequests = 256;

  C10_NOINLINE void add_recent(const void* address) {
    std::lock_guard lock(mutex_);
    if (++requests_ > kMostRecentRequests) {
      needs_listing_ = true;
      unmark(recent_);
    } else if (live_.count(address) == 0 && recent_.insert(address).second) {
      marks_.add(address);
    }
  }

  void unmark(Addresses& addresses) {
    for (const void* address : std::exchange(addresses, {})) marks_.remove(address);
  }

  const pagequilt_allocator allocator_;
  Pools& pools_;
  Marks& marks_;
  std::atomic<bool> needs_listing_{false};
  std::mutex mutex_;
  // Since the last capture: the requests on side streams, and those of their blocks that are live.
  int requests_ = 0;
  Addresses recent_;
  // The blocks that were live at a capture, and still are.
  Addresses live_;
  std::vector<pagequilt_lease> leases_;
};

}  // namespace pagequilt
