"""pagequilt as CuPy's allocator."""

from __future__ import annotations

import functools
import gc
import threading
import weakref
from typing import Any

from pagequilt._allocator import Allocator, Stream
from pagequilt._library import Error, OutOfMemoryError

__all__ = ["allocator", "install"]

# Reentrant, since a garbage collection under it can run code that allocates.
_opening = threading.RLock()
_devices: dict[int, _Device] = {}


@functools.cache
def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise Error(f"pagequilt.cupy needs CuPy: {error}") from error
    return cupy


class _Device:
    def __init__(self, index: int) -> None:
        self.allocator = Allocator(f"{'hip' if _cupy().cuda.runtime.is_hip else 'cuda'}:{index}")
        self.allocator._owned = False
        self._default = self.allocator.adopt_stream(0, long_lived=True)
        # By the identity of CuPy's object, since a new stream may get a destroyed one's address.
        self._streams: dict[int, Stream] = {}

    def handle_of(self, stream: Any) -> Stream:
        if stream.ptr == 0:
            return self._default
        with _opening:
            if id(stream) not in self._streams:
                self._streams[id(stream)] = self.allocator.adopt_stream(stream.ptr)
                weakref.finalize(stream, self._abandon, id(stream)).atexit = False
            return self._streams[id(stream)]

    def _abandon(self, identity: int) -> None:
        self.allocator.abandon_stream(self._streams.pop(identity))


class _Block:
    """Owns an array's memory, and keeps its stream alive."""

    __slots__ = ("_address", "_allocator", "_fenced", "_stream")

    def __init__(self, allocator: Allocator, address: int, stream: Any, handle: Stream) -> None:
        self._allocator, self._address, self._stream = allocator, address, stream
        # CuPy's object keeps only its own streams alive, so only those can be fenced at the free.
        self._fenced = handle if stream.ptr and isinstance(stream, _cupy().cuda.Stream) else None

    def __del__(self) -> None:
        # In a collected cycle, the stream may have gone first.
        known = self._fenced is not None and weakref.getweakrefcount(self._stream) > 0
        self._allocator.free(self._address, self._fenced if known else None)


def _device(index: int) -> _Device:
    if index not in _devices:
        with _opening:
            if index not in _devices:
                _devices[index] = _Device(index)
    return _devices[index]


def _allocate(size: int) -> Any:
    cuda = _cupy().cuda
    if size == 0:
        return cuda.MemoryPointer(cuda.Memory(0), 0)
    index, stream = cuda.runtime.getDevice(), cuda.get_current_stream()
    device = _device(index)
    handle = device.handle_of(stream)
    try:
        try:
            address = device.allocator.allocate(size, handle)
        except OutOfMemoryError:
            gc.collect()
            address = device.allocator.allocate(size, handle)
    except OutOfMemoryError as error:
        stats = device.allocator.stats()
        held, limit = stats["reserved_bytes.all.current"], stats["limit"]
        raise cuda.memory.OutOfMemoryError(size, held, limit) from error
    block = _Block(device.allocator, address, stream, handle)
    return cuda.MemoryPointer(cuda.UnownedMemory(address, size, block, index), 0)


def install() -> None:
    """Makes CuPy allocate through pagequilt from now on. Existing arrays keep their memory."""
    _cupy().cuda.set_allocator(_allocate)


def allocator(device: int | None = None) -> Allocator:
    """The allocator that serves CuPy on a device, for its statistics, its limit and trimming."""
    return _device(_cupy().cuda.runtime.getDevice() if device is None else int(device)).allocator
