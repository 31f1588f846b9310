// Tells a free, with no lock, whether anything may be kept about its block.
#pragma once

#include <array>

#include "library.h"

namespace pagequilt {

// A counting Bloom filter with one hash.
class Marks {
 public:
  void add(const void* address) { counts_[bucket(address)]++; }
  void remove(const void* address) { counts_[bucket(address)]--; }

  bool may_have(const void* address) const {
    return counts_[bucket(address)].load(std::memory_order_relaxed) != 0;
  }

 private:
  static constexpr int kBits = 12;

  static size_t bucket(const void* address) {
    return number(address) * 0x9e3779b97f4a7c15 >> (64 - kBits);
  }

  std::array<std::atomic<uint32_t>, 1 << kBits> counts_{};
};

}  // namespace pagequilt
