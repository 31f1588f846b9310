#!/bin/bash
# The core links into a library that has neither std nor a heap.
set -euo pipefail
cd embedded
cargo fmt --check
cargo clippy --quiet --locked -p pagequilt-no-heap -- -D warnings
cargo build --quiet --locked -p pagequilt-no-heap

if refusal=$(cargo build --quiet --locked -p pagequilt-no-heap --features heap 2>&1); then
  echo "the library built with a heap in it, so it proves nothing" >&2
  exit 1
fi
grep "no global memory allocator" <<<"$refusal"
