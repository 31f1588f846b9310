#!/bin/bash
# All Python passes ruff, and the source mypy. The package passes the tests that need no PyTorch.
set -euo pipefail
source .ci/python-tools.sh
pip install ruff==0.17.8 mypy==2.5.0 pytest types-setuptools

ruff check --quiet
ruff format --quiet --diff
mypy
mypy --python-version 3.11 scripts

install_package
pytest --quiet -p no:cacheprovider host/python
