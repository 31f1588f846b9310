// Pages that another pagequilt process sent.
//
// PyTorch's receiver could map them too, but before 2.15 it reserves more than the device's size in
// addresses for each handle, and so runs out near the thousandth tensor.
#pragma once

#include "handles.h"

namespace pagequilt {

class ReceivedPages {
 public:
  explicit ReceivedPages(pagequilt_allocator allocator) : allocator_(allocator) {}

  // Tensors that lie in the same pages have the same handle, and share one mapping.
  std::shared_ptr<void> open(const std::string& handle, const PageList& pages) {
    if (std::lock_guard lock(mutex_); open_.count(handle) != 0) {
      if (auto known = open_[handle].lock()) return known;
    }
    const std::vector<Descriptor> fetched = fetch_descriptors(pages.ticket, pages.descriptors);
    std::vector<int> numbers;
    for (const Descriptor& descriptor : fetched) numbers.push_back(descriptor.number());
    void* address;
    check(pagequilt_import_pages(allocator_, numbers.data(), numbers.size(), pages.page_size,
                                 &address));
    const std::shared_ptr<void> mapping(address, [this, handle](void* dropped) {
      if (!is_forked_child)
        warn_on_failure("dropping a received tensor", [&] { drop(handle, dropped); });
    });
    std::lock_guard lock(mutex_);
    open_[handle] = mapping;
    return mapping;
  }

  // Unmapping waits for the device, so what is dropped during a capture stays until a later call.
  void unmap_dropped() {
    std::unique_lock lock(mutex_);
    const std::vector<void*> dropped = std::exchange(dropped_, {});
    lock.unlock();
    for (void* address : dropped) {
      const pagequilt_status status = pagequilt_import_release(allocator_, address);
      if (status == PAGEQUILT_OK) continue;
      if (status != PAGEQUILT_CAPTURING) {
        TORCH_WARN("pagequilt: a received tensor is still mapped: ", pagequilt_last_error());
      }
      std::lock_guard again(mutex_);
      dropped_.push_back(address);
    }
  }

 private:
  void drop(const std::string& handle, void* address) {
    {
      std::lock_guard lock(mutex_);
      if (open_[handle].expired()) open_.erase(handle);
      dropped_.push_back(address);
    }
    unmap_dropped();
  }

  const pagequilt_allocator allocator_;
  std::mutex mutex_;
  std::unordered_map<std::string, std::weak_ptr<void>> open_;
  std::vector<void*> dropped_;
};

}  // namespace pagequilt
