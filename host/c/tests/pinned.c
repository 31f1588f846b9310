// Pinned buffers. usage: pinned [DEVICE]

#include "check.h"

static pagequilt_allocator allocator;
static pagequilt_stream up, down;

static pagequilt_allocator open_pinned(const char *settings) {
  pagequilt_allocator pinned;
  OK(pagequilt_pinned_open(allocator, settings, &pinned));
  return pinned;
}

// Far more than the limit passes through it, so each buffer's memory is written again and again.
static void chunks_arrive_intact_under_a_limit(const char *settings) {
  enum { CHUNKS = 10 };
  const uint64_t chunk = 3 * MIB + 1;
  const pagequilt_allocator pinned = open_pinned(settings);
  void *device, *host;
  OK(pagequilt_allocate(allocator, CHUNKS * chunk, up, &device));
  for (int index = 0; index < CHUNKS; index++) {
    OK(pagequilt_pinned_allocate(pinned, chunk + index, &host));
    memset(host, index, chunk + index);
    char *to = (char *)device + index * chunk;
    OK(pagequilt_pinned_copy_to_device(pinned, host, index, allocator, up, to, chunk));
    OK(pagequilt_free(pinned, host));
    CHECK(stats_of(pinned).pending_bytes >= chunk);
  }
  OK(pagequilt_stream_synchronize(allocator, up));
  OK(pagequilt_pinned_allocate(pinned, chunk, &host));
  for (int index = 0; index < CHUNKS; index++) {
    const char *from = (char *)device + index * chunk, *bytes = host;
    OK(pagequilt_pinned_copy_from_device(pinned, host, 0, allocator, down, from, chunk));
    OK(pagequilt_pinned_wait(pinned, host));
    CHECK(bytes[0] == index && memcmp(bytes, bytes + 1, chunk - 1) == 0);
  }
  OK(pagequilt_pinned_record_use(pinned, host, allocator, up));
  OK(pagequilt_free(pinned, host));
  OK(pagequilt_free(allocator, device));
  CHECK(stats_of(pinned).reserved_bytes.all.peak <= 12 * MIB);
  OK(pagequilt_trim(pinned, NULL));
  CHECK(stats_of(pinned).reserved_bytes.all.current == 0);
  OK(pagequilt_close(pinned));
}

static void bad_calls_are_named(void) {
  pagequilt_allocator pinned = open_pinned("limit:4MiB"), other;
  void *host, *device;
  FAILS(pagequilt_pinned_open(allocator, "limt:1", &other), INVALID_ARGUMENT, "limit");
  FAILS(pagequilt_pinned_open(pinned, NULL, &other), INVALID_ARGUMENT, "not a device's");
  FAILS(pagequilt_pinned_allocate(allocator, 1, &host), INVALID_ARGUMENT, "pinned_open");
  FAILS(pagequilt_pinned_allocate(pinned, 1, NULL), INVALID_ARGUMENT, "null");
  FAILS(pagequilt_pinned_allocate(pinned, 5 * MIB, &host), OUT_OF_MEMORY, "limit of 4");
  OK(pagequilt_pinned_allocate(pinned, 100, &host));
  OK(pagequilt_allocate(allocator, 100, up, &device));
  FAILS(pagequilt_pinned_copy_to_device(pinned, host, 1, allocator, up, device, 100),
        INVALID_ARGUMENT, "do not fit");
  FAILS(pagequilt_pinned_copy_to_device(pinned, host, 0, allocator, up, NULL, 100),
        INVALID_ARGUMENT, "copy");
  FAILS(pagequilt_pinned_wait(pinned, (char *)host + 1), INVALID_ADDRESS, "inside");
  FAILS(pagequilt_pinned_record_use(pinned, host, allocator, (pagequilt_stream){0}), INVALID_HANDLE,
        "stream");
  OK(pagequilt_pinned_share_with(pinned, allocator));
  OK(pagequilt_free(pinned, host));
  FAILS(pagequilt_pinned_wait(pinned, host), INVALID_ADDRESS, "already free");
  OK(pagequilt_poll(pinned));
  CHECK(stats_of(pinned).pending_bytes == 0);
  OK(pagequilt_pinned_allocate(pinned, 100, &host));
  OK(pagequilt_free(pinned, host));
  FAILS(pagequilt_free(pinned, host), INVALID_ADDRESS, "already free");
  OK(pagequilt_pinned_allocate(pinned, 100, &host));
  OK(pagequilt_free(pinned, host));
  FAILS(pagequilt_pinned_record_use(pinned, host, allocator, up), INVALID_ADDRESS, "already free");
  FAILS(pagequilt_free(pinned, device), INVALID_ADDRESS, "");
  OK(pagequilt_close(pinned));
  FAILS(pagequilt_pinned_allocate(pinned, 1, &host), INVALID_HANDLE, "closed");
}

static void it_outlives_the_devices_allocator(void) {
  const pagequilt_allocator pinned = open_pinned(NULL);
  void *host, *device;
  OK(pagequilt_pinned_allocate(pinned, 4, &host));
  OK(pagequilt_allocate(allocator, 4, up, &device));
  OK(pagequilt_write(allocator, up, device, "abc", 4));
  OK(pagequilt_pinned_copy_from_device(pinned, host, 0, allocator, up, device, 4));
  OK(pagequilt_close(allocator));
  OK(pagequilt_pinned_wait(pinned, host));
  CHECK(strcmp(host, "abc") == 0);
  OK(pagequilt_close(pinned));
}

int main(int count, char **arguments) {
  OK(pagequilt_open(count > 1 ? arguments[1] : "mock", NULL, &allocator));
  OK(pagequilt_stream_create(allocator, &up));
  OK(pagequilt_stream_create(allocator, &down));
  chunks_arrive_intact_under_a_limit("limit:12MiB");
  chunks_arrive_intact_under_a_limit("limit:12MiB,expandable_segments:False");
  bad_calls_are_named();
  it_outlives_the_devices_allocator();
  return 0;
}
