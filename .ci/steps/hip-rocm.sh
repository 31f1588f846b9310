#!/bin/bash
# The HIP HAL against AMD's own library with no GPU, loaded and then linked: every symbol resolves,
# the error says that there is no device, and the kernels compile for AMD GPUs.
set -euo pipefail
export ROCM_PATH=$PWD/.tools/rocm
[ -e "$ROCM_PATH/lib/libamdhip64.so" ] ||
  micromamba create --quiet -y -p "$ROCM_PATH" -c conda-forge hip-runtime-amd=6.3.3

cargo test --quiet -p pagequilt-hal-hip --lib --tests -- --ignored

# hip-sys's build script wants headers, which this package lacks, so these settings replace it.
target=target.$(rustc --print host-tuple)
rocm=(
  --config "$target.amdhip64.rustc-link-lib=['dylib=amdhip64']"
  --config "$target.amdhip64.rustc-link-search=['native=$ROCM_PATH/lib']"
  --config "$target.runner=['env', 'LD_LIBRARY_PATH=$ROCM_PATH/lib']")
linked=(-p pagequilt-hal-hip --features link "${rocm[@]}")
cargo clippy --quiet "${linked[@]}" -- -D warnings
cargo test --quiet "${linked[@]}" --lib --tests -- --ignored
cargo check --quiet -p pagequilt-c -p pagequilt-cli --features hip-link "${rocm[@]}"
