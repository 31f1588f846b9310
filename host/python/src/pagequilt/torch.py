"""pagequilt as PyTorch's CUDA allocator."""

from __future__ import annotations

import ctypes
import functools
import threading
from types import ModuleType
from typing import Any

from pagequilt._allocator import Allocator
from pagequilt._compile import backend_path
from pagequilt._library import LIBRARY_PATH, Error, Handle, library

__all__ = ["allocator", "install", "pluggable", "pluggable_allocator", "shareable_pool"]

# The interface that the backend implements changes with most releases.
_KNOWN_RELEASES = ("2.11",)

_installing = threading.Lock()
_backend: ctypes.CDLL | None = None


def _import_torch() -> ModuleType:
    try:
        import torch
    except ImportError as error:
        raise Error(f"pagequilt.torch needs PyTorch: {error}") from error
    module: ModuleType = torch
    return module


def _check_installable(torch: ModuleType) -> None:
    if ".".join(torch.__version__.split(".")[:2]) not in _KNOWN_RELEASES:
        raise Error(
            f"pagequilt knows PyTorch {', '.join(_KNOWN_RELEASES)}, not {torch.__version__}. "
            "pagequilt.torch.pluggable() works with any release"
        )
    if torch.version.cuda is None:
        raise Error(f"pagequilt's backend needs a CUDA build of PyTorch, not {torch.__version__}")
    if torch.cuda.is_initialized():
        raise Error(
            "it is too late to install pagequilt: PyTorch has already initialised CUDA. Call "
            "pagequilt.torch.install() first, or run the script with `python -m pagequilt`"
        )


def _call(backend: ctypes.CDLL | None, name: str, *arguments: object) -> None:
    if backend is None:
        raise Error("call pagequilt.torch.install() first")
    function = getattr(backend, f"pagequilt_torch_{name}")
    function.restype = ctypes.c_char_p
    if failure := function(*arguments):
        raise Error(failure.decode(errors="replace"))


def _move_before_sharing(torch: ModuleType) -> None:
    """PyTorch asks its allocator for a handle by address, which is too late to move the storage."""
    share = torch.UntypedStorage._share_cuda_

    @functools.wraps(share)
    def move_and_share(storage: Any) -> Any:
        _call(_backend, "make_shareable", ctypes.c_void_p(storage._cdata))
        return share(storage)

    torch.UntypedStorage._share_cuda_ = move_and_share


def install() -> None:
    """Replaces PyTorch's CUDA allocator. Call it before CUDA is first used; again, it does nothing.

    The first call for a release of PyTorch compiles a small backend, and caches it.
    """
    global _backend
    torch = _import_torch()
    with _installing:
        if _backend is not None:
            return
        _check_installable(torch)
        # A PyDLL keeps Python's lock, so that two threads cannot move one storage.
        backend = ctypes.PyDLL(str(backend_path(torch)))
        _call(backend, "install")
        _backend = backend
        _move_before_sharing(torch)


def _device_index(device: Any) -> int:
    torch = _import_torch()
    torch.cuda.init()
    return int(torch.cuda._utils._get_device_index(device, optional=True))


def allocator(device: Any = None) -> Allocator:
    """The allocator that serves PyTorch on a device, for pagequilt's own statistics."""
    handle = Handle()
    index = 0 if _backend is None else _device_index(device)
    _call(_backend, "allocator", index, ctypes.byref(handle))
    return Allocator._borrow(handle)


def shareable_pool() -> Any:
    """A `torch.cuda.MemPool` whose tensors stay in place when they are sent to other processes."""
    allocator()
    pool = _import_torch().cuda.MemPool()
    _call(_backend, "make_pool_plain", *map(ctypes.c_uint64, pool.id))
    return pool


def pluggable() -> Any:
    """A `CUDAPluggableAllocator`, which needs neither `install` nor a compiler.

    `torch.cuda.MemPool(pagequilt.torch.pluggable().allocator())` takes its segments from pagequilt.
    """
    return _import_torch().cuda.memory.CUDAPluggableAllocator(
        str(LIBRARY_PATH), "pagequilt_pluggable_alloc", "pagequilt_pluggable_free"
    )


def pluggable_allocator(device: Any = None) -> Allocator:
    """The allocator behind `pluggable` on a device. It caches what PyTorch frees, until a trim."""
    handle = Handle()
    library.pagequilt_pluggable_allocator(_device_index(device), handle)
    return Allocator._borrow(handle)
