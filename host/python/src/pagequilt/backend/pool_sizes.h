// How much each of PyTorch's pools holds, with peaks and totals.
//
// A pool only grows until it is released, and only shrinks after. So it is enough to measure it
// when it is released, and whenever the figures are wanted.
#pragma once

#include "pools.h"
#include "releases.h"

namespace pagequilt {

class PoolSizes {
 public:
  using Sizes = std::map<MempoolId_t, c10::CachingAllocator::StatArray>;

  PoolSizes(pagequilt_allocator allocator, Pools& pools) : allocator_(allocator), pools_(pools) {}

  void before_release(MempoolId_t id) {
    if (!release::kHasPoolStatistics) return;
    std::lock_guard lock(mutex_);
    if (reserved_by(allocator_, pools_.handle(id)) != measured(id)) measure();
  }

  Sizes current() {
    std::lock_guard lock(mutex_);
    refresh();
    return sizes_;
  }

  void reset(void (c10::CachingAllocator::Stat::*part)()) {
    std::lock_guard lock(mutex_);
    refresh();
    for (auto& [id, gauges] : sizes_) {
      for (auto& gauge : gauges) (gauge.*part)();
    }
  }

 private:
  // PyTorch's order.
  enum Size { kAll, kSmall, kLarge, kSizes };

  uint64_t measured(MempoolId_t id) const {
    const auto found = sizes_.find(id);
    return found == sizes_.end() ? 0 : found->second[kAll].current;
  }

  void refresh() {
    if (!release::kHasPoolStatistics) return;
    const auto reserved = pools_.reserved();
    bool is_stale = false;
    for (const auto& [id, bytes] : reserved) is_stale |= bytes != measured(id);
    // The library has no figure for a released pool.
    for (const auto& [id, gauges] : sizes_) {
      is_stale |= gauges[kAll].current != 0 && reserved.count(id) == 0;
    }
    if (is_stale) measure();
  }

  void measure() {
    std::map<MempoolId_t, std::array<int64_t, kSizes>> held;
    for (const pagequilt_block_info& block : blocks_of(allocator_)) {
      const MempoolId_t id = pools_.id_of(block.pool);
      if (id == MempoolId_t{} || block.state == PAGEQUILT_BLOCK_UNMAPPED) continue;
      for (Size size : {kAll, block.small ? kSmall : kLarge}) held[id][size] += block.size;
      sizes_.try_emplace(id);
    }
    for (auto& [id, gauges] : sizes_) {
      for (Size size : {kAll, kSmall, kLarge}) {
        const int64_t change = held[id][size] - gauges[size].current;
        change >= 0 ? gauges[size].increase(change) : gauges[size].decrease(-change);
      }
    }
  }

  const pagequilt_allocator allocator_;
  Pools& pools_;
  std::mutex mutex_;
  Sizes sizes_;
};

}  // namespace pagequilt
