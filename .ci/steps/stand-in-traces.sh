#!/bin/bash
# The traces go through the real HALs into the stand-in driver, with every block checked. A failed
# check or a violation that the mock sees makes the command fail.
set -euo pipefail
cargo build --quiet -p pagequilt-cli -p pagequilt-stand-in
built=${CARGO_TARGET_DIR:-target}/debug
root=$PWD/.tools/stand-in
mkdir -p "$root/lib"
cp "$built/libpagequilt_stand_in.so" "$root/lib/libamdhip64.so"
cp "$built/libpagequilt_stand_in.so" "$root/lib/libcuda.so"

replay() {
  local release=$1 device=$2 trace=$3 conf=${4:-}
  echo "$trace on $device ($release) $conf"
  PAGEQUILT_STAND_IN=$release ROCM_PATH=$root LD_LIBRARY_PATH=$root/lib \
    "$built/pagequilt" replay "$trace" --device "$device" --conf "$conf" --verify > /dev/null
}
export -f replay
export built root

{
  for release in 6.2 7.0 7.2 7.14; do
    printf "$release hip %s\n" traces/*.csv.gz
  done
  echo "consumer hip traces/prefetch_overlap.csv.gz"
  echo "gfx1201 hip traces/prefetch_overlap.csv.gz"
  echo "7.14 hip traces/prefetch_overlap.csv.gz cross_stream:all_finished"
  echo "wsl cuda traces/prefetch_overlap.csv.gz cross_stream:all_finished,exportable:auto"
  echo "7.0 hip traces/prefetch_overlap.csv.gz backend:hipMallocAsync"
  echo "cuda cuda traces/prefetch_overlap.csv.gz"
  echo "cuda cuda traces/prefetch_overlap.csv.gz backend:cudaMallocAsync"
} | xargs -L 1 -P "$(nproc)" bash -c 'replay "$@"' replay
