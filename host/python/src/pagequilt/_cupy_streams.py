"""Which of an allocator's streams serves each of CuPy's."""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from typing import Any

from pagequilt._allocator import Allocator

_DEFAULT_STREAMS = (0, 1)
_PER_THREAD_STREAM = 2
# This many streams keep their cached memory while no object of CuPy's names them.
_REMEMBERED_STREAMS = 64


def identity(stream: Any) -> int:
    """The same for all of CuPy's objects for one live stream."""
    return -threading.get_ident() if stream.ptr == _PER_THREAD_STREAM else int(stream.ptr)


def is_owned(stream: Any) -> bool:
    """Whether the driver's stream ends with this object."""
    external = type(stream).__name__ == "ExternalStream"
    wrapped = getattr(stream, "_foreign_stream_ref", None) is not None
    return stream.ptr > _PER_THREAD_STREAM and not external and not wrapped


class Adoption:
    """A stream's handle, for as long as anything refers to this. Its blocks may outlive it."""

    def __init__(self, allocator: Allocator, native: int, *, long_lived: bool = False) -> None:
        self.handle = allocator.adopt_stream(native, long_lived=long_lived)
        weakref.finalize(self, allocator.abandon_stream, self.handle).atexit = False


class Streams:
    """One device's."""

    def __init__(self, allocator: Allocator, *, is_hip: bool) -> None:
        self._allocator, self._is_hip = allocator, is_hip
        self._default = Adoption(allocator, 0, long_lived=True)
        self._threads = threading.local()
        self._adopt_once = functools.lru_cache(_REMEMBERED_STREAMS)(self._adopt)
        # CUDA 12 numbers its streams, and never gives a number twice.
        self._get_id = (
            None if is_hip else getattr(ctypes.CDLL("libcuda.so.1"), "cuStreamGetId", None)
        )

    def is_capturing(self, stream: Any) -> bool:
        # CuPy refuses the question on HIP, where it cannot capture.
        if stream.ptr in _DEFAULT_STREAMS or self._is_hip:
            return False
        try:
            return bool(stream.is_capturing())
        except RuntimeError as error:
            # The driver's errors are of a subclass. This one says that a capture has gone wrong,
            # and it is under way until it is ended.
            if type(error) is not RuntimeError:
                raise
            return True

    def adoption(self, stream: Any) -> Adoption:
        if stream.ptr in _DEFAULT_STREAMS:
            return self._default
        is_per_thread = stream.ptr == _PER_THREAD_STREAM
        # Not by address, since a new stream may get a destroyed one's.
        known: dict[str, Adoption] = vars(self._threads if is_per_thread else stream)
        if "_pagequilt" not in known:
            # The default stream stands in for a thread's own: each waits for the other's work.
            adopted = Adoption(self._allocator, 0) if is_per_thread else self._find(stream)
            known.setdefault("_pagequilt", adopted)
        return known["_pagequilt"]

    def _find(self, stream: Any) -> Adoption:
        """Programs wrap another library's stream anew for each call. It must keep its cache."""
        if is_owned(stream) or self._get_id is None or self.is_capturing(stream):
            return Adoption(self._allocator, stream.ptr)
        number = ctypes.c_uint64()
        if self._get_id(ctypes.c_void_p(stream.ptr), ctypes.byref(number)) != 0:
            return Adoption(self._allocator, stream.ptr)
        return self._adopt_once(stream.ptr, number.value)

    def _adopt(self, native: int, _number: int) -> Adoption:
        return Adoption(self._allocator, native)
