// Launches. No code runs, and all but two of PyTorch's kernels, known by name, do nothing:
// - filling a contiguous tensor whose elements have one or four bytes is the mock's fill;
// - `torch.cuda._sleep` holds its stream at a gate for as long as a GPU would spin.

#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime.h"

using namespace stand_in;

extern "C" uint64_t stand_in_close_gate(cudaStream_t stream);
extern "C" void stand_in_open_gate(uint64_t gate);

namespace {

constexpr int64_t CYCLES_A_NANOSECOND = 2;

enum class Kernel { Other, FillBytes, FillWords, Spin };

// Takes a mangled name, in which a type is one letter.
Kernel kernel_named(const char* name) {
  if (strstr(name, "spin_kernel")) return Kernel::Spin;
  constexpr char FILL[] = "11FillFunctorI";
  const char* fill = strstr(name, FILL);
  if (!fill || !strstr(name, "vectorized_elementwise_kernel")) return Kernel::Other;
  const char element = fill[sizeof FILL - 1];
  if (strchr("abh", element)) return Kernel::FillBytes;
  return strchr("fij", element) ? Kernel::FillWords : Kernel::Other;
}

std::mutex mutex;

// By their functions on the host. Libraries register theirs before this one's statics exist.
std::map<const void*, Kernel>& kernels() {
  static auto& known = *new std::map<const void*, Kernel>;
  return known;
}

Kernel kernel_of(const void* function) {
  std::lock_guard lock(mutex);
  auto found = kernels().find(function);
  return found == kernels().end() ? Kernel::Other : found->second;
}

template <typename Value>
Value argument(void** arguments, int index) {
  return *static_cast<Value*>(arguments[index]);
}

void spin(cudaStream_t stream, int64_t cycles) {
  std::thread([gate = stand_in_close_gate(stream), cycles] {
    std::this_thread::sleep_for(std::chrono::nanoseconds(cycles / CYCLES_A_NANOSECOND));
    stand_in_open_gate(gate);
  }).detach();
}

void launch(Kernel kernel, void** arguments, cudaStream_t stream) {
  stream = stream_for_work(stream);
  if (kernel == Kernel::Spin) {
    if (!capture_of(stream)) spin(stream, argument<int64_t>(arguments, 0));
  } else if (kernel != Kernel::Other) {
    const auto count = argument<int>(arguments, 0);
    const auto at = argument<CUdeviceptr>(arguments, 2);
    check(kernel == Kernel::FillBytes
              ? cuMemsetD8Async(at, argument<uint8_t>(arguments, 1), count, stream)
              : cuMemsetD32Async(at, argument<uint32_t>(arguments, 1), count, stream));
  }
}

// The streams of the thread's `<<<…>>>` launches whose arguments are being evaluated.
thread_local std::vector<cudaStream_t> configured;

}  // namespace

cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t,
                             cudaStream_t stream) {
  return on_device([&] { launch(kernel_of(function), arguments, stream); });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** arguments) {
  return cudaLaunchKernel(function, {}, {}, arguments, 0, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
  return on_device([&] {
    *found = {};
    found->ptxVersion = found->binaryVersion = 90;
    found->maxThreadsPerBlock = 1024;
  });
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return on_device([&] { *blocks = 1; });
}

// What nvcc's own code calls.
extern "C" {

void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  if (const Kernel kernel = kernel_named(name); kernel != Kernel::Other) {
    std::lock_guard lock(mutex);
    kernels()[function] = kernel;
  }
}

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  configured.push_back(stream);
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  *stream = configured.back();
  configured.pop_back();
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

}  // extern "C"
