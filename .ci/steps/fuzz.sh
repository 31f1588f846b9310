#!/bin/bash
# Each fuzz target builds, and runs briefly.
set -euo pipefail
cargo fmt --check --manifest-path fuzz/Cargo.toml
scripts/fuzz.sh 5
