"""Runs a Python program, and each Python that it starts, with pagequilt under PyTorch and CuPy."""

import builtins
import importlib.util
import os
import pkgutil
import runpy
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from pagequilt import __version__
from pagequilt._library import PACKAGE

_USAGE = f"""usage: python -m pagequilt SCRIPT [ARGUMENT ...]
       python -m pagequilt -m MODULE [ARGUMENT ...]
       python -m pagequilt -c CODE [ARGUMENT ...]
       python -m pagequilt --doctor [CHECK ...]

{__doc__}
Settings come from PAGEQUILT_CONF. PAGEQUILT_ENABLE=1 does the same for an unchanged command.
--doctor says what it finds on this machine, and tries pagequilt on its GPU."""

_ELSEWHERE = (
    ". `pagequilt {}` is a separate program, from `cargo install --locked --path host/cli` in the "
    "repository. This package's own check is `python -m pagequilt --doctor`"
)


def _arm() -> None:
    """Reaches this process, and through the environment all that it starts."""
    os.environ["PAGEQUILT_ENABLE"] = "1"
    children, inherited = str(PACKAGE / "_children"), os.environ.get("PYTHONPATH")
    others = inherited.split(os.pathsep) if inherited else []
    if others[:1] != [children]:
        os.environ["PYTHONPATH"] = os.pathsep.join([children, *others])
    # Only now, since it reads the variable as it is imported.
    import _pagequilt_startup

    _pagequilt_startup.arm()


def _new_main() -> ModuleType:
    """The program's `__main__`, for good.

    runpy's public functions take theirs away after the program's last line, and its threads and
    exit handlers could then pickle none of its classes.
    """
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    # A spawned child's name for it, which multiprocessing may already have given to this module.
    sys.modules["__mp_main__"] = main
    return main


def _run_module(name: str, *, sets_argv: bool) -> None:
    """Calls what the interpreter itself calls for `-m`."""
    _new_main()
    private: Any = runpy
    private._run_module_as_main(name, sets_argv)


def _run_code(text: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = ""
    exec(compile(text, "<string>", "exec", dont_inherit=True), vars(_new_main()))


def _run_script(path: Path) -> None:
    """Runs source or bytecode, or the `__main__.py` in a folder or a zip file."""
    is_archive = pkgutil.get_importer(str(path)) is not None
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(path if is_archive else path.resolve().parent)
    elif is_archive:
        sys.path.insert(0, str(path))
    if is_archive:
        _run_module("__main__", sets_argv=False)
        return
    with path.open("rb") as file:
        code = pkgutil.read_code(file) if path.suffix == ".pyc" else None
        code = code or compile(file.read(), path, "exec", dont_inherit=True)
    main = _new_main()
    main.__file__ = str(path)
    exec(code, vars(main))


def _main(arguments: list[str]) -> None:
    """Takes the command line after `-m pagequilt`."""
    match arguments:
        case ["-h" | "--help"]:
            print(_USAGE)
        case ["--version"]:
            print(f"pagequilt {__version__}")
        case ["--doctor", *checks]:
            from pagequilt._doctor import examine

            sys.exit(examine(checks))
        case ["-c", text, *rest]:
            sys.argv = ["-c", *rest]
            _arm()
            _run_code(text)
        case ["-m", module, *_]:
            if not importlib.util.find_spec(module.partition(".")[0]):
                sys.exit(f"pagequilt: there is no module {module}")
            sys.argv = arguments[1:]
            _arm()
            _run_module(module, sets_argv=True)
        case [script, *_] if not script.startswith("-"):
            if not Path(script).exists():
                is_command = script in ("replay", "compare", "doctor")
                hint = _ELSEWHERE.format(script) if is_command else ""
                sys.exit(f"pagequilt: there is no script {script}{hint}")
            sys.argv = arguments
            _arm()
            _run_script(Path(script).absolute())
        case _:
            print(_USAGE, file=sys.stderr)
            sys.exit(2)


if __name__ == "__main__":
    _main(sys.argv[1:])
