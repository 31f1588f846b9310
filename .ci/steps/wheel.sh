#!/bin/bash
# The source archive builds a manylinux wheel, which auditwheel and twine accept, and which runs.
set -euo pipefail
source .ci/python-tools.sh
pip install auditwheel build twine
dist=$(mktemp -d)
trap 'rm -rf "$dist"' EXIT

CARGO_TERM_QUIET=true scripts/build-wheel.sh "$dist" > "$dist/log" 2>&1 || { cat "$dist/log"; exit 1; }
twine check --strict "$dist"/*.whl "$dist"/*.tar.gz

tag=manylinux_2_28_$(uname -m)
wheel=$(ls "$dist"/*-py3-none-"$tag".whl)
auditwheel show "$wheel" | tr '\n' ' ' | grep --only-matching "consistent with the following platform tag: \"$tag\""

uv venv --quiet --python "$tools/venv/bin/python" "$dist/venv"
uv pip install --quiet --python "$dist/venv" "$wheel" pytest
readelf --dynamic "$dist"/venv/lib/*/site-packages/pagequilt/libpagequilt.so.0 > "$dist/dynamic"
if grep -E 'RPATH|RUNPATH' "$dist/dynamic"; then
  echo "the library looks for others in a folder of the machine that built it" >&2
  exit 1
fi
"$dist/venv/bin/pytest" --quiet -p no:cacheprovider host/python/tests/test_{allocator,launching}.py
