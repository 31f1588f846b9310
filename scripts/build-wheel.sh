#!/bin/bash
# Usage: scripts/build-wheel.sh FOLDER
# Makes the Python package's source archive, and from that a wheel for glibc 2.28, which is what
# PyTorch's wheels need. Needs cargo, micromamba and PyPI's `build`.
set -euo pipefail
out=$(realpath -m "${1:?usage: scripts/build-wheel.sh FOLDER}")
cd "$(dirname "$0")/.."

machine=$(uname -m)
subdir=linux-${machine/x86_64/64}
toolchain=$PWD/.tools/glibc-2.28
linker=$toolchain/bin/$machine-conda-linux-gnu-gcc
[ -x "$linker" ] ||
  micromamba create --quiet -y -p "$toolchain" -c conda-forge "gcc_impl_$subdir" "sysroot_$subdir=2.28"
# These would write the toolchain's folder into the library's search path.
rm -f "$toolchain"/lib/gcc/*/*/specs

RUSTFLAGS="-C linker=$linker" python -m build --outdir "$out" host/python
