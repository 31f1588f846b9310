// Where settings come from, and what a user is told of those that are ignored.
#define _POSIX_C_SOURCE 200809L
#include "check.h"

typedef struct {
  char text[4096];
} Lines;

static void add_warning(void* lines, const char* message) {
  strcat(strcat(((Lines*)lines)->text, message), "\n");
}

static void add_setting(void* lines, const char* key, const char* value) {
  add_warning(lines, strcat(strcat(strcat((char[128]){" "}, key), ":"), value));
}

static bool in_force(pagequilt_allocator allocator, const char* setting) {
  Lines settings = {""};
  OK(pagequilt_visit_settings(allocator, add_setting, &settings));
  return strstr(settings.text, strcat(strcat(strcat((char[128]){""}, " "), setting), "\n"));
}

static Lines warnings;

static pagequilt_allocator open_over(const char* defaults, const char* settings) {
  pagequilt_open_options options = {.struct_size = sizeof options,
                                    .defaults = defaults,
                                    .settings = settings,
                                    .warn = add_warning,
                                    .context = &warnings};
  pagequilt_allocator allocator;
  warnings = (Lines){""};
  OK(pagequilt_open_with("mock", &options, &allocator));
  return allocator;
}

static void the_environment_lies_between_defaults_and_settings(void) {
  setenv("PAGEQUILT_CONF", "slack:2%,quantum:64", 1);
  pagequilt_allocator gpu = open_over("cross_stream:all_finished,slack:5%", "quantum:32");
  CHECK(in_force(gpu, "cross_stream:all_finished") && in_force(gpu, "slack:2%"));
  CHECK(in_force(gpu, "quantum:32") && !*warnings.text);
  OK(pagequilt_close(gpu));
}

static void settings_resolve_with_no_device(void) {
  setenv("PYTORCH_ALLOC_CONF", "expandable_segments:False", 1);
  pagequilt_open_options options = {.struct_size = sizeof options,
                                    .pytorch_settings = "max_split_size_mb:64MB"};
  Lines settings = {""};
  OK(pagequilt_resolve_settings(&options, add_setting, &settings));
  CHECK(strstr(settings.text, " expandable_segments:False\n"));
  CHECK(strstr(settings.text, " max_split_size_mb:64\n"));
  FAILS(pagequilt_resolve_settings(NULL, NULL, NULL), INVALID_ARGUMENT, "`visit` is null");
}

static void pytorchs_variable_is_read_as_pytorch_reads_it(void) {
  setenv("PYTORCH_CUDA_ALLOC_CONF", "next_years_key:[a:1,b:2],max_split_size_mb:512MB", 1);
  pagequilt_allocator gpu = open_over(NULL, NULL);
  CHECK(in_force(gpu, "max_split_size_mb:512"));
  CHECK(strstr(warnings.text, "PYTORCH_CUDA_ALLOC_CONF") && strstr(warnings.text, "next_years_key"));
  FAILS(pagequilt_reconfigure(gpu, "max_split_size_mb:128.0"), INVALID_ARGUMENT, "whole number");
  OK(pagequilt_reconfigure_as_pytorch(gpu, "max_split_size_mb:128.0,next_years_key:1"));
  CHECK(in_force(gpu, "max_split_size_mb:128"));
  OK(pagequilt_close(gpu));
}

static void our_own_variable_stays_strict(void) {
  pagequilt_allocator gpu;
  setenv("PAGEQUILT_CONF", "max_split_size_mb:512MB", 1);
  FAILS(pagequilt_open("mock", NULL, &gpu), INVALID_ARGUMENT, "PAGEQUILT_CONF: `max_split_size_mb`");
  setenv("PAGEQUILT_CONF", "next_years_key:1", 1);
  FAILS(pagequilt_open("mock", NULL, &gpu), INVALID_ARGUMENT, "unknown key");
}

static void a_hidden_cap_is_named_and_what_changes_nothing_is_not(void) {
  setenv("PAGEQUILT_CONF", "slack:2%", 1);
  setenv("PYTORCH_HIP_ALLOC_CONF", "expandable_segments:True,per_process_memory_fraction:0.5", 1);
  pagequilt_allocator gpu = open_over(NULL, NULL);
  CHECK(strstr(warnings.text, "`per_process_memory_fraction:0.5` in PYTORCH_HIP_ALLOC_CONF"));
  CHECK(in_force(gpu, "limit:100%") && !strstr(warnings.text, "expandable"));
  OK(pagequilt_close(gpu));
  setenv("PAGEQUILT_CONF", "limit:50%", 1);
  OK(pagequilt_close(open_over(NULL, NULL)));
  CHECK(!*warnings.text);
}

static void a_full_table_names_the_setting_that_makes_room(void) {
  pagequilt_allocator small = open_over(NULL, "capacity_pools:1");
  pagequilt_allocator larger = open_over(NULL, "capacity_pools:2");
  pagequilt_pool pool;
  FAILS(pagequilt_pool_create(small, NULL, &pool), TABLE_FULL, "capacity_pools");
  OK(pagequilt_pool_create(larger, NULL, &pool));
  OK(pagequilt_close(small));
  OK(pagequilt_close(larger));
}

int main(void) {
  void (*tests[])(void) = {
      the_environment_lies_between_defaults_and_settings,
      settings_resolve_with_no_device,
      pytorchs_variable_is_read_as_pytorch_reads_it,
      our_own_variable_stays_strict,
      a_hidden_cap_is_named_and_what_changes_nothing_is_not,
      a_full_table_names_the_setting_that_makes_room,
  };
  size_t count = sizeof tests / sizeof *tests;
  for (size_t i = 0; i < count; i++) {
    unsetenv("PAGEQUILT_CONF"), unsetenv("PYTORCH_ALLOC_CONF");
    unsetenv("PYTORCH_CUDA_ALLOC_CONF"), unsetenv("PYTORCH_HIP_ALLOC_CONF");
    tests[i]();
  }
  printf("%zu tests of the settings passed\n", count);
}
