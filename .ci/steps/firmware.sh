#!/bin/bash
# The firmware example: its logic on the host, then the whole program on an emulated Cortex-M4.
set -euo pipefail
rust=$PWD/.tools/rust
[ -e "$rust/lib/rustlib/src" ] ||
  micromamba create --quiet -y -p "$rust" -c conda-forge rust=1.95.0 rust-src=1.95.0
command -v qemu-system-arm >/dev/null || {
  apt-get update -qq
  apt-get install -qq -y --no-install-recommends qemu-system-arm >/dev/null
}

cd embedded
cargo clippy --quiet --locked -p pagequilt-firmware --all-targets -- -D warnings
cargo test --quiet --locked -p pagequilt-firmware

# This toolchain has the source of `core`, so the target needs no prebuilt copy of it.
export PATH=$rust/bin:$PATH RUSTC_BOOTSTRAP=1 CARGO_TARGET_DIR=target/board
board=(--quiet --locked --release -p pagequilt-firmware --features board
  -Zbuild-std=core --target thumbv7em-none-eabihf)
cargo clippy "${board[@]}" -- -D warnings
cargo build "${board[@]}"
timeout 60 qemu-system-arm -machine mps2-an386 -display none -nic none -icount shift=3 -semihosting \
  -kernel "$CARGO_TARGET_DIR/thumbv7em-none-eabihf/release/firmware"
