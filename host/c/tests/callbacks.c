// Callbacks that call the library.
#include "check.h"

static pagequilt_allocator gpu;
static pagequilt_stream stream;
static int calls;

static bool allocate_too_much(void* context, uint64_t size) {
  calls++;
  FAILS(pagequilt_allocate(gpu, size, stream, &context), OUT_OF_MEMORY, "out of memory");
  return false;
}

static void a_hook_that_allocates_on_a_full_device_gets_an_error(void) {
  OK(pagequilt_set_reclaim_hook(gpu, allocate_too_much, NULL));
  OK(pagequilt_allocate(gpu, 40 * MIB, stream, &(void*){0}));
  FAILS(pagequilt_allocate(gpu, 40 * MIB, stream, &(void*){0}), OUT_OF_MEMORY, "out of memory");
  CHECK(calls == 1);
}

static void try_to_close(void* context) {
  (void)context;
  calls++;
  FAILS(pagequilt_close(gpu), IN_CALLBACK, "callbacks");
}

static bool close_to_reclaim(void* context, uint64_t size) {
  (void)size;
  try_to_close(context);
  return false;
}

static void* close_and_take(void* context, uint64_t size, void* native) {
  (void)size, (void)native;
  try_to_close(context);
  return (void*)(UINT64_C(1) << 36);
}

static void close_on_release(void* context, void* address, uint64_t size) {
  (void)address, (void)size;
  try_to_close(context);
}

static void no_callback_can_close_its_allocator(void) {
  pagequilt_pool_options options = {.struct_size = sizeof options,
                                    .backing = PAGEQUILT_BACKING_CUSTOM,
                                    .allocate_segment = close_and_take,
                                    .free_segment = close_on_release,
                                    .drop_context = try_to_close};
  pagequilt_request request = {.struct_size = sizeof request, .size = 1, .stream = stream};
  void* block;
  OK(pagequilt_set_reclaim_hook(gpu, close_to_reclaim, NULL));
  OK(pagequilt_set_release_hook(gpu, close_on_release, NULL));
  OK(pagequilt_allocate(gpu, 40 * MIB, stream, &(void*){0}));
  FAILS(pagequilt_allocate(gpu, 40 * MIB, stream, &block), OUT_OF_MEMORY, "out of memory");
  OK(pagequilt_pool_create(gpu, &options, &request.pool));
  OK(pagequilt_allocate_with(gpu, &request, &block));
  OK(pagequilt_free(gpu, block));
  OK(pagequilt_pool_release(gpu, request.pool));
  OK(pagequilt_trim(gpu, NULL));
  // The next custom pool drops the context of the one that has ended.
  options.drop_context = NULL;
  OK(pagequilt_pool_create(gpu, &options, &request.pool));
  CHECK(calls == 5);
}

static void close_once(void* context, const pagequilt_block_info* block) {
  (void)context, (void)block;
  if (calls++ == 0) OK(pagequilt_close(gpu));
}

static void a_listing_outlives_its_allocator(void) {
  OK(pagequilt_allocate(gpu, 1, stream, &(void*){0}));
  OK(pagequilt_visit_blocks(gpu, close_once, NULL));
  CHECK(calls > 1);
  OK(pagequilt_open("mock", NULL, &gpu));
}

static void check_still_there(void* block, void* address, uint64_t size) {
  CHECK(address == block && size == 32 * MIB);
  OK(pagequilt_write(gpu, stream, address, "x", 1));
  calls++;
}

static void the_release_hook_hears_of_a_segment_before_it_goes(void) {
  void* block;
  OK(pagequilt_allocate(gpu, 32 * MIB, stream, &block));
  OK(pagequilt_set_release_hook(gpu, check_still_there, block));
  OK(pagequilt_free(gpu, block));
  OK(pagequilt_trim(gpu, NULL));
  CHECK(calls == 1 && stats_of(gpu).reserved_bytes.all.current == 0);
}

static void ask_for_what_is_leaving(void* pool, void* address, uint64_t size) {
  FAILS(pagequilt_allocate(gpu, size, stream, &address), OUT_OF_MEMORY, "out of memory");
  pagequilt_capture capture;
  FAILS(pagequilt_capture_begin(gpu, *(pagequilt_pool*)pool, &capture), IN_CALLBACK, "");
  FAILS(pagequilt_capture_declare(gpu, &capture), IN_CALLBACK, "");
  calls++;
}

static void a_release_hook_does_not_wait_for_its_own_segment(void) {
  void* block;
  pagequilt_pool pool;
  OK(pagequilt_pool_create(gpu, NULL, &pool));
  OK(pagequilt_allocate(gpu, 40 * MIB, stream, &block));
  OK(pagequilt_set_release_hook(gpu, ask_for_what_is_leaving, &pool));
  OK(pagequilt_free(gpu, block));
  OK(pagequilt_trim(gpu, NULL));
  CHECK(calls == 1);
}

int main(void) {
  void (*tests[])(void) = {
      a_hook_that_allocates_on_a_full_device_gets_an_error,
      no_callback_can_close_its_allocator,
      a_listing_outlives_its_allocator,
      the_release_hook_hears_of_a_segment_before_it_goes,
      a_release_hook_does_not_wait_for_its_own_segment,
  };
  size_t count = sizeof tests / sizeof *tests;
  for (size_t i = 0; i < count; i++) {
    calls = 0;
    OK(pagequilt_open("mock", "limit:64MiB,expandable_segments:False", &gpu));
    OK(pagequilt_stream_create(gpu, &stream));
    tests[i]();
    OK(pagequilt_close(gpu));
  }
  printf("%zu tests of callbacks passed\n", count);
}
