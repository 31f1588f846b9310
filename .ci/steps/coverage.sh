#!/bin/bash
# The tests and the fuzz corpus run at least 95% of the core's lines.
set -euo pipefail
tools=$PWD/.tools/coverage
llvm=$(rustc -vV | sed -n 's/^LLVM version: \([0-9]*\).*/\1/p')
[ -x "$tools/bin/cargo-llvm-cov" ] ||
  micromamba create --quiet -y -p "$tools" -c conda-forge cargo-llvm-cov "llvm-tools=$llvm"
export PATH=$PATH:$tools/bin LLVM_COV=$tools/bin/llvm-cov LLVM_PROFDATA=$tools/bin/llvm-profdata
scripts/coverage.sh "$@"
