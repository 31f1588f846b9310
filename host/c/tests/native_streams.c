// Streams that the program creates and destroys through CUDA's driver. It runs on a GPU, or on
// tests/stand-in, which fails the process if a destroyed stream is touched.

#include "check.h"

int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxSetCurrent(void* context);
int cuStreamCreate(void** stream, unsigned flags);
int cuStreamDestroy_v2(void* stream);

static void* create_native(void) {
  const unsigned non_blocking = 1;
  void* native;
  CHECK(cuStreamCreate(&native, non_blocking) == 0);
  return native;
}

static void memory_outlives_its_stream(pagequilt_allocator gpu, bool free_first) {
  pagequilt_stream doomed, survivor;
  void *native = create_native(), *block;
  OK(pagequilt_stream_adopt(gpu, native, 0, &doomed));
  OK(pagequilt_stream_create(gpu, &survivor));
  OK(pagequilt_allocate(gpu, 48 * MIB, doomed, &block));
  OK(pagequilt_write(gpu, doomed, block, "work", 4));
  if (free_first) OK(pagequilt_free_on(gpu, block, doomed));
  CHECK(cuStreamDestroy_v2(native) == 0);
  if (!free_first) OK(pagequilt_free(gpu, block));

  // The limit leaves no room for a second block, so this must be the first one's memory.
  OK(pagequilt_poll(gpu));
  OK(pagequilt_allocate(gpu, 48 * MIB, survivor, &block));
  OK(pagequilt_free(gpu, block));
  OK(pagequilt_stream_abandon(gpu, doomed));
  OK(pagequilt_trim(gpu, NULL));
  CHECK(stats_of(gpu).reserved_bytes.all.current == 0);
}

static void more_streams_come_and_go_than_the_table_holds(pagequilt_allocator gpu) {
  for (int i = 0; i < 4200; i++) {
    pagequilt_stream stream;
    void* native = create_native();
    OK(pagequilt_stream_adopt(gpu, native, 0, &stream));
    CHECK(cuStreamDestroy_v2(native) == 0);
    OK(pagequilt_stream_abandon(gpu, stream));
  }
}

static void the_pluggable_pair_caches_and_outlives_its_streams(void) {
  void* native = create_native();
  void* block = pagequilt_pluggable_alloc(20 * MIB, 0, native);
  CHECK(block);
  pagequilt_pluggable_free(block, 20 * MIB, 0, native);
  CHECK(pagequilt_pluggable_alloc(20 * MIB, 0, native) == block);
  CHECK(!pagequilt_pluggable_alloc(SIZE_MAX, 0, native));
  CHECK(strstr(pagequilt_last_error(), "out of memory"));
  CHECK(cuStreamDestroy_v2(native) == 0);
  pagequilt_pluggable_free(block, 20 * MIB, 0, native);

  pagequilt_allocator behind;
  OK(pagequilt_pluggable_allocator(0, &behind));
  OK(pagequilt_trim(behind, NULL));
  CHECK(stats_of(behind).reserved_bytes.all.current == 0);
}

int main(void) {
  pagequilt_allocator gpu;
  OK(pagequilt_open("cuda", "limit:64MiB", &gpu));
  void* context;
  CHECK(cuDevicePrimaryCtxRetain(&context, 0) == 0 && cuCtxSetCurrent(context) == 0);
  pagequilt_stream stream;
  FAILS(pagequilt_stream_adopt(gpu, (void*)2, 0, &stream), INVALID_ARGUMENT, "adopt");

  memory_outlives_its_stream(gpu, true);
  memory_outlives_its_stream(gpu, false);
  more_streams_come_and_go_than_the_table_holds(gpu);
  the_pluggable_pair_caches_and_outlives_its_streams();
  OK(pagequilt_close(gpu));
  puts("destroyed streams were never touched");
}
