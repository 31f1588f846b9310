"""`python -m pagequilt --doctor`: what this machine has, and whether pagequilt works on it."""

import ctypes
import importlib.util
import multiprocessing
import os
import platform
import shlex
import signal
import subprocess
import sys
import textwrap
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import pagequilt
from pagequilt import _toolchain

_SECONDS_A_STEP = 120
_SETTINGS = ("PAGEQUILT_", "PYTORCH_", "HSA_OVERRIDE_GFX_VERSION")


def _show(name: str, text: str) -> None:
    print(f"{name:<10}{textwrap.indent(text.strip(), ' ' * 10).lstrip()}", flush=True)


def _attempt(step: Callable[[], str | None]) -> tuple[bool, str]:
    try:
        return True, step() or "ok"
    except Exception as error:
        return False, f"{type(error).__name__}: {error}"


def _attempt_apart(step: Callable[[], str | None]) -> tuple[bool, str]:
    """In a process of its own, since a driver can crash or hang, and cannot be started afresh."""

    def answer(pipe: Connection) -> None:
        pipe.send(_attempt(step))

    here, there = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=answer, args=[there])
    child.start()
    there.close()
    try:
        if not here.poll(_SECONDS_A_STEP):
            return False, f"no answer in {_SECONDS_A_STEP} s"
        outcome: tuple[bool, str] = here.recv()
    except EOFError:
        child.join()
        status = child.exitcode or 0
        return False, f"the process ended: {signal.strsignal(-status) if status < 0 else status}"
    finally:
        child.kill()
    # The next step needs the memory. One that is stuck in the driver may never end.
    child.join(_SECONDS_A_STEP)
    return outcome


def _report(name: str, outcome: tuple[bool, str]) -> bool:
    passed, text = outcome
    _show(name, text if passed else f"FAILED. {text}")
    return passed


def _compiler() -> str:
    command = _toolchain.compiler()
    version = subprocess.check_output([*command, "--version"], errors="replace")
    return f"{shlex.join(command)}: {version.splitlines()[0]}"


def _pytorch() -> str:
    import torch

    hip, cuda = getattr(torch.version, "hip", None), torch.version.cuda
    kind = f"HIP {hip}" if hip else f"CUDA {cuda}" if cuda else "no GPU"
    return f"{torch.__version__} for {kind}, in {torch.__path__[0]}"


def _driver() -> str:
    import torch

    version = ctypes.c_int()
    if getattr(torch.version, "hip", None):
        # A search from PyTorch's library ends in the copy of HIP that it uses.
        hip = ctypes.CDLL(str(Path(torch.__path__[0]) / "lib/libc10_hip.so"))
        status = hip.hipRuntimeGetVersion(ctypes.byref(version))
        major, rest = divmod(version.value, 10_000_000)
        found, module = f"HIP {major}.{rest // 100_000}.{rest % 100_000}", "amdgpu"
    else:
        status = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
        found, module = f"CUDA {version.value // 1000}.{version.value % 1000 // 10}", "nvidia"
    if status != 0:
        raise pagequilt.Error(f"asking for its version gave error {status}")
    file = Path("/sys/module", module, "version")
    return f"{found}, {module} {file.read_text()}" if file.exists() else found


def _gpus() -> str:
    import torch

    torch.cuda.init()
    lines = []
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        kind = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        lines.append(f"{index}: {gpu.name}, {kind}, {gpu.total_memory / 2**30:.1f} GiB")
    return "\n".join(lines)


def _run_checks(names: list[str]) -> bool:
    from pagequilt._checks import CHECKS

    if unknown := [name for name in names if name not in CHECKS]:
        sys.exit(f"pagequilt: there is no check {unknown[0]}, only {', '.join(CHECKS)}")
    outcomes = [_report(name, _attempt_apart(CHECKS[name])) for name in names or CHECKS]
    return all(outcomes)


def _cupy_arrays() -> str:
    import cupy

    pagequilt.cupy.install()
    allocator, size = pagequilt.cupy.allocator(), 30 << 20
    # A memset, since a kernel would need CuPy's compiler.
    array = cupy.empty(size, cupy.uint8)
    array.data.memset_async(7, size)
    if allocator.stats()["requested_bytes.all.current"] != size or (array.get() != 7).any():
        raise AssertionError("expected an array to be counted, and to hold its contents")
    del array
    if allocator.trim() < size:
        raise AssertionError("expected its memory to go back")
    return f"{cupy.__version__}: ok"


def _examine_pytorch(checks: list[str]) -> bool:
    # Not needed if the backend is in the cache.
    _report("compiler", _attempt(_compiler))
    if not _report("PyTorch", _attempt(_pytorch)):
        return False
    _report("driver", _attempt_apart(_driver))
    has_gpu = _report("GPUs", _attempt_apart(_gpus))
    is_installed = _report("backend", _attempt(pagequilt.torch.install))
    return is_installed and has_gpu and _run_checks(checks)


def examine(checks: list[str]) -> int:
    """Prints the report, and gives the exit status. With no names, it runs every check."""
    _show("pagequilt", f"{pagequilt.__version__}, in {Path(pagequilt.__file__).parent}")
    _show("Python", f"{platform.python_version()} on {platform.platform()}")
    settings = [f"{key}={text}" for key, text in os.environ.items() if key.startswith(_SETTINGS)]
    _show("settings", "\n".join(sorted(settings)) or "none")
    # Under PAGEQUILT_ENABLE, importing a library would install pagequilt, and fail with it.
    if startup := sys.modules.get("_pagequilt_startup"):
        startup.disarm()
    if importlib.util.find_spec("torch"):
        works = _examine_pytorch(checks)
    elif checks:
        sys.exit("pagequilt: the named checks need PyTorch, which this Python does not have")
    elif importlib.util.find_spec("cupy"):
        works = _report("CuPy", _attempt_apart(_cupy_arrays))
    else:
        sys.exit("pagequilt: nothing was checked, since this Python has neither PyTorch nor CuPy")
    print("pagequilt works here." if works else "pagequilt does not work here.")
    return 0 if works else 1
