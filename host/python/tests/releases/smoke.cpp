// The backend under one release's own libc10 and libc10_cuda, on the stand-in, with no Python.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <cstdio>
#include <cstdlib>

extern "C" const char* pagequilt_torch_install();

#define EXPECT(condition) \
  ((condition) ? void() : (std::fprintf(stderr, "expected %s\n", #condition), std::exit(1)))

namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*)(DeviceIndex));
}

namespace caching = c10::cuda::CUDACachingAllocator;

constexpr int64_t MIB = 1 << 20;

c10::DataPtr allocate(size_t bytes) { return c10::GetAllocator(c10::kCUDA)->allocate(bytes); }
int64_t allocated() { return caching::getDeviceStats(0).allocated_bytes[0].current; }
int64_t reserved() { return caching::getDeviceStats(0).reserved_bytes[0].current; }

int64_t allocated_in(c10::MempoolId_t pool) {
  int64_t bytes = 0;
  for (const auto& segment : caching::snapshot().segments) {
    if (segment.owner_private_pool_id == pool) bytes += segment.allocated_size;
  }
  return bytes;
}

void a_block_is_counted_and_holds_its_contents() {
  const c10::DataPtr block = allocate(5 * MIB);
  EXPECT(allocated() == 5 * MIB);
  EXPECT(allocated_in({0, 0}) == 5 * MIB);
  char last = 0;
  EXPECT(cudaMemsetAsync(block.get(), 7, 5 * MIB, nullptr) == cudaSuccess);
  const char* end = static_cast<char*>(block.get()) + 5 * MIB;
  EXPECT(cudaMemcpy(&last, end - 1, 1, cudaMemcpyDeviceToHost) == cudaSuccess);
  EXPECT(last == 7);
}

void a_recorded_block_is_held_back() {
  c10::DataPtr block = allocate(512), neighbour = allocate(512);
  void* const address = block.get();
  caching::recordStream(block, c10::cuda::getStreamFromPool());
  block.clear();
  EXPECT(allocate(512).get() != address);
}

void a_pool_takes_the_requests_in_its_scope() {
  const c10::MempoolId_t pool{0, 1};
  caching::beginAllocateToPool(0, pool, [](cudaStream_t) { return true; });
  const c10::DataPtr inside = allocate(3 * MIB);
  caching::endAllocateToPool(0, pool);
  const c10::DataPtr outside = allocate(4 * MIB);
  EXPECT(allocated_in(pool) == 3 * MIB);
  caching::releasePool(0, pool);
}

void too_much_is_refused_with_pytorchs_error() {
  bool refused = false;
  try {
    allocate(MIB * MIB * 4);
  } catch (const c10::OutOfMemoryError&) {
    refused = true;
  }
  EXPECT(refused);
  EXPECT(caching::getDeviceStats(0).num_ooms == 1);
}

int main() {
  // As libtorch_cuda would.
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex device) { return device == 0; });
  EXPECT(pagequilt_torch_install() == nullptr);
  caching::init(c10::cuda::device_count());
  EXPECT(caching::name() == "pagequilt");
  a_block_is_counted_and_holds_its_contents();
  a_recorded_block_is_held_back();
  a_pool_takes_the_requests_in_its_scope();
  too_much_is_refused_with_pytorchs_error();
  caching::emptyCache();
  EXPECT(allocated() == 0 && reserved() == 0);
}
