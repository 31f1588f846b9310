// pagequilt as PyTorch's allocator of pinned memory. It is compiled apart from the backend, and only
// on request, so that a release which changes this interface still has the rest.

#include <ATen/core/CachingHostAllocator.h>
#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>
#include <pagequilt.h>
#include <pthread.h>
#include <torch/headeronly/version.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <vector>

#define SINCE(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace pagequilt {
namespace {

// The backend's functions, which know the GPUs and their streams. Each gives null, or why it failed.
using Open = const char* (*)(const char* settings, pagequilt_allocator* pinned);
using RecordUse = const char* (*)(pagequilt_allocator pinned, void* buffer, const c10::Stream*);

void check(pagequilt_status status) {
  TORCH_CHECK_WITH(OutOfMemoryError, status != PAGEQUILT_OUT_OF_MEMORY,
                   "pagequilt: pinned host memory: ", pagequilt_last_error());
  TORCH_CHECK(status == PAGEQUILT_OK, "pagequilt: ", pagequilt_last_error());
}

void add(c10::CachingAllocator::Stat& to, const pagequilt_by_size& ours) {
  to.current += ours.all.current;
  to.peak += ours.all.peak;
  to.allocated += ours.all.allocated;
  to.freed += ours.all.freed;
}

// A child's mutexes may be locked for good, and its memory is its parent's.
bool is_forked_child = false;

// PyTorch's own allocator keeps what it has handed out, and serves captures and host pools: their
// buffers must last as long as a graph does, which only it is told.
class PinnedAllocator final : public at::HostAllocator {
 public:
  PinnedAllocator(std::string settings, Open open, RecordUse record_use)
      : settings_(std::move(settings)), open_(open), record_use_(record_use) {}

  static inline PinnedAllocator* instance = nullptr;

  pagequilt_allocator handle() {
    const uint64_t id = id_.load(std::memory_order_acquire);
    return C10_LIKELY(id != 0) ? pagequilt_allocator{id} : open();
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (C10_UNLIKELY(bytes == 0 || is_routed())) return pytorchs_->allocate(bytes);
    void* buffer;
    if (auto status = pagequilt_pinned_allocate(handle(), bytes, &buffer)) {
      buffer = allocate_again(status, bytes);
    }
    return {buffer, buffer, [](void* freed) { instance->free(freed); }, c10::kCPU};
  }

  // As in PyTorch, the stream's work counts up to the free.
  bool record_event(void* address, void* context, c10::Stream stream) override {
    void* buffer = is_ours(context) ? context : is_ours(address) ? address : nullptr;
    if (!buffer) return pytorchs_->record_event(address, context, stream);
    std::lock_guard lock(mutex_);
    auto& streams = users_[buffer];
    if (std::count(streams.begin(), streams.end(), stream) == 0) streams.push_back(stream);
    has_users_.store(true, std::memory_order_release);
    return true;
  }

  void empty_cache() override {
    pytorchs_->empty_cache();
    if (id_ == 0) return;
    retry_postponed();
    check(pagequilt_trim(handle(), nullptr));
  }

  at::HostStats get_stats() override {
    at::HostStats sum = pytorchs_->get_stats();
    if (id_ == 0) return sum;
    pagequilt_stats ours{};
    ours.struct_size = sizeof ours;
    check(pagequilt_get_stats(handle(), &ours));
    add(sum.active_requests, ours.active);
    add(sum.active_bytes, ours.active_bytes);
    add(sum.allocations, ours.segment);
    add(sum.allocated_bytes, ours.reserved_bytes);
    sum.num_host_alloc += ours.num_device_alloc;
    sum.num_host_free += ours.num_device_free;
    return sum;
  }

  void reset_accumulated_stats() override {
    pytorchs_->reset_accumulated_stats();
    if (id_ != 0) check(pagequilt_reset_accumulated_stats(handle()));
  }

