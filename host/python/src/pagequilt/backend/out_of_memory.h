// Tells PyTorch's observers, profiler and history that a request did not fit, and throws its error.
#pragma once

#include "device.h"

namespace pagequilt {

// Each gets the device, the request's size and two more figures.
class Observers {
 public:
  void attach(OutOfMemoryObserver observer) {
    std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  void tell(DeviceIndex device, size_t size, size_t first, size_t second) {
    std::unique_lock lock(mutex_);
    // A copy, since an observer may do anything.
    const std::vector<OutOfMemoryObserver> observers = observers_;
    lock.unlock();
    for (const auto& observer : observers) observer(device, size, first, second);
  }

 private:
  std::mutex mutex_;
  std::vector<OutOfMemoryObserver> observers_;
};

struct OutOfMemory {
  Observers observers;
  Observers rejection_observers;

  [[noreturn]] void raise(Device& device, size_t size, CUDAStream stream,
                          const std::string& cause) {
    const pagequilt_stats stats = stats_of(device.allocator);
    const pagequilt_device_info info = info_of(device.allocator);
    const uint64_t reserved = stats.reserved_bytes.all.current;
    const bool is_rejected = device.limit.rejects(size, reserved);
    if (is_rejected) {
      device.rejections++;
      rejection_observers.tell(device.index, size, reserved, info.total_bytes);
    } else {
      device.refusals++;
      device.history.note_refusal(size, device.scopes.route(stream), stream, info.free_bytes);
      c10::reportOutOfMemoryToProfiler(size, stats.allocated_bytes.all.current, reserved,
                                       stream.device());
      observers.tell(device.index, size, std::min(stats.limit, info.total_bytes), info.free_bytes);
    }
    // Libraries recognise the error by its first words.
    using c10::CachingAllocator::format_size;
    const std::string amount = size >> 60 ? "more than 1EB memory" : format_size(size);
    const char* rejection =
        is_rejected ? "Allocation was preemptively rejected at per_process_memory_fraction. " : "";
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. ", rejection,
                     "Tried to allocate ", amount, ". GPU ", int{device.index},
                     " has a total capacity of ", format_size(info.total_bytes), " of which ",
                     format_size(info.free_bytes), " is free. pagequilt: ", cause);
  }
};

}  // namespace pagequilt
