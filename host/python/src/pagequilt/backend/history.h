// One device's history: the library's events, with PyTorch's frames, times and labels.
#pragma once

#include <bitset>
#include <chrono>
#include <deque>

#include "pools.h"

namespace pagequilt {

using Frames = std::shared_ptr<c10::GatheredContext>;

// What PyTorch has asked to be recorded, on every device.
struct Recording {
  bool enabled = false;
  CreateContextFn gather = nullptr;
  RecordContext frames = RecordContext::NEVER;
  size_t max_entries = 1;
  std::bitset<TraceEntry::OOM + 1> skipped;
  std::vector<AllocatorTraceTracker> trackers;
};

inline thread_local std::vector<std::string> compile_contexts;
inline thread_local std::string user_metadata;

inline time_t microseconds_now() {
  using namespace std::chrono;
  return duration_cast<microseconds>(system_clock::now().time_since_epoch()).count();
}

class History {
 public:
  History(pagequilt_allocator allocator, DeviceIndex device, Pools& pools)
      : allocator_(allocator), device_(device), pools_(pools) {}

  bool is_on() const { return on_.load(std::memory_order_relaxed); }

  void configure(const Recording& recording, bool clear) {
    std::lock_guard lock(mutex_);
    recording_ = recording;
    on_ = recording.enabled || !recording.trackers.empty();
    check(pagequilt_history_record(allocator_, on_));
    if (clear || !recording.enabled) entries_.clear();
    if (!on_) origins_.clear();
  }

  // Makes a call into the library, and records what it did. Frames are gathered if PyTorch wants
  // them at `level`. `pool` is where the call allocates.
  template <typename Call>
  auto observe(RecordContext level, pagequilt_pool pool, Call call) {
    if (!is_on()) return call();
    std::unique_lock lock(mutex_);
    const CreateContextFn gather = recording_.frames >= level ? recording_.gather : nullptr;
    // Gathering takes Python's lock, whose holder may be waiting for this one.
    lock.unlock();
    const Origin origin{gather ? gather() : nullptr, pools_.id_of(pool)};
    lock.lock();
    const auto result = call();
    for (const auto& event : collect<pagequilt_event>(pagequilt_history_drain, allocator_)) {
      record(event, origin);
    }
    return result;
  }

  // Keeps other threads' calls out, so that a listing of blocks agrees with the entries.
  std::unique_lock<std::recursive_mutex> freeze() { return std::unique_lock(mutex_); }

  // These three need the history frozen.
  std::vector<TraceEntry> entries() const { return {entries_.begin(), entries_.end()}; }

  Frames frames_of(void* block) const {
    auto found = origins_.find({block, false});
    return found == origins_.end() ? nullptr : found->second.frames;
  }

  void note_snapshot(size_t active_bytes) {
    append(TraceEntry::SNAPSHOT, 0, active_bytes, nullptr, {});
  }

 private:
  struct Origin {
    Frames frames;
    MempoolId_t pool;
  };

  void record(const pagequilt_event& event, Origin origin) {
    auto add = [&](TraceEntry::Action action, size_t address) {
      append(action, address, event.size, native_stream(allocator_, event.stream), origin);
    };
    const size_t address = number(event.address);
    switch (event.kind) {
      case PAGEQUILT_EVENT_ALLOCATE:
        origins_[{event.address, false}] = origin;
        return add(TraceEntry::ALLOC, address);
      case PAGEQUILT_EVENT_FREE:
        recall({event.address, false}, origin);
        add(TraceEntry::FREE_REQUESTED, address);
        return add(TraceEntry::FREE_COMPLETED, address);
      case PAGEQUILT_EVENT_SEGMENT_ALLOCATE:
        origins_[{event.address, true}] = origin;
        return add(TraceEntry::SEGMENT_ALLOC, address);
      case PAGEQUILT_EVENT_SEGMENT_FREE:
        recall({event.address, true}, origin);
        return add(TraceEntry::SEGMENT_FREE, address);
      case PAGEQUILT_EVENT_MAP:
        return add(TraceEntry::SEGMENT_MAP, address);
      case PAGEQUILT_EVENT_UNMAP:
        return add(TraceEntry::SEGMENT_UNMAP, address);
      case PAGEQUILT_EVENT_OUT_OF_MEMORY: {
        auto info = versioned<pagequilt_device_info>();
        (void)pagequilt_get_device_info(allocator_, &info);
        return add(TraceEntry::OOM, info.free_bytes);
      }
    }
  }

  // A free belongs to its allocation's pool, and has its frames unless it has its own.
  void recall(std::pair<void*, bool> key, Origin& origin) {
    auto known = origins_.extract(key);
    if (!known) return;
    origin.pool = known.mapped().pool;
    if (!origin.frames) origin.frames = known.mapped().frames;
  }

  void append(TraceEntry::Action action, size_t address, size_t size, void* stream,
              const Origin& origin) {
    TraceEntry entry(action, device_, address, size, stream, origin.pool, 0,
                     recording_.frames >= RecordContext::ALLOC ? origin.frames : nullptr,
                     compile_contexts.empty() ? "N/A" : compile_contexts.back(), user_metadata);
    entry.time_.t_ = microseconds_now();
    for (const auto& tracker : recording_.trackers) tracker(entry);
    if (!recording_.enabled || recording_.skipped[action]) return;
    entries_.push_back(std::move(entry));
    while (entries_.size() > recording_.max_entries) entries_.pop_front();
  }

  const pagequilt_allocator allocator_;
  const DeviceIndex device_;
  Pools& pools_;
  std::atomic<bool> on_{false};
  // Recursive, since the last resort of a request frees blocks.
  std::recursive_mutex mutex_;
  Recording recording_;
  std::deque<TraceEntry> entries_;
  // By address, and whether it is a plain segment's rather than a block's.
  std::map<std::pair<void*, bool>, Origin> origins_;
};

}  // namespace pagequilt