  void reset_peak_stats() override {
    pytorchs_->reset_peak_stats();
    if (id_ != 0) check(pagequilt_reset_peak_stats(handle()));
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

#if SINCE(11)
  void begin_allocate_to_pool(c10::MempoolId_t pool,
                              std::function<bool(c10::Stream)> filter) override {
    pytorchs_->begin_allocate_to_pool(pool, std::move(filter));
    captures_++;
  }

  void end_allocate_to_pool(c10::MempoolId_t pool) override {
    pytorchs_->end_allocate_to_pool(pool);
    captures_--;
  }

  void release_pool(c10::MempoolId_t pool) override { pytorchs_->release_pool(pool); }
#endif

#if SINCE(14)
  void record_history(bool enabled, c10::CachingDeviceAllocator::CreateContextFn gather,
                      size_t max_entries, c10::CachingDeviceAllocator::RecordContext when,
                      bool clear) override {
    pytorchs_->record_history(enabled, gather, max_entries, when, clear);
  }

  bool is_history_enabled() const override { return pytorchs_->is_history_enabled(); }

  std::vector<at::HostSegmentInfo> get_segments() override {
    return pytorchs_->get_segments();
  }

  std::vector<c10::CachingDeviceAllocator::TraceEntry> get_traces() override {
    return pytorchs_->get_traces();
  }

  void record_external_register(void* address, size_t bytes) override {
    pytorchs_->record_external_register(address, bytes);
  }

  void record_external_unregister(void* address) override {
    pytorchs_->record_external_unregister(address);
  }
#endif

#if SINCE(16)
  void begin_allocate_current_thread_to_pool(c10::MempoolId_t pool) override {
    pytorchs_->begin_allocate_current_thread_to_pool(pool);
    thread_routes_++;
  }

  void end_allocate_current_thread_to_pool(c10::MempoolId_t pool) override {
    pytorchs_->end_allocate_current_thread_to_pool(pool);
    thread_routes_--;
  }

  void create_pool(c10::MempoolId_t pool) override { pytorchs_->create_pool(pool); }
  bool retain_pool(c10::MempoolId_t pool) override { return pytorchs_->retain_pool(pool); }
  bool is_host_mem_pool(c10::MempoolId_t it) override { return pytorchs_->is_host_mem_pool(it); }
  int get_pool_use_count(c10::MempoolId_t it) override { return pytorchs_->get_pool_use_count(it); }
#endif

 private:
  using Streams = c10::SmallVector<c10::Stream, 2>;
  using Users = ska::flat_hash_map<void*, Streams>;

  bool is_routed() const {
    return captures_.load(std::memory_order_relaxed) > 0 || (SINCE(16) && thread_routes_ > 0);
  }

  // Not before the first request, since it creates a GPU's context.
  C10_NOINLINE pagequilt_allocator open() {
    std::lock_guard lock(opening_);
    if (id_ == 0) {
      pagequilt_allocator pinned;
      const char* failure = open_(settings_.c_str(), &pinned);
      TORCH_CHECK(!failure, failure);
      id_ = pinned.id;
    }
    return {id_};
  }

  // Buffers that were freed during a capture may be what is in the way.
  C10_NOINLINE void* allocate_again(pagequilt_status failure, size_t bytes) {
    if (failure != PAGEQUILT_OUT_OF_MEMORY || !retry_postponed()) check(failure);
    void* buffer;
    check(pagequilt_pinned_allocate(handle(), bytes, &buffer));
    return buffer;
  }

  bool is_ours(const void* address) const {
    uint64_t size;
    return id_ != 0 && pagequilt_block_size({id_}, address, &size) == PAGEQUILT_OK;
  }

  void free(void* buffer) noexcept {
    if (C10_LIKELY(!has_users_.load(std::memory_order_acquire))) {
      return void(pagequilt_free({id_.load(std::memory_order_relaxed)}, buffer));
    }
    free_beside_users(buffer);
  }

  C10_NOINLINE void free_beside_users(void* buffer) noexcept {
    if (is_forked_child) return;
    Streams streams;
    std::unique_lock lock(mutex_);
    if (auto used = users_.find(buffer); used != users_.end()) {
      streams = std::move(used->second);
      users_.erase(used);
    }
    has_users_.store(!users_.empty(), std::memory_order_release);
    const bool should_retry = !streams.empty() && !postponed_.empty();
    lock.unlock();
    if (should_retry) retry_postponed();
    free_after_uses(buffer, streams);
  }

  // A stream that is capturing cannot be fenced, so its buffer stays live until a later try.
  void free_after_uses(void* buffer, const Streams& streams) {
    auto is_fenced = [&](const c10::Stream& it) { return !record_use_({id_}, buffer, &it); };
    if (std::all_of(streams.begin(), streams.end(), is_fenced)) {
      return void(pagequilt_free({id_}, buffer));
    }
    std::lock_guard lock(mutex_);
    postponed_[buffer] = streams;
  }

  // Returns whether there were any.
  bool retry_postponed() {
    Users due;
    if (std::lock_guard lock(mutex_); !postponed_.empty()) due.swap(postponed_);
    for (const auto& [buffer, streams] : due) free_after_uses(buffer, streams);
    return !due.empty();
  }

  at::HostAllocator* const pytorchs_ = at::getHostAllocator(c10::kCUDA);
  const std::string settings_;
  const Open open_;
  const RecordUse record_use_;
  std::mutex opening_;
  std::atomic<uint64_t> id_{0};
  std::atomic<int> captures_{0};
  static inline thread_local int thread_routes_ = 0;
  std::mutex mutex_;
  // The streams that have used each live buffer, and each freed one that could not be fenced.
  Users users_, postponed_;
  std::atomic<bool> has_users_{false};
};

}  // namespace

extern "C" {

// Returns whether PyTorch took it. It lasts as long as the process, as tensors may.
C10_EXPORT bool pagequilt_pin_memory_install(const char* settings, Open open, RecordUse record) {
  if (!at::getHostAllocator(c10::kCUDA)) return false;
  PinnedAllocator::instance = new PinnedAllocator(settings, open, record);
  pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
  at::setHostAllocator(c10::kCUDA, PinnedAllocator::instance, /*priority=*/1);
  return at::getHostAllocator(c10::kCUDA) == PinnedAllocator::instance;
}

// Returns null, or why the allocator could not be opened.
C10_EXPORT const char* pagequilt_pin_memory_allocator(pagequilt_allocator* found) {
  static thread_local std::string message;
  try {
    *found = PinnedAllocator::instance->handle();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
    return message.c_str();
  }
}

}  // extern "C"
}  // namespace pagequilt
