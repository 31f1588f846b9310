// A child that is forked while other threads hold the allocator's locks.
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static pagequilt_allocator gpu;
static pagequilt_stream stream;

// Ends when its stream does.
static void* churn(void* own) {
  void* block;
  for (uint64_t size = 1;; size = size * 7 % (9 * MIB + 1)) {
    if (pagequilt_allocate(gpu, size, *(pagequilt_stream*)own, &block)) return NULL;
    OK(pagequilt_free(gpu, block));
  }
}

static void as_the_child(void* block) {
  // Turns a hang into a failure.
  alarm(60);
  OK(pagequilt_free(gpu, block));
  FAILS(pagequilt_allocate(gpu, 1, stream, &block), FORKED, "fork");
  FAILS(pagequilt_trim(gpu, NULL), FORKED, "fork");
  OK(pagequilt_stream_retire(gpu, stream));
  OK(pagequilt_close(gpu));
  FAILS(pagequilt_free((pagequilt_allocator){0}, block), INVALID_HANDLE, "never opened");

  OK(pagequilt_open("mock", NULL, &gpu));
  OK(pagequilt_stream_create(gpu, &stream));
  OK(pagequilt_allocate(gpu, MIB, stream, &block));
  OK(pagequilt_free(gpu, block));
  FAILS(pagequilt_free(gpu, block), INVALID_ADDRESS, "already free");
  _exit(0);
}

int main(void) {
  pagequilt_stream own[2];
  pthread_t threads[2];
  void* block;
  OK(pagequilt_open("mock", NULL, &gpu));
  OK(pagequilt_stream_create(gpu, &stream));
  OK(pagequilt_allocate(gpu, MIB, stream, &block));
  for (int i = 0; i < 2; i++) {
    OK(pagequilt_stream_create(gpu, &own[i]));
    CHECK(pthread_create(&threads[i], NULL, churn, &own[i]) == 0);
  }
  for (int i = 0; i < 40; i++) {
    int status;
    pid_t child = fork();
    if (child == 0) as_the_child(block);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
  }
  for (int i = 0; i < 2; i++) {
    OK(pagequilt_stream_retire(gpu, own[i]));
    CHECK(pthread_join(threads[i], NULL) == 0);
  }
  OK(pagequilt_free(gpu, block));
  OK(pagequilt_close(gpu));
  puts("40 forked children freed and returned");
}
