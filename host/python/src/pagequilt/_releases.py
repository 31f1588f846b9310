"""Which releases of PyTorch the backend is for. backend/releases.h has how they differ."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path
from types import ModuleType

from pagequilt._compile import backend_path
from pagequilt._library import Error

OLDEST, NEWEST = (2, 10), (2, 16)
# Before it, ROCm's allocator has another namespace and hides behind a second one.
OLDEST_FOR_ROCM = (2, 11)

_KNOWN = "pagequilt knows PyTorch {}.{} to {}.{}".format(*OLDEST, *NEWEST)
_INSTEAD = "pagequilt.torch.pluggable() works with any release"
_SELF_CHECK_SECONDS = 300


def release_of(torch: ModuleType) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


def check_supported(torch: ModuleType) -> None:
    """Refuses what is too old or has no GPU. What is newer than we know is tried."""
    is_rocm = bool(getattr(torch.version, "hip", None))
    if release_of(torch) < OLDEST:
        raise Error(f"{_KNOWN}, not {torch.__version__}. {_INSTEAD}")
    if torch.version.cuda is None and not is_rocm:
        raise Error(
            f"pagequilt's backend needs a CUDA build or a ROCm build of PyTorch, not "
            f"{torch.__version__}"
        )
    if is_rocm and release_of(torch) < OLDEST_FOR_ROCM:
        oldest = "{}.{}".format(*OLDEST_FOR_ROCM)
        raise Error(
            f"for ROCm, pagequilt needs PyTorch {oldest} or later, not {torch.__version__}. "
            f"{_INSTEAD}"
        )


def build_backend(torch: ModuleType) -> Path:
    """The compiled backend. For a release newer than we know, it must first pass a self-check."""
    if release_of(torch) <= NEWEST:
        return backend_path(torch)
    newer = f"{_KNOWN}, and {torch.__version__} is newer"
    try:
        backend = backend_path(torch)
        outcome = _self_check_once(backend)
    except Error as error:
        raise Error(f"{newer}. It was tried, and failed. {_INSTEAD}.\n{error}") from error
    warnings.warn(f"{newer}. The backend compiled and {outcome}, so it is used", stacklevel=3)
    return backend


def _self_check_once(backend: Path) -> str:
    """Of processes that start together, one checks, and a pass is kept beside the backend."""
    passed = backend.with_suffix(".passed")
    with backend.open("rb") as lock:
        # A network file system locks only a file that is open for writing.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not passed.exists():
            if not _self_check():
                return "loaded, though there is no GPU to check it on"
            with contextlib.suppress(OSError):
                passed.touch()
    return "passed a short self-check"


def _self_check() -> bool:
    """Returns whether there was a GPU. A process of its own may crash, and may start the driver."""
    tuning = re.compile(r"PAGEQUILT_CONF|PYTORCH_\w*(ALLOC_CONF|MEMORY_CACHING)")
    environment = {name: text for name, text in os.environ.items() if not tuning.fullmatch(name)}
    environment |= {"PAGEQUILT_ENABLE": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        done = subprocess.run(
            [sys.executable, "-m", "pagequilt._self_check"],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_SELF_CHECK_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Error(f"the self-check did not finish: {error}") from error
    if done.returncode != 0:
        raise Error(f"the self-check ended with status {done.returncode}:\n{done.stderr}")
    return "no GPU" not in done.stdout.splitlines()
