// What a program has asked for with `_set_allocator_settings`, and the settings that result.
#pragma once

#include <optional>
#include <set>

#include "library.h"

namespace pagequilt {

// Every setting's value in the library, by its key.
class Effective {
 public:
  // `visit` is given the two last arguments of one of the library's visiting functions.
  template <typename Visit>
  explicit Effective(Visit visit) {
    auto note = [](void* to, const char* key, const char* value) noexcept {
      static_cast<Effective*>(to)->values_[key] = value;
    };
    check(visit(note, this));
  }

  bool is(const std::string& key, const std::string& value) const {
    return values_.at(key) == value;
  }

  bool uses_pages() const {
    return is("guard", "True") || (is("backend", "native") && is("expandable_segments", "True"));
  }

 private:
  std::map<std::string, std::string> values_;
};

// The keys and values of text that PyTorch has already checked.
inline std::vector<std::pair<std::string, std::string>> items_of(const std::string& text) {
  const c10::CachingAllocator::ConfigTokenizer tokens(text);
  std::vector<std::pair<std::string, std::string>> items;
  for (size_t at = 0, last; at < tokens.size(); at = last + 2) {
    last = tokens.skipKey(at);
    std::string& value = items.emplace_back(tokens[at], "").second;
    for (size_t part = at + 2; part <= last; part++) value += tokens[part];
  }
  return items;
}

class Settings {
 public:
  void update(const std::string& text, bool is_cuda_initialized) {
    // In PyTorch, a call that leaves out one of these ends its effect. The others last.
    static const std::set<std::string> passing{"roundup_power2_divisions", "max_split_size_mb",
                                               "garbage_collection_threshold"};
    static const std::set<std::string> lasting{"large_segment_size_mb",
                                               "max_non_split_rounding_mb"};
    for (const auto& key : passing) values_.erase(key);
    for (const auto& [key, value] : items_of(text)) {
      if (key == "expandable_segments") expandable_ = value == "True";
      // PyTorch reads this one once, as it initialises CUDA.
      if (key == "per_process_memory_fraction" && !is_cuda_initialized) {
        fraction_ = key + ":" + value + ",";
      }
      if (passing.count(key) || lasting.count(key)) values_[key] = value;
    }
  }

  // The settings that an open allocator can change.
  std::string tuning() const {
    std::string text;
    for (const auto& [key, value] : values_) text += key + ":" + value + ",";
    return text;
  }

  // One that it cannot, as text and as a pool's backing.
  std::string backing_text() const {
    if (!expandable_) return "";
    return *expandable_ ? "expandable_segments:True" : "expandable_segments:False";
  }

  uint32_t backing() const {
    if (!expandable_) return PAGEQUILT_BACKING_AUTO;
    return *expandable_ ? PAGEQUILT_BACKING_PAGED : PAGEQUILT_BACKING_PLAIN;
  }

  // Warnings about the environment come from `resolve`, once for all devices.
  pagequilt_allocator open(DeviceIndex index) const {
    const std::string name = kDeviceKind + (":" + std::to_string(index)), text = fixed();
    const pagequilt_open_options options = opening(text, [](void*, const char*) {});
    pagequilt_allocator allocator;
    check(pagequilt_open_with(name.c_str(), &options, &allocator));
    return allocator;
  }

  using Warn = void (*)(void*, const char* message);

  // What a device would be opened with now. It starts no driver.
  Effective resolve(Warn warn) const {
    const std::string text = fixed();
    const pagequilt_open_options options = opening(text, warn);
    return Effective([&](auto... rest) { return pagequilt_resolve_settings(&options, rest...); });
  }

 private:
  std::string fixed() const { return fraction_ + backing_text(); }

  static pagequilt_open_options opening(const std::string& text, Warn warn) {
    auto options = versioned<pagequilt_open_options>();
    // A program may have work on a block queued on any stream when it frees it, and may send any
    // block to another process.
    options.defaults = "cross_stream:all_finished,exportable:auto";
    options.pytorch_settings = text.c_str();
    options.warn = warn;
    return options;
  }

  std::map<std::string, std::string> values_;
  std::optional<bool> expandable_;
  std::string fraction_;
};

// The text of a call that came before the install. The library reads the environment itself.
inline std::string earlier_settings() {
  const std::string text = c10::CachingAllocator::getAllocatorSettings();
  for (auto name : {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}) {
    if (c10::utils::get_env(name) == text) return "";
  }
  return text;
}

// NCCL's hook, among others, asks PyTorch's settings whether a segment is fixed.
inline void tell_pytorch(bool expandable) {
  using Common = c10::CachingAllocator::AcceleratorAllocatorConfig;
  if (Common::use_expandable_segments() == expandable) return;
  // Parsing resets some of what the text leaves out, so it repeats the last one.
  std::string text;
  for (const auto& [key, value] : items_of(Common::last_allocator_settings())) {
    if (key != "expandable_segments") text += key + ":" + value + ",";
  }
  Common::instance().parseArgs(text + "expandable_segments:" + (expandable ? "True" : "False"));
}

}  // namespace pagequilt
