#!/bin/bash
# Each fuzz target builds, and runs briefly.
set -euo pipefail
cargo fmt --check --manifest-path fuzz/Cargo.toml
cargo clippy --quiet --manifest-path fuzz/Cargo.toml --all-targets -- -D warnings
scripts/fuzz.sh 5
