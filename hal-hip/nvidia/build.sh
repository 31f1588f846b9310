#!/bin/bash
# Builds PREFIX/lib/libamdhip64.so, which runs HIP calls on an NVIDIA GPU: use it with
# ROCM_PATH=PREFIX. Needs g++, pip and apt-get, and no GPU or toolkit. Downloads go to .tools/.
set -euo pipefail
prefix=$(realpath -m "${1:?usage: build.sh PREFIX}")
here=$(dirname "$(realpath "$0")")
mkdir -p "$prefix/lib" "$here/../../.tools/hip-nvidia"
cd "$here/../../.tools/hip-nvidia"

# The back end does not compile against CUDA 13's headers.
if [ ! -d cuda ]; then
  pip install --quiet --target cuda nvidia-cuda-{runtime,nvcc,cccl,profiler-api}-cu12
fi
# Debian 13 has HIP 5.7, whose structs are laid out as ROCm 6's are; Debian 12's are not.
if [ ! -d hip ]; then
  mkdir -p apt/lists/partial
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
    "http://deb.debian.org/debian trixie main" > apt/sources.list
  apt=(apt-get -qq -o Dir::Etc::SourceList="$PWD/apt/sources.list" -o Dir::Etc::SourceParts=-
    -o Dir::State::Lists="$PWD/apt/lists" -o Dir::Cache="$PWD/apt")
  "${apt[@]}" update
  "${apt[@]}" download libamdhip64-dev
  dpkg-deb --extract libamdhip64-dev_*.deb hip
  # Make the functions external. The graph calls need no device compiler, but are hidden with those
  # that do: end that section before them, and drop the two whose CUDA 11 forms are gone.
  sed -i -E -e 's/^ *inline static (hipError_t hip)/\1/' \
    -e '/^hipError_t hipStreamBeginCapture\(/i #endif\nextern "C" {' \
    -e 's|^#endif +//__CUDACC__$|}|' \
    -e '/^hipError_t (hipGraphInstantiate|hipGraphExecUpdate)\(/,/^}/d' \
    hip/usr/include/hip/nvidia_detail/nvidia_hip_runtime_api.h
fi

# Export what pagequilt calls. The linker fails if one is missing, and drops the rest.
mapfile -t functions < <(grep -ohE '\bhip[A-Z]\w+\(|"hiprtc\w+"' \
  "$here/../src/api/functions.rs" "$here/../src/compiler.rs" | tr -d '("' | sort -u)
echo "{ global: ${functions[*]/%/;} local: *; };" > exports.map
# An empty library of the driver's name records the dependency on it.
g++ -shared -x c++ /dev/null -Wl,-soname,libcuda.so.1 -o libcuda.so
includes=(hip/usr/include cuda/nvidia/*/include)
g++ -std=c++17 -O1 -shared -fPIC -ffunction-sections -s -D__HIP_PLATFORM_NVIDIA__ \
  "${includes[@]/#/-isystem}" "$here/library.cpp" \
  -Wl,--gc-sections,--version-script=exports.map,--no-undefined-version \
  cuda/nvidia/cuda_runtime/lib/libcudart_static.a -static-libstdc++ -static-libgcc \
  -Wl,--no-as-needed libcuda.so -ldl -lpthread -lrt -o "$prefix/lib/libamdhip64.so"
echo "built $prefix/lib/libamdhip64.so"
