// One device's history, with PyTorch's frames, times and labels, and the trackers that follow it.
//
// No lock is held while the library works or a tracker runs, so several threads' calls overlap. The
// entries still make sense in their order, since what ends is recorded before the library ends it,
// and what begins after it has begun. Only pages and new segments come from the library's events.
#pragma once

#include <chrono>
#include <deque>
#include <set>

#include "origins.h"
#include "pools.h"

namespace pagequilt {

// What PyTorch has asked to be recorded, on every device.
struct Recording {
  bool enabled = false;
  CreateContextFn gather = nullptr;
  RecordContext frames = RecordContext::NEVER;
  size_t max_entries = 1;
  std::set<TraceEntry::Action> skipped;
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
    recording_ = std::make_shared<Recording>(recording);
    if (clear || !recording.enabled) entries_.clear();
    const bool on = recording.enabled || !recording.trackers.empty();
    if (on_.exchange(on) == on) return;
    check(pagequilt_history_record(allocator_, on));
    blocks_.clear();
    segments_.clear();
    unclaimed_.clear();
    if (on) remember_what_is_there();
  }

  // Makes a call that may give memory back.
  template <typename Call>
  void observe(Call call) {
    if (!is_on()) return call();
    const Frames frames = gather(RecordContext::ALL);
    const Caller caller(frames);
    call();
    update([] {});
  }

  // Makes a call that returns a new block.
  template <typename Call>
  void* request(size_t size, pagequilt_pool pool, cudaStream_t stream, Call call) {
    if (!is_on()) return call();
    const Origin origin{gather(RecordContext::STATE), pools_.id_of(pool), stream};
    const Caller caller(origin.frames);
    void* address = call();
    const Block block{number(address), size, origin};
    update([&] { begin(block); }, &block);
    return address;
  }

  void note_free(const void* address, size_t size) {
    if (!is_on()) return;
    const Frames frames = gather(RecordContext::ALL);
    update([&] {
      const Origin origin = end(blocks_, number(address), size, frames);
      append(TraceEntry::FREE_REQUESTED, number(address), size, origin);
      append(TraceEntry::FREE_COMPLETED, number(address), size, origin);
    });
  }

  // The library is about to give a segment back.
  void note_release(const void* address, size_t size) {
    if (!is_on()) return;
    update([&] {
      if (unclaimed_.erase(number(address)) != 0) return;
      const Origin origin = end(segments_, number(address), size, Caller::frames());
      append(TraceEntry::SEGMENT_FREE, number(address), size, origin);
    });
  }

  void note_refusal(size_t size, pagequilt_pool pool, cudaStream_t stream, size_t free_bytes) {
    if (!is_on()) return;
    const Origin origin{gather(RecordContext::STATE), pools_.id_of(pool), stream};
    update([&] { append(TraceEntry::OOM, free_bytes, size, origin); });
  }

  // Records some text about a live block.
  void annotate(TraceEntry::Action action, const void* address, const std::string& text) {
    const size_t size = size_of_block(allocator_, address);
    if (!is_on()) return;
    const Frames frames = gather(RecordContext::ALLOC);
    update([&] {
      const Origin* known = blocks_.find(number(address));
      Origin origin = known ? *known : Origin{};
      origin.frames = frames;
      append(action, number(address), size, origin, text);
    });
  }

  Frames frames_of_live_block(const void* address) {
    std::lock_guard lock(mutex_);
    return blocks_.starts_at(number(address)) ? frames_of_block(address) : nullptr;
  }

  // Runs `look` with the history up to date and locked. The four methods after this are for it.
  template <typename Look>
  void read(Look look) {
    update(look);
  }

  std::vector<TraceEntry> entries() const { return {entries_.begin(), entries_.end()}; }

  Frames frames_of_block(const void* address) const { return blocks_.frames_at(number(address)); }

  // Those of the request that took its first page. Below this level, none outlast their block.
  Frames frames_of_segment(const void* address) const {
    if (recording_->frames < RecordContext::ALLOC) return nullptr;
    return segments_.frames_at(number(address));
  }

  void note_snapshot(size_t active_bytes) { append(TraceEntry::SNAPSHOT, 0, active_bytes, {}); }

 private:
  struct Block {
    size_t address;
    size_t size;
    Origin origin;
  };

  // What the library gives back while one of these lasts has its frames.
  class Caller {
   public:
    explicit Caller(const Frames& frames) : outer_(std::exchange(innermost_, &frames)) {}
    Caller(const Caller&) = delete;
    ~Caller() { innermost_ = outer_; }

    static Frames frames() { return innermost_ ? *innermost_ : nullptr; }

   private:
    static inline thread_local const Frames* innermost_ = nullptr;
    const Frames* outer_;
  };

  Frames gather(RecordContext level) {
    std::unique_lock lock(mutex_);
    const CreateContextFn function = recording_->frames >= level ? recording_->gather : nullptr;
    // Gathering takes Python's lock, whose holder may be waiting for this one.
    lock.unlock();
    return function ? function() : nullptr;
  }

