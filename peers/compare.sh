#!/bin/bash
# Times pagequilt beside PyTorch's allocators, on a machine with a GPU, nvcc and PyTorch.
# usage: peers/compare.sh PATH_TO_PAGEQUILT_BENCH [TRACE_FOLDER]
set -euo pipefail
here=$(dirname "$0")
bench=${1:?the pagequilt-bench binary}
traces=${2:-$here/../traces}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

bash "$here/build.sh" "$work" replay_torch threads_torch
for trace in "$traces"/*.csv.gz; do
  echo "== $(basename "$trace" .csv.gz)"
  gzip -dc "$trace" > "$work/trace.csv"
  for conf in expandable_segments:False expandable_segments:True backend:cudaMallocAsync; do
    echo "$conf $(PYTORCH_ALLOC_CONF=$conf "$work/replay_torch" "$work/trace.csv")"
  done
  echo "pagequilt $("$bench" speed "$trace" --device cuda)"
done
echo "== threads: PyTorch"
"$work/threads_torch"
echo "== threads: pagequilt"
"$bench" threads --device cuda
echo "== threads on two cores: pagequilt"
taskset -c "$(taskset -cp $$ | grep -oE '[0-9]+' | sed -n 2p | awk '{print $1 "," $1 + 1}')" "$bench" threads --device cuda
echo "== a hit beside a miss"
"$bench" latency --device cuda
