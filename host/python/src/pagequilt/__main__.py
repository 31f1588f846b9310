"""Runs a Python program with pagequilt under PyTorch and CuPy."""

import runpy
import sys
from pathlib import Path

from pagequilt import __version__
from pagequilt._launch import arm

_USAGE = f"""usage: python -m pagequilt SCRIPT [ARGUMENT ...]
       python -m pagequilt -m MODULE [ARGUMENT ...]

{__doc__} Settings come from PAGEQUILT_CONF."""


def main(arguments: list[str]) -> None:
    """Takes the command line after `-m pagequilt`."""
    match arguments:
        case ["-h" | "--help"]:
            print(_USAGE)
        case ["--version"]:
            print(f"pagequilt {__version__}")
        case ["-m", module, *_]:
            sys.argv = arguments[1:]
            arm()
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if not script.startswith("-"):
            if not Path(script).exists():
                sys.exit(f"pagequilt: there is no script {script}")
            sys.argv = arguments
            if not getattr(sys.flags, "safe_path", False):
                sys.path[0] = str(Path(script).resolve().parent)
            arm()
            runpy.run_path(script, run_name="__main__")
        case _:
            print(_USAGE, file=sys.stderr)
            sys.exit(2)


if __name__ == "__main__":
    main(sys.argv[1:])
