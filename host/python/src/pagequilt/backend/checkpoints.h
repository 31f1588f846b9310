// Records of a pool's live blocks, from which torch.compile captures a graph's other branches.
#pragma once

#include "device.h"

namespace pagequilt {

inline std::vector<pagequilt_block_info> live_blocks_of(Device& device, pagequilt_pool pool) {
  std::vector<pagequilt_block_info> live;
  for (const pagequilt_block_info& block : blocks_of(device.allocator)) {
    if (block.pool.id == pool.id && block.state == PAGEQUILT_BLOCK_LIVE) live.push_back(block);
  }
  return live;
}

class Checkpoint final : public AllocatorState {
 public:
  Checkpoint(Device& device, MempoolId_t pool) : device_(device), pool_(device.pools.handle(pool)) {
    check(pagequilt_checkpoint_create(device_.allocator, pool_, &handle_));
  }
  Checkpoint(const Checkpoint&) = delete;
  ~Checkpoint() override { (void)pagequilt_checkpoint_free(device_.allocator, handle_); }

  // PyTorch expects every block to have been freed, and the checkpoint's to be new.
  CheckpointDelta restore() const {
    const auto before = live_blocks_of(device_, pool_);
    check(pagequilt_checkpoint_restore(device_.allocator, handle_));
    CheckpointDelta delta;
    for (const pagequilt_block_info& block : before) {
      device_.history.note_free(block.address, block.requested);
      delta.ptrs_freed.push_back(block.address);
    }
    std::set<std::pair<void*, uint64_t>> kept;
    for (const pagequilt_block_info& block : live_blocks_of(device_, pool_)) {
      const cudaStream_t stream = native_stream(device_.allocator, block.stream);
      device_.history.request(block.requested, pool_, stream, [&] { return block.address; });
      delta.dataptrs_allocd.push_back(own(block.address, device_.index));
      kept.emplace(block.address, block.requested);
    }
    for (const pagequilt_block_info& block : before) {
      if (kept.count({block.address, block.requested}) == 0)
        device_.sent.before_free(block.address);
    }
    return delta;
  }

 private:
  Device& device_;
  const pagequilt_pool pool_;
  pagequilt_checkpoint handle_;
};

}  // namespace pagequilt
