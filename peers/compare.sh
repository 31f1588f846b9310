#!/bin/bash
# Times pagequilt beside PyTorch's allocators, on a machine with a GPU, nvcc and PyTorch.
# usage: peers/compare.sh PATH_TO_PAGEQUILT_BENCH [ROUNDS [TRACE_FOLDER]]
# The programs take turns, ROUNDS times (default 3), and each figure is the best of its rounds.
set -euo pipefail
here=$(dirname "$0")
bench=${1:?the pagequilt-bench binary}
rounds=${2:-3}
traces=${3:-$here/../traces}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Reads lines of `NAME key=value…`, and prints one a name: the highest rate, or the lowest of the rest.
best() {
  awk '{ if (!($1 in fields)) names[++count] = $1
         fields[$1] = NF
         for (i = 2; i <= NF; i++) {
           split($i, pair, "="); key[$1, i] = pair[1]; sign = pair[1] == "Mpairs_s" ? -1 : 1
           if (!(($1, i) in value) || sign * pair[2] < sign * value[$1, i]) value[$1, i] = pair[2] } }
       END { for (n = 1; n <= count; n++) {
           line = name = names[n]
           for (i = 2; i <= fields[name]; i++) line = line " " key[name, i] "=" value[name, i]
           print line } }'
}

bash "$here/build.sh" "$work" replay_torch threads_torch
for trace in "$traces"/*.csv.gz; do
  echo "== $(basename "$trace" .csv.gz)"
  gzip -dc "$trace" > "$work/trace.csv"
  for _ in $(seq "$rounds"); do
    for conf in expandable_segments:False expandable_segments:True backend:cudaMallocAsync; do
      echo "$conf $(PYTORCH_ALLOC_CONF=$conf "$work/replay_torch" "$work/trace.csv")"
    done
    echo "pagequilt $("$bench" speed "$trace" --device cuda)"
  done | best
done
echo "== threads: PyTorch"
"$work/threads_torch" | best
echo "== threads: pagequilt"
"$bench" threads --device cuda | best
echo "== threads on two cores: pagequilt"
cores=$(python -c 'import os; print(*sorted(os.sched_getaffinity(0))[:2], sep=",")')
taskset -c "$cores" "$bench" threads --device cuda | best
echo "== a hit beside a miss"
"$bench" latency --device cuda
