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
for target in ${*:-$(cargo fuzz list)}; do
  mkdir -p "fuzz/target/corpus/$target"
  cargo fuzz run "${options[@]}" "$target" {fuzz/target,fuzz}/corpus/"$target" -- \
    -max_total_time="$seconds" -max_len=2048 -len_control=0 -timeout=60 -verbosity=0 \
    -seed="${SEED:-0}" -runs="${RUNS:--1}" -print_funcs=0 -print_final_stats=1
done
