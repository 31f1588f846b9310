// Two processes sum their buffers through symmetric memory, and check every word.
// usage: all_reduce [--threads] [DEVICE [SECOND_DEVICE]]
//
// A real kernel would read the buffers through `buffer_table`. So that this builds with no toolkit,
// each rank copies them to the host and adds there. It needs a GPU, since two mock devices share
// no pages. With `--threads` the ranks are threads, and each needs a GPU of its own.
#define _POSIX_C_SOURCE 200809L
#include <pagequilt.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS = 2, WORDS = 1 << 16, ROUNDS = 5, TIMEOUT_MS = 15000 };

#define TRY(call)                                                 \
  do {                                                            \
    if ((call) != PAGEQUILT_OK) {                                 \
      fprintf(stderr, "%s: %s\n", #call, pagequilt_last_error()); \
      exit(1);                                                    \
    }                                                             \
  } while (0)

struct rank {
  uint32_t number;
  const char *device, *folder;
  uint32_t words[WORDS], sums[WORDS];
};

// Differs by rank, round and place, so that a stale or misplaced word spoils the sum.
static uint32_t input(uint32_t rank, uint32_t round, uint32_t index) {
  return (index + 1 + (round << 20) + (rank << 26)) * 0x9e3779b9u;
}

static void check_sums(const struct rank* self, uint32_t round) {
  for (uint32_t index = 0; index < WORDS; index++) {
    uint32_t expected = 0;
    for (uint32_t rank = 0; rank < RANKS; rank++) expected += input(rank, round, index);
    if (self->sums[index] != expected) {
      fprintf(stderr, "rank %u, round %u: word %u is wrong\n", self->number, round, index);
      exit(1);
    }
  }
}

static void* run(void* argument) {
  struct rank* self = argument;
  pagequilt_allocator gpu;
  pagequilt_stream stream;
  pagequilt_group group;
  pagequilt_symmetric memory;
  TRY(pagequilt_open(self->device, NULL, &gpu));
  TRY(pagequilt_stream_create(gpu, &stream));
  TRY(pagequilt_group_meet(gpu, self->folder, self->number, RANKS, TIMEOUT_MS, &group));
  TRY(pagequilt_symmetric_allocate(gpu, group, sizeof self->words, stream, &memory));
  pagequilt_symmetric_info parts[RANKS];
  for (uint32_t rank = 0; rank < RANKS; rank++) {
    parts[rank] = (pagequilt_symmetric_info){.struct_size = sizeof *parts};
    TRY(pagequilt_symmetric_get_info(gpu, memory, rank, &parts[rank]));
  }

  for (uint32_t round = 0; round < ROUNDS; round++) {
    for (uint32_t at = 0; at < WORDS; at++) self->words[at] = input(self->number, round, at);
    TRY(pagequilt_write(gpu, stream, parts[self->number].buffer, self->words, sizeof self->words));
    TRY(pagequilt_symmetric_barrier(gpu, memory, stream, 0, TIMEOUT_MS));
    memset(self->sums, 0, sizeof self->sums);
    for (uint32_t rank = 0; rank < RANKS; rank++) {
      TRY(pagequilt_read(gpu, stream, self->words, parts[rank].buffer, sizeof self->words));
      for (uint32_t at = 0; at < WORDS; at++) self->sums[at] += self->words[at];
    }
    // No rank may write the next round's values while another still reads these.
    TRY(pagequilt_symmetric_barrier(gpu, memory, stream, 0, TIMEOUT_MS));
    TRY(pagequilt_symmetric_finish(gpu, memory, stream));
    check_sums(self, round);
  }

  TRY(pagequilt_group_all_gather(gpu, group, NULL, 0, NULL));
  TRY(pagequilt_close(gpu));
  printf("rank %u on %s: %d sums of %d words are right\n", self->number, self->device, ROUNDS,
         WORDS);
  return NULL;
}

// Both return whether the second rank started and ended well.
static bool in_threads(struct rank* ranks) {
  pthread_t second;
  if (pthread_create(&second, NULL, run, &ranks[1]) != 0) return false;
  run(&ranks[0]);
  return pthread_join(second, NULL) == 0;
}

// A driver cannot be used across a fork, so this comes before either rank opens it.
static bool in_processes(struct rank* ranks) {
  const pid_t second = fork();
  if (second < 0) return false;
  run(&ranks[second == 0]);
  if (second == 0) exit(0);
  int status;
  return waitpid(second, &status, 0) == second && status == 0;
}

int main(int argc, char** argv) {
  const bool threads = argc > 1 && strcmp(argv[1], "--threads") == 0;
  const int first = threads ? 2 : 1;
  char folder[] = "/tmp/all-reduce-XXXXXX";
  if (!mkdtemp(folder)) return perror(folder), 1;
  static struct rank ranks[RANKS];
  const char* device = "cuda";
  for (int rank = 0; rank < RANKS; rank++) {
    if (first + rank < argc) device = argv[first + rank];
    ranks[rank].number = rank;
    ranks[rank].device = device;
    ranks[rank].folder = folder;
  }
  const bool succeeded = threads ? in_threads(ranks) : in_processes(ranks);
  rmdir(folder);
  return !succeeded;
}
