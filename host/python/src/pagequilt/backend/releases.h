// All that differs between PyTorch's releases. No other file asks which one this is.
#pragma once

#include <torch/headeronly/version.h>

#include <optional>
#include <set>

#include "library.h"

#define PAGEQUILT_SINCE(major, minor) \
  (TORCH_VERSION_MAJOR * 1000 + TORCH_VERSION_MINOR >= (major) * 1000 + (minor))

namespace pagequilt::release {

#if PAGEQUILT_SINCE(2, 11)
using c10::CachingDeviceAllocator::AnnotationEntry;
#else
using c10::cuda::CUDACachingAllocator::AnnotationEntry;
#endif

// The version of the handles that carry tensors to other processes.
inline constexpr char kHandleVersion = PAGEQUILT_SINCE(2, 13) ? 3 : 2;

inline constexpr bool kHasPoolStatistics = PAGEQUILT_SINCE(2, 13);

// With `throw_on_cudamalloc_oom`, the share of the device above which a request is rejected.
inline std::optional<double> rejection_fraction() {
#if PAGEQUILT_SINCE(2, 12)
  if (CUDAAllocatorConfig::throw_on_cudamalloc_oom()) {
    return CUDAAllocatorConfig::per_process_memory_fraction();
  }
#endif
  return {};
}

template <typename Sizes>
void add_statistics([[maybe_unused]] DeviceStats& stats, [[maybe_unused]] int64_t rejections,
                    [[maybe_unused]] const Sizes& pool_sizes) {
#if PAGEQUILT_SINCE(2, 12)
  stats.num_oom_rejections = rejections;
#endif
#if PAGEQUILT_SINCE(2, 13)
  stats.reserved_bytes_by_private_pools.insert(pool_sizes.begin(), pool_sizes.end());
#endif
}

inline void add_settings([[maybe_unused]] AllocatorConfigInfo& settings) {
#if PAGEQUILT_SINCE(2, 13)
  using Common = c10::CachingAllocator::AcceleratorAllocatorConfig;
  settings.max_round_threshold = Common::pinned_max_round_threshold();
  settings.max_cached_size = Common::pinned_max_cached_size();
#endif
}

inline void set_creation_number([[maybe_unused]] SegmentInfo& segment,
                                [[maybe_unused]] int32_t number) {
#if PAGEQUILT_SINCE(2, 11)
  segment.registration_counter = number;
#endif
}

// The reserved addresses that a run of pages lies in.
struct Reservation {
  size_t start;
  size_t size;
  size_t page_size;
  bool is_exportable;
};

inline void set_reservation([[maybe_unused]] SegmentInfo& segment,
                            [[maybe_unused]] const Reservation& reservation) {
#if PAGEQUILT_SINCE(2, 16)
  using Type = Expandable_Segments_Handle_Type;
  segment.expandable_segment_base = reservation.start;
  segment.expandable_reservation_size = reservation.size;
  segment.expandable_segment_size = reservation.page_size;
  segment.expandable_segment_handle_type =
      static_cast<int>(reservation.is_exportable ? Type::POSIX_FD : Type::UNSPECIFIED);
#endif
}

// Completes the backend with the methods whose signatures have changed, or that came later.
template <typename Backend>
class Adapter final : public Backend {
 public:
  using Backend::Backend;

#if PAGEQUILT_SINCE(2, 11)
  void createOrIncrefPool(DeviceIndex index, MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> source) override {
    this->devices[index].retain_pool(pool, std::move(source));
  }

  void setUseOnOOM(DeviceIndex index, MempoolId_t pool, bool lends) override {
    this->devices[index].pools.lend_when_out_of_memory(pool, lends);
  }

  SnapshotInfo snapshot(MempoolId_t pool, bool include_traces) override {
    return this->snapshots.take(pool, include_traces);
  }

  void recordHistory(bool enabled, CreateContextFn gather, size_t max_entries, RecordContext frames,
                     bool clear, const std::vector<std::string>& skipped_actions) override {
    std::set<TraceEntry::Action> skipped;
    for (const auto& action : skipped_actions) {
      skipped.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
    }
    this->snapshots.record(enabled, gather, max_entries, frames, clear, std::move(skipped));
  }
#else
  // The program keeps a pool's allocator alive.
  void createOrIncrefPool(DeviceIndex index, MempoolId_t pool, CUDAAllocator* source) override {
    this->devices[index].retain_pool(pool, {std::shared_ptr<void>(), source});
  }

  void setUseOnOOM(DeviceIndex index, MempoolId_t pool) override {
    this->devices[index].pools.lend_when_out_of_memory(pool, /*lends=*/true);
  }

  SnapshotInfo snapshot(MempoolId_t pool) override {
    return this->snapshots.take(pool, /*include_traces=*/true);
  }

  void recordHistory(bool enabled, CreateContextFn gather, size_t max_entries, RecordContext frames,
                     bool clear) override {
    this->snapshots.record(enabled, gather, max_entries, frames, clear, {});
  }
#endif

#if PAGEQUILT_SINCE(2, 12)
  void attachOomRejectionObserver(OomRejectionObserver observer) override {
    this->out_of_memory.rejection_observers.attach(std::move(observer));
  }

  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* address) override {
    auto* device = this->devices.owner_of(address);
    return device ? device->history.frames_of_live_block(address) : nullptr;
  }
#endif

#if PAGEQUILT_SINCE(2, 13)
  void markCaptureBegin(DeviceIndex index) override {
    auto& device = this->devices[index];
    device.history.observe([&] { device.scopes.mark_capture_begin(index); });
  }

  void markCaptureEnd(DeviceIndex index) override {
    auto& device = this->devices[index];
    device.history.observe([&] { device.scopes.mark_capture_end(); });
  }

  c10::DataPtr allocateWithAddress(size_t, void*) override {
    TORCH_CHECK_NOT_IMPLEMENTED(false,
                                "pagequilt cannot place a tensor at a chosen address, as "
                                "_resize_with_addr_ asks. Run this program on PyTorch's allocator");
  }
#endif

#if PAGEQUILT_SINCE(2, 14)
  bool supportsUserMetadata() override { return true; }

  void annotateMemory(const void* address, const std::string& text) override {
    this->owner_of(address).history.annotate(TraceEntry::ANNOTATE, address, text);
  }
#endif

#if PAGEQUILT_SINCE(2, 16)
  bool isCaptureContext(DeviceIndex index) override {
    auto* device =
        0 <= index && index < this->devices.count ? this->devices.if_open(index) : nullptr;
    return device && device->scopes.has_capture() && CUDAAllocator::isCaptureContext(index);
  }

  void restoreExpandableSegment(DeviceIndex, cudaStream_t, MempoolId_t, bool, size_t, size_t,
                                size_t, Expandable_Segments_Handle_Type,
                                const std::vector<std::pair<size_t, size_t>>&) override {
    TORCH_CHECK_NOT_IMPLEMENTED(false,
                                "pagequilt cannot restore another process's segments at their "
                                "addresses. Run this program on PyTorch's allocator");
  }
#endif
};

}  // namespace pagequilt::release

#undef PAGEQUILT_SINCE
