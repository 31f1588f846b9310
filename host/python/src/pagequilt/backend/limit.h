// One device's limit: the program's cap, or less while PyTorch is told to reject requests early.
#pragma once

#include "releases.h"

namespace pagequilt {

class Limit {
 public:
  explicit Limit(pagequilt_allocator allocator)
      : allocator_(allocator), total_(info_of(allocator).total_bytes) {}

  double fraction() const {
    const uint64_t cap = overridden_cap_;
    return static_cast<double>(std::min(cap != kNone ? cap : stats_of(allocator_).limit, total_)) /
           total_;
  }

  void set_fraction(double fraction) {
    overridden_cap_ = bytes(fraction);
    follow_settings();
  }

  void follow_settings() {
    const uint64_t overridden = overridden_cap_.exchange(kNone);
    const std::optional<double> rejection = release::rejection_fraction();
    if (overridden == kNone && !rejection) return;
    const uint64_t cap = overridden != kNone ? overridden : stats_of(allocator_).limit;
    const uint64_t limit = rejection ? std::min(cap, bytes(*rejection)) : cap;
    if (limit < cap) overridden_cap_ = cap;
    check(pagequilt_set_limit(allocator_, limit));
  }

  // Whether a request that did not fit counts as rejected.
  bool rejects(uint64_t size, uint64_t reserved) const {
    const std::optional<double> rejection = release::rejection_fraction();
    return rejection && (size > total_ || reserved + size > bytes(*rejection));
  }

 private:
  static constexpr uint64_t kNone = UINT64_MAX;

  uint64_t bytes(double fraction) const { return static_cast<uint64_t>(fraction * total_); }

  const pagequilt_allocator allocator_;
  const uint64_t total_;
  // The cap, while the library's limit is something else.
  std::atomic<uint64_t> overridden_cap_{kNone};
};

}  // namespace pagequilt
