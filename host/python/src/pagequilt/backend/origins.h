// Which request took each range of addresses.
#pragma once

#include "library.h"

namespace pagequilt {

using Frames = std::shared_ptr<c10::GatheredContext>;

struct Origin {
  Frames frames;
  MempoolId_t pool;
  cudaStream_t stream;
};

class Origins {
 public:
  void remember(size_t start, size_t size, Origin origin) {
    forget(start, size);
    ranges_[start] = {start + size, std::move(origin)};
  }

  // Pages leave in other groups than they came in, so this may cut a range at either end.
  void forget(size_t start, size_t size) {
    split_at(start);
    split_at(start + size);
    ranges_.erase(ranges_.lower_bound(start), ranges_.lower_bound(start + size));
  }

  const Origin* find(size_t address) const {
    const auto after = ranges_.upper_bound(address);
    if (after == ranges_.begin()) return nullptr;
    const Range& range = std::prev(after)->second;
    return address < range.end ? &range.origin : nullptr;
  }

  bool starts_at(size_t address) const { return ranges_.count(address) != 0; }

  Frames frames_at(size_t address) const {
    const Origin* origin = find(address);
    return origin ? origin->frames : nullptr;
  }

  void clear() { ranges_.clear(); }

 private:
  struct Range {
    size_t end;
    Origin origin;
  };

  void split_at(size_t address) {
    const auto after = ranges_.lower_bound(address);
    if (after == ranges_.begin()) return;
    Range& range = std::prev(after)->second;
    if (range.end <= address) return;
    ranges_.emplace_hint(after, address, range);
    range.end = address;
  }

  std::map<size_t, Range> ranges_;
};

}  // namespace pagequilt
