// Nanoseconds for a cached pinned request and its free. pinned.py compiles and calls this.
#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <pagequilt.h>

#include <algorithm>
#include <array>
#include <chrono>

namespace {

constexpr int kBatch = 64, kRounds = 200, kTries = 7;

// Takes a batch of sizes from 512 B to 16 MiB, and frees it in another order. With `sizes_change`,
// no round has the sizes of the last. The best try counts.
template <typename Buffer, typename Take, typename Free>
double time_pairs(bool sizes_change, Take take, Free free) {
  std::array<Buffer, kBatch> buffers{};
  double best = 1e18;
  for (int attempt = 0; attempt < kTries; attempt++) {
    const auto start = std::chrono::steady_clock::now();
    for (int round = 0; round < kRounds; round++) {
      const size_t least = sizes_change ? 512 - round % 100 : 512;
      for (int at = 0; at < kBatch; at++) buffers[at] = take(least << at % 16);
      for (int at = 0; at < kBatch; at++) free(buffers[at * 37 % kBatch]);
    }
    const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - start;
    best = std::min(best, took.count() / (kRounds * kBatch));
  }
  return best;
}

}  // namespace

// With `is_used`, each buffer is also recorded on a stream, as a copy of it would be.
extern "C" C10_EXPORT double through_pytorch(bool sizes_change, bool is_used) {
  at::HostAllocator* allocator = at::getHostAllocator(c10::kCUDA);
  const c10::Stream stream = c10::cuda::getCurrentCUDAStream();
  auto free = [&](c10::DataPtr& buffer) {
    if (is_used) allocator->record_event(buffer.get(), buffer.get_context(), stream);
    buffer.clear();
  };
  auto take = [&](size_t bytes) { return allocator->allocate(bytes); };
  return time_pairs<c10::DataPtr>(sizes_change, take, free);
}

// Negative if a call failed.
extern "C" C10_EXPORT double through_c(pagequilt_allocator pinned) {
  int failures = 0;
  auto take = [&](size_t bytes) {
    void* buffer = nullptr;
    failures |= pagequilt_pinned_allocate(pinned, bytes, &buffer);
    return buffer;
  };
  auto free = [&](void* buffer) { failures |= pagequilt_free(pinned, buffer); };
  const double ns = time_pairs<void*>(false, take, free);
  return failures ? -1 : ns;
}
