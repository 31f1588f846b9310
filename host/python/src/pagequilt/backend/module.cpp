// What pagequilt.torch calls. Each function returns null, or why it failed.

#include "backend.h"

namespace pagequilt {
namespace {

release::Adapter<Backend>* backend = nullptr;

template <typename Body>
const char* boundary(Body body) noexcept {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

}  // namespace

void free_block(void* address) {
  warn_on_failure("a free", [&] { backend->raw_delete(address); });
}

extern "C" {

C10_EXPORT const char* pagequilt_torch_install() {
  return boundary([] {
    TORCH_CHECK(!get()->initialized(), "PyTorch's allocator is already in use");
    // PyTorch checks the `backend` key against the allocator's name when it first reads it.
    CUDAAllocatorConfig::instance();
    backend = new release::Adapter<Backend>(*get());
    backend->devices.change_settings(earlier_settings());
    allocator.store(backend);
    c10::SetAllocator(c10::kCUDA, backend, /*priority=*/1);
  });
}

C10_EXPORT const char* pagequilt_torch_change_settings(const char* text) {
  return boundary([&] { backend->devices.change_settings(text); });
}

C10_EXPORT const char* pagequilt_torch_allocator(int device, pagequilt_allocator* found) {
  return boundary([&] { *found = backend->devices[static_cast<DeviceIndex>(device)].allocator; });
}

// Reads the environment as it is now, and has PyTorch's settings say whether memory is expandable.
C10_EXPORT const char* pagequilt_torch_read_variables(Settings::Warn warn, bool* expandable) {
  return boundary([&] {
    *expandable = backend->devices.settings().resolve(warn).uses_pages();
    tell_pytorch(*expandable);
  });
}

C10_EXPORT const char* pagequilt_torch_make_pool_plain(uint64_t first, uint64_t second) {
  return boundary([&] {
    backend->devices[c10::cuda::current_device()].pools.make_plain({first, second}, /*flags=*/0);
  });
}

}  // extern "C"
}  // namespace pagequilt
