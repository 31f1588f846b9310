// A MemPool's own allocator, as the source of a pool's segments.
#pragma once

#include "library.h"

namespace pagequilt {

using Source = std::shared_ptr<CUDAAllocator>;

inline void take_segments_from(Source source, pagequilt_pool_options& options) {
  options.backing = PAGEQUILT_BACKING_CUSTOM;
  options.context = new Source(std::move(source));
  options.allocate_segment = [](void* source, uint64_t size, void*) noexcept {
    void* address = nullptr;
    warn_on_failure("a MemPool's allocator", [&] {
      c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
      address = (*static_cast<Source*>(source))->raw_alloc(size);
    });
    return address;
  };
  options.free_segment = [](void* source, void* address, uint64_t) noexcept {
    warn_on_failure("a free by a MemPool's allocator", [&] {
      c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
      (*static_cast<Source*>(source))->raw_delete(address);
    });
  };
  options.drop_context = [](void* source) noexcept { delete static_cast<Source*>(source); };
}

}  // namespace pagequilt
