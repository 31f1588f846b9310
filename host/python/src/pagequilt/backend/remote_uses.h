// `record_stream` with another device's stream. The library fences only this device's streams, so
// at the free one of them waits for the others, and stands in for them.
#pragma once

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <unordered_map>

#include "captured.h"

namespace pagequilt {

class RemoteUses {
 public:
  RemoteUses(pagequilt_allocator allocator, DeviceIndex device, CapturedBlocks& captured,
             Marks& marks)
      : allocator_(allocator), device_(device), captured_(captured), marks_(marks) {}

  void record(const void* address, CUDAStream stream) {
    std::lock_guard lock(mutex_);
    auto& users = users_[address];
    if (users.empty()) marks_.add(address);
    if (std::find(users.begin(), users.end(), stream) == users.end()) users.push_back(stream);
  }

  void before_free(const void* address) {
    std::unique_lock lock(mutex_);
    const auto users = users_.extract(address);
    lock.unlock();
    if (!users) return;
    marks_.remove(address);
    for (CUDAStream user : users.mapped()) {
      c10::cuda::CUDAGuard guard(user.device_index());
      // Waiting for a stream that is capturing would draw the relay into its graph.
      if (is_capturing(user)) {
        captured_.hold(address);
        continue;
      }
      const pagequilt_stream stream = relay();
      cudaEvent_t event;
      C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
      const auto destroy = c10::make_scope_exit([&] { succeeded(cudaEventDestroy(event)); });
      C10_CUDA_CHECK(cudaEventRecord(event, user));
      guard.set_index(device_);
      C10_CUDA_CHECK(cudaStreamWaitEvent(native_stream(allocator_, stream), event, 0));
      check(pagequilt_record_stream(allocator_, address, stream));
    }
  }

 private:
  pagequilt_stream relay() {
    if (relay_ != 0) return {relay_};
    pagequilt_stream fresh;
    check(pagequilt_stream_create(allocator_, &fresh));
    if (uint64_t none = 0; !relay_.compare_exchange_strong(none, fresh.id)) {
      check(pagequilt_stream_retire(allocator_, fresh));
    }
    return {relay_};
  }

  const pagequilt_allocator allocator_;
  const DeviceIndex device_;
  CapturedBlocks& captured_;
  Marks& marks_;
  std::atomic<uint64_t> relay_{0};
  std::mutex mutex_;
  std::unordered_map<const void*, std::vector<CUDAStream>> users_;
};

}  // namespace pagequilt
