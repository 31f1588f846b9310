// The library's handles for one device's PyTorch streams.
#pragma once

#include <unordered_map>

#include "library.h"

namespace pagequilt {

class Streams {
 public:
  explicit Streams(pagequilt_allocator allocator) : allocator_(allocator) {}

  pagequilt_stream operator[](CUDAStream stream) {
    struct Cached {
      const Streams* owner;
      c10::StreamId id;
      pagequilt_stream handle;
    };
    static thread_local Cached cache[64];
    const c10::StreamId id = stream.id();
    const uint64_t mixed = (static_cast<uint64_t>(id) + stream.device_index()) * 0x9e3779b97f4a7c15;
    Cached& cached = cache[mixed >> 58];
    if (C10_UNLIKELY(cached.owner != this || cached.id != id)) cached = {this, id, adopt(stream)};
    return cached.handle;
  }

 private:
  C10_NOINLINE pagequilt_stream adopt(CUDAStream stream) {
    std::lock_guard lock(mutex_);
    pagequilt_stream& handle = adopted_[stream.id()];
    if (handle.id == 0) {
      // PyTorch never destroys its own streams, whose ids are zero or odd. An external stream's id
      // is its address.
      const bool external = stream.id() != 0 && stream.id() % 2 == 0;
      const uint32_t flags = external ? 0 : PAGEQUILT_STREAM_LONG_LIVED;
      check(pagequilt_stream_adopt(allocator_, stream.stream(), flags, &handle));
    }
    return handle;
  }

  const pagequilt_allocator allocator_;
  std::mutex mutex_;
  std::unordered_map<c10::StreamId, pagequilt_stream> adopted_;
};

}  // namespace pagequilt
