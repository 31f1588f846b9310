// Pages that are exported, imported, leased and numbered.
#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <unistd.h>

#include "check.h"

static pagequilt_allocator gpu;
static pagequilt_stream stream;

static char* allocate(uint64_t size) {
  void* block;
  OK(pagequilt_allocate(gpu, size, stream, &block));
  return block;
}

static int lowest_free_descriptor(void) {
  int descriptor = dup(0);
  close(descriptor);
  return descriptor;
}

static void imported_pages_show_the_blocks_bytes(void) {
  char *block = allocate(4 * MIB), seen[4];
  OK(pagequilt_write(gpu, stream, block + 2 * MIB - 2, "page", 4));
  pagequilt_exported_page first = {.struct_size = sizeof first}, second = first;
  OK(pagequilt_export_page_at(gpu, block + 1, &first));
  OK(pagequilt_export_page_at(gpu, block + first.size, &second));
  CHECK(first.start == block && first.size == 2 * MIB && second.start == block + 2 * MIB);
  CHECK(fcntl(first.descriptor, F_GETFD) == FD_CLOEXEC);

  void* mapped;
  int descriptors[] = {first.descriptor, second.descriptor};
  OK(pagequilt_import_pages(gpu, descriptors, 2, first.size, &mapped));
  CHECK(close(first.descriptor) == 0 && close(second.descriptor) == 0);
  OK(pagequilt_read(gpu, stream, seen, (char*)mapped + 2 * MIB - 2, 4));
  CHECK(memcmp(seen, "page", 4) == 0 && mapped != block);

  pagequilt_capture capture;
  OK(pagequilt_capture_declare(gpu, &capture));
  FAILS(pagequilt_import_release(gpu, mapped), CAPTURING, "capture");
  OK(pagequilt_capture_end(gpu, capture));
  OK(pagequilt_import_release(gpu, mapped));
  FAILS(pagequilt_import_release(gpu, mapped), INVALID_ADDRESS, "no pages");
}

static void a_failed_export_or_import_leaves_nothing(void) {
  char* block = allocate(MIB);
  int unused = lowest_free_descriptor();
  pagequilt_exported_page page = {0};
  FAILS(pagequilt_export_page_at(gpu, block, &page), INVALID_ARGUMENT, "struct_size");
  CHECK(lowest_free_descriptor() == unused);
  page.struct_size = sizeof page;
  FAILS(pagequilt_export_page_at(gpu, block + MIB, &page), INVALID_ADDRESS, "no block");
  OK(pagequilt_export_page_at(gpu, block, &page));

  void* mapped;
  int descriptors[] = {page.descriptor, -1};
  CHECK(pagequilt_import_pages(gpu, descriptors, 2, page.size, &mapped) != PAGEQUILT_OK);
  FAILS(pagequilt_import_pages(gpu, descriptors, 0, page.size, &mapped), INVALID_ARGUMENT, "");
  FAILS(pagequilt_import_pages(gpu, descriptors, 1, 0, &mapped), INVALID_ARGUMENT, "");
  // The table has room for one import.
  OK(pagequilt_import_pages(gpu, descriptors, 1, page.size, &mapped));
  close(page.descriptor);
}

static void pages_that_are_not_exportable_name_the_setting(void) {
  OK(pagequilt_close(gpu));
  OK(pagequilt_open("mock", NULL, &gpu));
  OK(pagequilt_stream_create(gpu, &stream));
  pagequilt_exported_page page = {.struct_size = sizeof page};
  FAILS(pagequilt_export_page_at(gpu, allocate(1), &page), UNSUPPORTED, "exportable");
}

static void a_leased_block_is_not_reused_until_the_lease_ends(void) {
  char* block = allocate(MIB);
  pagequilt_lease lease;
  OK(pagequilt_lease_begin(gpu, block, &lease));
  OK(pagequilt_free(gpu, block));
  OK(pagequilt_trim(gpu, NULL));
  CHECK(stats_of(gpu).pending_bytes == MIB);
  OK(pagequilt_lease_end(gpu, lease));
  FAILS(pagequilt_lease_end(gpu, lease), INVALID_HANDLE, "lease");
  OK(pagequilt_trim(gpu, NULL));
  CHECK(stats_of(gpu).reserved_bytes.all.current == 0);
}

static void segments_are_numbered_in_order_of_creation(void) {
  pagequilt_pool_options options = {.struct_size = sizeof options,
                                    .backing = PAGEQUILT_BACKING_PLAIN};
  pagequilt_request request = {.struct_size = sizeof request, .size = 32 * MIB, .stream = stream};
  OK(pagequilt_pool_create(gpu, &options, &request.pool));
  for (uint64_t serial = 1; serial <= 3; serial++) {
    void* block;
    pagequilt_block_info info = {.struct_size = sizeof info};
    OK(pagequilt_allocate_with(gpu, &request, &block));
    OK(pagequilt_lookup(gpu, block, &info));
    CHECK(info.region_serial == serial);
  }
}

int main(void) {
  void (*tests[])(void) = {
      imported_pages_show_the_blocks_bytes,
      a_failed_export_or_import_leaves_nothing,
      pages_that_are_not_exportable_name_the_setting,
      a_leased_block_is_not_reused_until_the_lease_ends,
      segments_are_numbered_in_order_of_creation,
  };
  size_t count = sizeof tests / sizeof *tests;
  for (size_t i = 0; i < count; i++) {
    OK(pagequilt_open("mock", "exportable:True,capacity_imports:1", &gpu));
    OK(pagequilt_stream_create(gpu, &stream));
    tests[i]();
    OK(pagequilt_close(gpu));
  }
  printf("%zu tests of pages passed\n", count);
}
