"""pagequilt as PyTorch's CUDA allocator."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from pagequilt import _releases
from pagequilt._allocator import Allocator
from pagequilt._backend import Backend
from pagequilt._growable import GrowableTensor, resize
from pagequilt._library import LIBRARY_PATH, Error, Handle, library
from pagequilt._pin_memory import PinMemory
from pagequilt._regions import Regions

__all__ = [
    "GrowableTensor",
    "allocator",
    "growable",
    "install",
    "no_spill",
    "pause",
    "pinned_allocator",
    "pluggable",
    "region",
    "resize",
    "resume",
    "serve_pin_memory",
    "shareable_pool",
    "unspill",
]

_installing = threading.Lock()
_backend: Backend | None = None
_all_regions: Regions | None = None
_pin_memory: PinMemory | None = None
_pluggable: Any = None


def _import_torch() -> ModuleType:
    try:
        import torch
    except ImportError as error:
        raise Error(f"pagequilt.torch needs PyTorch: {error}") from error
    module: ModuleType = torch
    return module


def _installed() -> Backend:
    if _backend is None:
        raise Error("call pagequilt.torch.install() first")
    return _backend


def _regions() -> Regions:
    global _all_regions
    backend = _installed()
    with _installing:
        _all_regions = _all_regions or Regions(backend)
        return _all_regions


def _device_index(device: Any) -> int:
    cuda = _import_torch().cuda
    cuda.init()
    index: int = cuda._utils._get_device_index(device, optional=True)
    if not 0 <= index < cuda.device_count():
        raise Error(f"there is no device {index}")
    return index


def install() -> None:
    """Replaces PyTorch's CUDA allocator. Call it before CUDA is first used; again, it does nothing.

    The first call for a release of PyTorch compiles a small backend, and caches it. If
    PAGEQUILT_PIN_MEMORY is 1 or holds settings, this calls `serve_pin_memory` too.
    """
    _install_backend()
    settings = os.environ.get("PAGEQUILT_PIN_MEMORY", "")
    if settings not in ("", "0") and _pin_memory is None:
        serve_pin_memory("" if settings == "1" else settings)


def _install_backend() -> None:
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
        _backend.mark_spills_in_snapshots()


def serve_pin_memory(settings: str = "") -> None:
    """Replaces PyTorch's allocator of pinned memory too, after `install`; again, it does nothing.

    `settings`, such as `limit:16GiB`, are its own. Tensors that are pinned already stay so.
    """
    global _pin_memory
    backend = _installed()
    with _installing:
        _pin_memory = _pin_memory or PinMemory(backend, settings)
    if settings != _pin_memory.settings:
        raise Error(
            f"pinned memory is already served, with other settings: {_pin_memory.settings!r}"
        )


def pinned_allocator() -> Allocator:
    """The allocator behind `serve_pin_memory`, for its statistics, its limit and trims."""
    if _pin_memory is None:
        raise Error("call pagequilt.torch.serve_pin_memory() first")
    _import_torch().cuda.init()
    return _pin_memory.allocator()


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
    index, handle = _device_index(device), Handle()
    if _backend is not None:
        return _backend.allocator(index)
    library.pagequilt_pluggable_allocator(index, handle)
    return Allocator._borrow(handle)


def no_spill(device: Any = None) -> contextlib.AbstractContextManager[None]:
    """Inside, every thread's tensors on the device fail at the limit, as if `spill` were off."""
    return allocator(device).no_spill()


def unspill(device: Any = None) -> int:
    """Brings spilled tensors back as far as there is room, and returns the bytes left on the host.

    If there are any it waits for the device, and no other thread may use them until it returns.
    """
    return allocator(device).unspill()


def shareable_pool() -> Any:
    """A `torch.cuda.MemPool` of plain segments, which go to other processes by CUDA's handles."""
    backend = _installed()
    backend.torch.cuda.init()
    pool = backend.torch.cuda.MemPool()
    backend.call("make_pool_plain", *map(ctypes.c_uint64, pool.id))
    return pool


@contextlib.contextmanager
def region(
    name: str | None, *, keep: bool | None = None, dedicated: bool | None = None, device: Any = None
) -> Iterator[None]:
    """Tensors that this thread allocates inside, and graphs that it captures, sleep with `name`.

    Regions nest, and inside `region(None)` nothing sleeps. A region's first use sets its options:

    - `keep`: whether its contents wait in host memory while it is paused. By default they do.
    - `dedicated`: each tensor has a driver allocation of its own. That takes the fewest driver
      calls, and suits a few large tensors that are allocated once.
    """
    regions, index = _regions(), _device_index(device)
    chosen = regions.outside if name is None else regions.define(name, keep, dedicated)
    with regions.enter(chosen, index):
        yield


def pause(*names: str, keep: bool | None = None) -> None:
    """Waits for the device, and gives it the memory of these regions, or of all.

    Their tensors keep their addresses, and must not be used until `resume`. `keep` overrides the
    regions' own choice for this pause.
    """
    for each in _regions().find(names):
        each.pause(keep)


def resume(*names: str) -> None:
    """Wakes these regions, or all. After `torch.OutOfMemoryError` it can be called again."""
    for each in _regions().find(names):
        each.resume()


def growable(
    max_shape: int | Sequence[int],
    *,
    dtype: Any = None,
    device: Any = None,
    length: int = 0,
    page_size: int | None = None,
) -> GrowableTensor:
    """A tensor of `length` rows that grows to `max_shape`, and shrinks, with no copy.

    It takes memory only for its rows, in pages of `page_size` bytes. It belongs to the current
    stream, and to the region that it is created in.
    """
    backend = _installed()
    index = _device_index(device)
    around = _regions().innermost(index)
    tensor = GrowableTensor(backend, max_shape, dtype, index, around, page_size)
    tensor.resize(length)
    return tensor
