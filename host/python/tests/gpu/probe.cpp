// The parts of PyTorch's allocator interface that only C++ can reach, for test_trackers.py.

#include <backend/vendor.h>
#include <torch/headeronly/version.h>

using namespace c10::cuda::CUDACachingAllocator;

namespace {

bool (*reclaim)() = nullptr;

struct Reclaim : c10::FreeMemoryCallback {
  bool Execute() override { return reclaim && reclaim(); }
};

}  // namespace

namespace c10 {
REGISTER_FREE_MEMORY_CALLBACK("probe", Reclaim);
}

extern "C" {

void track(void (*tracker)(int action, size_t address, size_t size, size_t pool)) {
  attachAllocatorTraceTracker([tracker](const TraceEntry& entry) {
    tracker(entry.action_, entry.addr_, entry.size_, entry.mempool_.second);
  });
}

void add_key(const char* key) {
  c10::CachingAllocator::AcceleratorAllocatorConfig::getMutableKeys().insert(key);
}

void on_reclaim(bool (*callback)()) { reclaim = callback; }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 11
int creation_number(size_t address) {
  for (const auto& segment : snapshot().segments) {
    if (address - segment.address < segment.total_size) return segment.registration_counter;
  }
  return -2;
}
#endif

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 12
void on_rejection(void (*observer)(int64_t, size_t, size_t, size_t)) {
  attachOomRejectionObserver(observer);
}
#endif

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 13
void mark_capture(bool begins) { begins ? markCaptureBegin(0) : markCaptureEnd(0); }
#endif

}  // extern "C"