  // Under the lock, catches up with the library and makes a change. Then tells the trackers.
  template <typename Change>
  void update(Change change, const Block* fresh = nullptr) {
    std::unique_lock lock(mutex_);
    if (is_on()) {
      for (const auto& event : collect<pagequilt_event>(pagequilt_history_drain, allocator_)) {
        record(event, fresh);
      }
    }
    change();
    const std::vector<TraceEntry> untold = std::exchange(untold_, {});
    const std::shared_ptr<const Recording> recording = recording_;
    lock.unlock();
    for (const TraceEntry& entry : untold) {
      for (const auto& tracker : recording->trackers) {
        warn_on_failure("a tracker of the history", [&] { tracker(entry); });
      }
    }
  }

  void record(const pagequilt_event& event, const Block* fresh) {
    const size_t start = number(event.address);
    if (event.kind == PAGEQUILT_EVENT_SEGMENT_ALLOCATE) {
      unclaimed_[start] = event.size;
    } else if (event.kind == PAGEQUILT_EVENT_MAP) {
      const bool is_for_fresh =
          fresh && start < fresh->address + fresh->size && fresh->address < start + event.size;
      const Origin origin = is_for_fresh ? fresh->origin : origin_of_another_request(event);
      segments_.remember(start, event.size, origin);
      append(TraceEntry::SEGMENT_MAP, start, event.size, origin);
    } else if (event.kind == PAGEQUILT_EVENT_UNMAP) {
      append(TraceEntry::SEGMENT_UNMAP, start, event.size,
             end(segments_, start, event.size, Caller::frames()));
    }
  }

  Origin origin_of_another_request(const pagequilt_event& event) {
    auto block = versioned<pagequilt_block_info>();
    (void)pagequilt_lookup(allocator_, event.address, &block);
    return {nullptr, pools_.id_of(block.pool), native_stream(allocator_, event.stream)};
  }

  // A new segment is announced by the first request that it serves, on that thread and before it
  // returns: NCCL registers segments as it hears of them, together with the other ranks.
  void begin(const Block& block) {
    if (const auto after = unclaimed_.upper_bound(block.address); after != unclaimed_.begin()) {
      const auto [start, size] = *std::prev(after);
      if (block.address - start < size) {
        unclaimed_.erase(start);
        segments_.remember(start, size, block.origin);
        append(TraceEntry::SEGMENT_ALLOC, start, size, block.origin);
      }
    }
    blocks_.remember(block.address, block.size, block.origin);
    append(TraceEntry::ALLOC, block.address, block.size, block.origin);
  }

  // An end has its beginning's pool and stream, and its frames unless it has its own.
  static Origin end(Origins& origins, size_t start, size_t size, const Frames& frames) {
    const Origin* known = origins.find(start);
    Origin origin = known ? *known : Origin{};
    if (frames) origin.frames = frames;
    origins.forget(start, size);
    return origin;
  }

  // NCCL starts tracking after a pool has its segments, and goes by the pool when one is released.
  void remember_what_is_there() {
    for (const pagequilt_block_info& block : blocks_of(allocator_)) {
      if (block.state == PAGEQUILT_BLOCK_UNMAPPED) continue;
      const Origin origin{nullptr, pools_.id_of(block.pool),
                          native_stream(allocator_, block.stream)};
      segments_.remember(number(block.address), block.size, origin);
      if (block.state == PAGEQUILT_BLOCK_LIVE) {
        blocks_.remember(number(block.address), block.requested, origin);
      }
    }
  }

  void append(TraceEntry::Action action, size_t address, size_t size, const Origin& origin,
              const std::string& metadata = user_metadata) {
    TraceEntry entry(action, device_, address, size, origin.stream, origin.pool, 0,
                     recording_->frames >= RecordContext::ALLOC ? origin.frames : nullptr,
                     compile_contexts.empty() ? "N/A" : compile_contexts.back(), metadata);
    entry.time_.t_ = microseconds_now();
    if (!recording_->trackers.empty()) untold_.push_back(entry);
    if (!recording_->enabled || recording_->skipped.count(action) != 0) return;
    entries_.push_back(std::move(entry));
    while (entries_.size() > recording_->max_entries) entries_.pop_front();
  }

  const pagequilt_allocator allocator_;
  const DeviceIndex device_;
  Pools& pools_;
  std::atomic<bool> on_{false};
  std::mutex mutex_;
  std::shared_ptr<const Recording> recording_ = std::make_shared<Recording>();
  std::deque<TraceEntry> entries_;
  std::vector<TraceEntry> untold_;
  Origins blocks_;
  Origins segments_;
  // The start and size of each new segment that no request has returned from yet.
  std::map<size_t, size_t> unclaimed_;
};

}  // namespace pagequilt
