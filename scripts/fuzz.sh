#!/bin/bash
# Usage: scripts/fuzz.sh SECONDS [TARGET...]
# Fuzzes each target for that long, starting from fuzz/corpus. New inputs go to fuzz/target/corpus,
# and failing ones to fuzz/artifacts. SEED fixes the mutations, and RUNS caps the inputs tried.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=${1:?how many seconds?}
shift
export PATH=$PATH:$PWD/.tools/cargo-fuzz/bin
command -v cargo-fuzz >/dev/null ||
  cargo install --quiet --locked --debug --root .tools/cargo-fuzz cargo-fuzz@0.13.2

# The code has no use for a sanitizer, which would need a nightly compiler. Tracing comparisons
# makes the programs several times slower.
options=(--sanitizer none --no-trace-compares --codegen-units 16)

# With this much coverage, the entropic schedule's own sums would take half the time.
fuzz() {
  mkdir -p "fuzz/target/corpus/$1"
  cargo fuzz run "${options[@]}" "$1" {fuzz/target,fuzz}/corpus/"$1" -- \
    -max_total_time="$seconds" -max_len=2048 -len_control=0 -timeout=60 -verbosity=0 \
    -entropic=0 -seed="${SEED:-0}" -runs="${RUNS:--1}" -print_funcs=0 -print_final_stats=1
}

# Both HALs, each over the stand-in driver.
fuzz_hals() {
  local drivers=$PWD/fuzz/target/stand-in
  cargo build --quiet -p pagequilt-stand-in
  for library in libcuda.so libamdhip64.so; do
    install -D "${CARGO_TARGET_DIR:-target}/debug/libpagequilt_stand_in.so" "$drivers/lib/$library"
  done
  for release in cuda 7.14; do
    PAGEQUILT_STAND_IN=$release ROCM_PATH=$drivers LD_LIBRARY_PATH=$drivers/lib fuzz hals
  done
}

# The C interface would read it.
unset PAGEQUILT_CONF
for target in ${*:-$(cargo fuzz list)}; do
  if [ "$target" = hals ]; then fuzz_hals; else fuzz "$target"; fi
done
