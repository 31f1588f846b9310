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

  // For each request outside PyTorch's pools. It spares most captures a listing of all blocks.
  void note_request(CUDAStream stream) {
    if (stream.id() != 0 && !has_new_blocks_.load(std::memory_order_relaxed)) {
      has_new_blocks_ = true;
    }
  }

  void note_capture() {
    if (!has_new_blocks_.exchange(false)) return;
    std::lock_guard lock(mutex_);
    for (const pagequilt_block_info& block : blocks_of(allocator_)) {
      if (block.state == PAGEQUILT_BLOCK_LIVE && pools_.id_of(block.pool) == MempoolId_t{} &&
          native_stream(allocator_, block.stream) && live_.insert(block.address).second) {
        marks_.add(block.address);
      }
    }
  }

  void before_free(const void* address) {
    if (std::lock_guard lock(mutex_); live_.erase(address) == 0) return;
    marks_.remove(address);
    hold(address);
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
      if (!live_.empty()) has_new_blocks_ = true;
      for (const void* address : std::exchange(live_, {})) marks_.remove(address);
    }
    let_go();
  }

 private:
  const pagequilt_allocator allocator_;
  Pools& pools_;
  Marks& marks_;
  std::atomic<bool> has_new_blocks_{false};
  std::mutex mutex_;
  std::unordered_set<const void*> live_;
  std::vector<pagequilt_lease> leases_;
};

}  // namespace pagequilt
