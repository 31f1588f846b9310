#!/bin/bash
# Against the headers and c10 libraries of each release of PyTorch, the backend compiles, links and
# passes a C++ smoke test on the stand-in. For ROCm, it compiles against the oldest and the newest.
set -euo pipefail
source .ci/python-tools.sh
install_package
for_cuda=$(releases OLDEST NEWEST)
for_rocm="$(releases OLDEST_FOR_ROCM OLDEST_FOR_ROCM)-rocm $(releases NEWEST NEWEST)-rocm"
python scripts/fetch-torch-headers.py "$tools/headers" $for_cuda $for_rocm

for release in $for_cuda; do
  PYTHONPATH=$tools/headers/$release tests/stand-in-runtime/run.sh python host/python/tests/releases/smoke.py
done
for release in $for_rocm; do
  PYTHONPATH=$tools/headers/$release python host/python/tests/releases/smoke.py
done
