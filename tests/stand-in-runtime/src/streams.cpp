// Streams and events. Handles are the driver's. No stream waits for the default one.

#include <chrono>
#include <map>
#include <mutex>
#include <optional>

#include "runtime.h"

using namespace stand_in;

namespace {

struct Record {
  // If it is not 0, the driver has not seen this record.
  uint64_t capture;
  std::chrono::steady_clock::time_point time;
  int device;
};

std::mutex mutex;
// Never destroyed, since PyTorch destroys events as the process ends.
auto& records = *new std::map<cudaEvent_t, Record>;

std::optional<Record> record_of(cudaEvent_t event) {
  std::lock_guard lock(mutex);
  auto found = records.find(event);
  return found == records.end() ? std::nullopt : std::optional(found->second);
}

// The mock takes an event only on the device that recorded it.
void call_on(int device, CUresult (*call)(CUevent), cudaEvent_t event) {
  const int current = current_device();
  use_device(device);
  const CUresult result = call(event);
  use_device(current);
  check(result);
}

// An event that the driver has not recorded counts as passed.
void observe(CUresult (*call)(CUevent), cudaEvent_t event) {
  const auto record = record_of(event);
  if (record && !record->capture) call_on(record->device, call, event);
}

}  // namespace

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return on_device([&] { *least = 0, *greatest = -5; });
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return on_device([&] { check(cuStreamCreate(stream, CU_STREAM_NON_BLOCKING)); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return on_device([&] { check(cuStreamDestroy(stream)); });
}

cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) {
  return on_device([&] { check(cuStreamGetId(stream, id)); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return on_device([&] {
    forbid_capture_on(stream);
    check(cuStreamQuery(stream));
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return on_device([&] {
    forbid_capture_on(stream);
    check(cuStreamSynchronize(stream));
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return on_device([&] {
    const auto record = record_of(event);
    if (!record) return;
    if (record->capture) return join_capture(stream, record->capture);
    require(!capture_of(stream), cudaErrorStreamCaptureIsolation);
    // The mock's streams cannot wait for another device's, so the host does.
    if (record->device != current_device()) return observe(cuEventSynchronize, event);
    check(cuStreamWaitEvent(stream, event, 0));
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return on_device([&] { check(cuEventCreate(event, CU_EVENT_DISABLE_TIMING)); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return on_device([&] {
    const auto record = record_of(event);
    call_on(record ? record->device : current_device(), cuEventDestroy, event);
    std::lock_guard lock(mutex);
    records.erase(event);
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return on_device([&] {
    const Record record{capture_of(stream), std::chrono::steady_clock::now(), current_device()};
    if (!record.capture) check(cuEventRecord(event, stream));
    std::lock_guard lock(mutex);
    records[event] = record;
  });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return on_device([&] { observe(cuEventQuery, event); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return on_device([&] { observe(cuEventSynchronize, event); });
}

// The host's time between the two records, since the mock's work takes none.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return on_device([&] {
    const auto first = record_of(start), last = record_of(end);
    require(first && last, cudaErrorInvalidResourceHandle);
    *milliseconds = std::chrono::duration<float, std::milli>(last->time - first->time).count();
  });
}
