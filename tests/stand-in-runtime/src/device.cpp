// Devices, errors, and the way to the driver's own functions.

#include <dlfcn.h>

#include <mutex>
#include <string>
#include <vector>

#include "runtime.h"

using namespace stand_in;

namespace {

std::mutex mutex;

// Each device's primary context, once it is retained.
std::vector<CUcontext>& contexts() {
  static auto& all = *[] {
    int count = 0;
    check(cuInit(0));
    check(cuDeviceGetCount(&count));
    return new std::vector<CUcontext>(count);
  }();
  return all;
}

void require_device(int device) {
  require(0 <= device && static_cast<size_t>(device) < contexts().size(), cudaErrorInvalidDevice);
}

// Those of an H100, as far as PyTorch reads them to size a launch.
cudaDeviceProp properties_of(int device) {
  require_device(device);
  cudaDeviceProp found{};
  check(cuDeviceGetName(found.name, sizeof found.name, device));
  check(cuDeviceTotalMem(&found.totalGlobalMem, device));
  found.major = 9;
  found.warpSize = 32;
  found.multiProcessorCount = 132;
  found.maxThreadsPerBlock = found.maxThreadsDim[0] = found.maxThreadsDim[1] = 1024;
  found.maxThreadsDim[2] = 64;
  found.maxThreadsPerMultiProcessor = 2048;
  found.maxBlocksPerMultiProcessor = 32;
  found.maxGridSize[0] = INT32_MAX;
  found.maxGridSize[1] = found.maxGridSize[2] = 65535;
  found.regsPerBlock = found.regsPerMultiprocessor = 65536;
  found.sharedMemPerBlock = 48 << 10;
  found.sharedMemPerBlockOptin = found.sharedMemPerMultiprocessor = 227 << 10;
  found.unifiedAddressing = 1;
  found.pciBusID = device;
  return found;
}

CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

int stand_in::current_device() {
  CUcontext current = nullptr;
  const auto& all = contexts();
  check(cuCtxGetCurrent(&current));
  std::lock_guard lock(mutex);
  for (size_t device = 0; current && device < all.size(); device++) {
    if (all[device] == current) return static_cast<int>(device);
  }
  return 0;
}

void stand_in::use_device(int device) {
  require_device(device);
  std::lock_guard lock(mutex);
  if (!contexts()[device]) check(cuDevicePrimaryCtxRetain(&contexts()[device], device));
  check(cuCtxSetCurrent(contexts()[device]));
}

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaDriverGetVersion(int* version) {
  return answer([&] { check(cuDriverGetVersion(version)); });
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  return answer([&] { *version = CUDART_VERSION; });
}

cudaError_t cudaGetDeviceCount(int* count) {
  return answer([&] { *count = static_cast<int>(contexts().size()); });
}

cudaError_t cudaGetDevice(int* device) {
  return answer([&] { *device = current_device(); });
}

cudaError_t cudaSetDevice(int device) {
  return answer([&] { use_device(device); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return answer([&] { *properties = properties_of(device); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return answer([&] {
    const cudaDeviceProp properties = properties_of(device);
    switch (attribute) {
      case cudaDevAttrComputeCapabilityMajor: return *value = properties.major;
      case cudaDevAttrComputeCapabilityMinor: return *value = properties.minor;
      case cudaDevAttrMultiProcessorCount: return *value = properties.multiProcessorCount;
      case cudaDevAttrMaxGridDimX: return *value = properties.maxGridSize[0];
      case cudaDevAttrMaxSharedMemoryPerBlock: return *value = properties.sharedMemPerBlock;
      default: throw cudaErrorNotSupported;
    }
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return on_device([&] { check(cuDeviceCanAccessPeer(can, device, peer)); });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return on_device([&] {
    const int current = current_device();
    use_device(peer);
    use_device(current);
    check(cuCtxEnablePeerAccess(contexts()[peer], flags));
  });
}

cudaError_t cudaDeviceSynchronize() {
  return on_device([] {
    forbid_any_capture();
    check(cuCtxSynchronize());
  });
}

// PyTorch looks up all that it might call at once, so one that the driver lacks fails when called.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  return answer([&] {
    *function = dlsym(RTLD_DEFAULT, (std::string(name) + "_v2").c_str());
    if (!*function) *function = dlsym(RTLD_DEFAULT, name);
    if (!*function) *function = reinterpret_cast<void*>(not_supported);
    if (status) *status = cudaDriverEntryPointSuccess;
  });
}
