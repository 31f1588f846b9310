"""pagequilt as PyTorch's CUDA allocator."""

from __future__ import annotations

import ctypes
import threading
from types import ModuleType
from typing import Any

from pagequilt import _releases
from pagequilt._allocator import Allocator
from pagequilt._backend import Backend
from pagequilt._library import LIBRARY_PATH, Error, Handle, library

__all__ = ["allocator", "install", "pluggable", "shareable_pool"]

_installing = threading.Lock()
_backend: Backend | None = None
_pluggable: Any = None


def _import_torch() -> ModuleType:
    try:
        import torch
    except ImportError as error:
        raise Error(f"pagequilt.torch needs PyTorch: {error}") from error
    module: ModuleType = torch
    return module


def install() -> None:
    """Replaces PyTorch's CUDA allocator. Call it before CUDA is first used; again, it does nothing.

    The first call for a release of PyTorch compiles a small backend, and caches it.
    """
    global _backend
    torch = _import_torch()
    with _installing:
        if _backend is not None:
            return
        _releases.check_supported(torch)
        if torch.cuda.is_initialized():
            raise Error(
                "it is too late to install pagequilt: PyTorch has already initialised CUDA. Call "
                "pagequilt.torch.install() first, or run the script with `python -m pagequilt`"
            )
        _backend = Backend(torch, _releases.build_backend(torch))
        _backend.follow_settings()


def pluggable() -> Any:
    """A `CUDAPluggableAllocator`, for any release of PyTorch and no compiler, instead of `install`.

    `torch.cuda.MemPool(pagequilt.torch.pluggable().allocator())` takes its segments from pagequilt.
    """
    global _pluggable
    torch = _import_torch()
    with _installing:
        if _backend is not None:
            raise Error("pagequilt is installed, so it already serves a plain torch.cuda.MemPool()")
        # Kept for good, since a MemPool of an older release does not keep its allocator alive.
        _pluggable = _pluggable or torch.cuda.memory.CUDAPluggableAllocator(
            str(LIBRARY_PATH), "pagequilt_pluggable_alloc", "pagequilt_pluggable_free"
        )
        return _pluggable


def allocator(device: Any = None) -> Allocator:
    """The allocator behind `install` or `pluggable` on a device, by default the current one."""
    if _backend is None and _pluggable is None:
        raise Error("call pagequilt.torch.install() or pagequilt.torch.pluggable() first")
    torch = _import_torch()
    torch.cuda.init()
    index, handle = torch.cuda._utils._get_device_index(device, optional=True), Handle()
    if not 0 <= index < torch.cuda.device_count():
        raise Error(f"there is no device {index}")
    if _backend is None:
        library.pagequilt_pluggable_allocator(index, handle)
    else:
        _backend.call("allocator", index, ctypes.byref(handle))
    return Allocator._borrow(handle)


def shareable_pool() -> Any:
    """A `torch.cuda.MemPool` of plain segments, which go to other processes by CUDA's handles."""
    if _backend is None:
        raise Error("call pagequilt.torch.install() first")
    torch = _import_torch()
    torch.cuda.init()
    pool = torch.cuda.MemPool()
    _backend.call("make_pool_plain", *map(ctypes.c_uint64, pool.id))
    return pool
