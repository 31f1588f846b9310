#!/bin/bash
# Runs the released PyTorch tests on the stand-in runtime. The first `python` on the PATH must have
# PyTorch, pytest-xdist and today's package.
# usage: pytorch.sh [PYTEST_ARGUMENT…]
set -euo pipefail
here=$(realpath "$(dirname "$0")")
released=$("$here/export.sh")
PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH} exec "$here/../stand-in-runtime/run.sh" python -m pytest \
  --quiet -p no:cacheprovider -p left_out "$released/host/python/tests/gpu" "$@"
