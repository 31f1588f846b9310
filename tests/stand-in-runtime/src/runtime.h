// The part of CUDA's runtime that PyTorch uses, over the stand-in driver in ../../stand-in.
//
// It is preloaded, so its functions hide libcudart's. Any other call reaches libcudart, and fails
// for want of a driver. Streams, events, captures, memory, fills and copies go to the mock, which
// sees their races and their use of unmapped memory. kernels.cpp lists the few kernels that act.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>

namespace stand_in {

// Throws the code of a failure. Those that the driver gives have the runtime's numbers.
inline void check(CUresult result) {
  if (result != CUDA_SUCCESS) throw static_cast<cudaError_t>(result);
}

inline void require(bool kept, cudaError_t otherwise) {
  if (!kept) throw otherwise;
}

inline thread_local cudaError_t last_error = cudaSuccess;

// Runs the body of a function that needs no context.
template <typename Body>
cudaError_t answer(Body body) {
  try {
    body();
    return cudaSuccess;
  } catch (cudaError_t error) {
    return error == cudaErrorNotReady ? error : last_error = error;
  }
}

int current_device();
void use_device(int device);

// Runs the body of a function in the context of the thread's device.
template <typename Body>
cudaError_t on_device(Body body) {
  return answer([&] {
    use_device(current_device());
    body();
  });
}

inline CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// The capture that a stream takes part in, or 0.
uint64_t capture_of(cudaStream_t stream);

// Makes a stream take part in a capture, as waiting for one of its events does.
void join_capture(cudaStream_t stream, uint64_t capture);

// Counts one piece of work, and gives the stream on which the driver is to get it.
cudaStream_t stream_for_work(cudaStream_t stream);

// For a wait by the host, which no capture allows. Each breaks the captures that it meets.
void forbid_capture_on(cudaStream_t stream);
void forbid_any_capture();

}  // namespace stand_in
