#!/bin/bash
# All Python passes ruff, and the source mypy. The wheel passes its tests on the mock, and its C++
# backend compiles and links against PyTorch, of which only the headers and two libraries are kept.
set -euo pipefail
tools=$PWD/.tools/python
[ -d "$tools/venv" ] || python3 -m venv "$tools/venv"
export PATH=$tools/venv/bin:$PATH
pip install --quiet --disable-pip-version-check ruff==0.17.8 mypy==2.5.0 pytest types-setuptools

ruff check --quiet
ruff format --quiet --diff
mypy
mypy --python-version 3.11 scripts

PAGEQUILT_PROFILE=dev pip install --quiet --disable-pip-version-check --force-reinstall host/python
pytest --quiet -p no:cacheprovider host/python

if [ ! -d "$tools/site" ]; then
  pip download --quiet --disable-pip-version-check --no-deps --dest "$tools/wheels" \
    torch==2.11.0 'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-crt==13.0.*'
  python - "$tools" <<'END'
import pathlib, sys, zipfile
tools = pathlib.Path(sys.argv[1])
wanted = ("torch/include/c10/", "torch/include/torch/headeronly/", "torch/lib/libc10", "nvidia/")
for wheel in map(zipfile.ZipFile, tools.glob("wheels/*.whl")):
    wheel.extractall(tools / "site", [name for name in wheel.namelist() if name.startswith(wanted)])
END
  rm -r "$tools/wheels"
fi
cat > "$tools/site/torch/__init__.py" <<'END'
from types import SimpleNamespace
__version__, version = "2.11.0", SimpleNamespace(cuda="13.0", git_version="")
compiled_with_cxx11_abi = lambda: True
END
strict="-Wall -Wextra -Werror -Wl,--no-undefined,--no-as-needed"
CXX="c++ $strict $tools/site/nvidia/cu13/lib/libcudart.so.13" PYTHONPATH=$tools/site \
  PAGEQUILT_CACHE_DIR=$tools/cache \
  python -c "import torch, pagequilt._compile as c; print('compiled', c.backend_path(torch).name)"
