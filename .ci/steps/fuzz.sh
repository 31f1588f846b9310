#!/bin/bash
# Each fuzz target builds, and runs briefly. Seeded, so that a commit passes or fails every time.
set -euo pipefail
cargo fmt --check --manifest-path fuzz/Cargo.toml
cargo clippy --quiet --manifest-path fuzz/Cargo.toml --all-targets -- -D warnings
SEED=1 RUNS=500 scripts/fuzz.sh 30
