# For the steps that test the Python package: puts a virtual environment with uv first on the PATH.
tools=$PWD/.tools/python
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1 UV_NO_CACHE=1
[ -d "$tools/venv" ] || python3 -m venv "$tools/venv"
export PATH=$tools/venv/bin:$PATH
pip install uv

# Installs the package, with a debug build of the library, for the first `python` on the PATH.
install_package() {
  PAGEQUILT_PROFILE=dev uv pip install --quiet --python "$(command -v python)" --reinstall host/python
}

# Prints the releases of PyTorch from one constant of the installed package's _releases.py to another.
releases() {
  python -c "from pagequilt._releases import *
print(*(f'2.{minor}' for minor in range($1[1], $2[1] + 1)))"
}
