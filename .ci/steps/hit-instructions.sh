#!/bin/bash
# Keeps the hit from creeping: counts the instructions of a warm call, the benchmark's loop included.
set -euo pipefail
command -v valgrind > /dev/null || { apt-get update -qq && apt-get install -y -qq valgrind; } > /dev/null
cargo build --quiet --release -p pagequilt-bench

# Prints the calls made and the instructions run.
count() {
  valgrind --tool=callgrind --callgrind-out-file=/dev/null \
    target/release/pagequilt-bench hits "traces/$1.csv.gz" "$2" --device mock 2>&1 |
    sed -n 's/^calls=\([0-9]*\).*/\1/p; s/.*Collected : //p' | xargs
}

# The difference between a long run and a short one leaves out reading the trace and the misses.
for budget in graph_net:285 llm_decode:198; do
  trace=${budget%:*} most=${budget#*:}
  read -r few_calls few_instructions <<< "$(count "$trace" 3)"
  read -r calls instructions <<< "$(count "$trace" 9)"
  each=$(((instructions - few_instructions) / (calls - few_calls)))
  echo "$trace: $each instructions a call, of at most $most"
  # One test a line: `set -e` lets the left side of `&&` fail.
  [ "$each" -gt 0 ]
  [ "$each" -le "$most" ]
done
