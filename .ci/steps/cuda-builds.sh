#!/bin/bash
# The CUDA HAL and the runtime build for the oldest and newest CUDA versions claimed, and under
# cudarc's dynamic-linking feature, as candle sets it. The HAL's kernels assemble.
set -euo pipefail
root=$PWD
tools=$root/.tools/cuda-builds
mkdir -p "$tools"/{consumer/src,cuda/lib}

[ -d "$tools/nvcc" ] || pip install --quiet --target "$tools/nvcc" nvidia-cuda-nvcc-cu12
for gpu in sm_60 sm_90 sm_120; do
  for kernels in hal-cuda/src/kernels.ptx host/runtime/examples/all_reduce.ptx; do
    "$tools/nvcc/nvidia/cuda_nvcc/bin/ptxas" --gpu-name "$gpu" "$kernels" -o /dev/null
  done
done

# The stand-in is the driver to link and run against. Nothing calls NVRTC.
cargo build --quiet -p pagequilt-stand-in
cp "${CARGO_TARGET_DIR:-target}/debug/libpagequilt_stand_in.so" "$tools/cuda/lib/libcuda.so"
cc -shared -x c /dev/null -o "$tools/cuda/lib/libnvrtc.so"

export CARGO_TARGET_DIR=$tools/target
for version in 11040 13040; do
  CUDARC_CUDA_VERSION=$version cargo check --quiet -p pagequilt-runtime
done

cd "$tools/consumer"
cp "$root/Cargo.lock" .
cat > Cargo.toml <<END
[package]
name = "consumer"
edition = "2024"

[dependencies]
pagequilt-hal-cuda.path = "$root/hal-cuda"
pagequilt-runtime.path = "$root/host/runtime"
cudarc = { version = "0.19", default-features = false, features = ["dynamic-linking", "cuda-12030"] }

[workspace]
END
cat > src/main.rs <<'END'
fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = cudarc::driver::CudaContext::new(0)?;
    let device = pagequilt_hal_cuda::CudaDevice::from_context(context.clone())?;
    let allocator = std::sync::Arc::new(pagequilt_runtime::Allocator::builder().build(device)?);
    pagequilt_runtime::buffer::Stream::adopt(&allocator, context.new_stream()?)?.clone_htod(&[1u8])?;
    println!("linked to CUDA, and allocated on {}", allocator.device());
    Ok(())
}
END
CUDA_HOME=$tools/cuda cargo build --quiet
PAGEQUILT_STAND_IN=cuda LD_LIBRARY_PATH=$tools/cuda/lib "$CARGO_TARGET_DIR/debug/consumer"
