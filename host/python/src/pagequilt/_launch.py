"""Installs pagequilt when a program imports PyTorch or CuPy, and not before.

A script may set environment variables that those libraries read as they are imported.
"""

from __future__ import annotations

import importlib.util
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from pagequilt import Error, cupy, torch


class _InstallAfterImport(MetaPathFinder):
    def __init__(self, name: str, install: Callable[[], None]) -> None:
        self._name, self._install, self._searching = name, install, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self._install()

            loader.exec_module = execute_and_install
        return spec


class _Inherited:
    """Arms a spawned child process as it is unpickled there."""

    def __reduce__(self) -> tuple[Callable[[], _Inherited], tuple[()]]:
        return _arm_child, ()


def _arm_child() -> _Inherited:
    try:
        arm()
    except Error as error:
        # The child has run the script's top level by now, which may have used CUDA.
        warnings.warn(f"this child process runs without pagequilt: {error}", stacklevel=1)
    return _Inherited()


def arm() -> None:
    """Installs pagequilt under each library, now or on its import, here and in child processes."""
    for name, install in (("torch", torch.install), ("cupy", cupy.install)):
        if name in sys.modules:
            install()
        else:
            sys.meta_path.insert(0, _InstallAfterImport(name, install))
    # multiprocessing copies this dictionary to every process that it starts.
    process: Any = multiprocessing.current_process()
    process._config["pagequilt"] = _Inherited()
