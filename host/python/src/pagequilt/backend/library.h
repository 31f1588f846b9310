// The C library, with exceptions and lambdas.
//
// A call into it may wait for the GPU, or run a hook or a MemPool's allocator, which may take
// Python's lock. So under a mutex the backend makes only the calls that read its tables.
#pragma once

#include <c10/util/env.h>
#include <pagequilt.h>

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "vendor.h"

namespace pagequilt {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;

// Set in a child that was forked with a device open. Its mutexes may be locked for good, and the
// memory is its parent's, so dropping a tensor there does nothing.
inline bool is_forked_child = false;

inline void check(pagequilt_status status) {
  TORCH_CHECK(status == PAGEQUILT_OK, "pagequilt: ", pagequilt_last_error());
}

// For code that a destructor or the library calls, where an exception would end the process.
template <typename Body>
void warn_on_failure(const char* what, Body body) noexcept {
  try {
    body();
  } catch (const c10::Error& error) {
    TORCH_WARN("pagequilt: ", what, " failed: ", error.what_without_backtrace());
  } catch (const std::exception& error) {
    TORCH_WARN("pagequilt: ", what, " failed: ", error.what());
  }
}

template <typename Versioned>
Versioned versioned() {
  Versioned value{};
  value.struct_size = sizeof value;
  return value;
}

// Collects what one of the library's visiting functions gives.
template <typename Item, typename Visit>
std::vector<Item> collect(Visit visit, pagequilt_allocator allocator) {
  std::vector<Item> items;
  auto append = [](void* to, const Item* item) noexcept {
    static_cast<std::vector<Item>*>(to)->push_back(*item);
  };
  check(visit(allocator, append, &items));
  return items;
}

inline std::vector<pagequilt_block_info> blocks_of(pagequilt_allocator allocator) {
  return collect<pagequilt_block_info>(pagequilt_visit_blocks, allocator);
}

inline pagequilt_stats stats_of(pagequilt_allocator allocator) {
  auto stats = versioned<pagequilt_stats>();
  check(pagequilt_get_stats(allocator, &stats));
  return stats;
}

inline pagequilt_device_info info_of(pagequilt_allocator allocator) {
  auto info = versioned<pagequilt_device_info>();
  check(pagequilt_get_device_info(allocator, &info));
  return info;
}

inline uint64_t size_of_block(pagequilt_allocator allocator, const void* address) {
  uint64_t size;
  check(pagequilt_block_size(allocator, address, &size));
  return size;
}

inline uint64_t reserved_by(pagequilt_allocator allocator, pagequilt_pool pool) {
  auto stats = versioned<pagequilt_pool_stats>();
  check(pagequilt_get_pool_stats(allocator, pool, &stats));
  return stats.reserved_bytes;
}

// Null too for a stream that has been abandoned.
inline cudaStream_t native_stream(pagequilt_allocator allocator, pagequilt_stream stream) {
  void* native = nullptr;
  if (stream.id != 0) (void)pagequilt_stream_native(allocator, stream, &native);
  return static_cast<cudaStream_t>(native);
}

// The deleter of every block, which also tells them from memory that is not ours.
void free_block(void* address);

inline c10::DataPtr own(void* address, DeviceIndex device) {
  return {address, address, free_block, {c10::kCUDA, device}};
}

inline bool is_ours(const c10::DataPtr& block) {
  return block.get() && block.get_deleter() == free_block;
}

inline size_t number(const void* address) { return reinterpret_cast<size_t>(address); }

// For a runtime call that may fail: its error must not be left for the next launch to find.
inline bool succeeded(cudaError_t error) {
  if (error != cudaSuccess) (void)cudaGetLastError();
  return error == cudaSuccess;
}

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  return !succeeded(cudaStreamIsCapturing(stream, &status)) ||
         status != cudaStreamCaptureStatusNone;
}

}  // namespace pagequilt
