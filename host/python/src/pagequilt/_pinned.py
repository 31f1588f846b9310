"""Pinned host memory."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from typing import NoReturn

from pagequilt._allocator import Allocator, Stream, _handle, _text, _unsigned
from pagequilt._library import Handle, library


def _when_dropped(owner: object, call: Callable[..., object], *arguments: object) -> None:
    # At exit other code may still read the memory, and the system takes it back anyway.
    weakref.finalize(owner, call, *arguments).atexit = False


def _free(home: PinnedAllocator, address: int) -> None:
    library.pagequilt_free(home._handle, address)


class PinnedAllocator:
    """A caching allocator of pinned host memory, with its own limit and statistics.

    Any thread may use it. It is closed when it, its buffers and their views have all been dropped.
    """

    __module__ = "pagequilt"

    def __init__(self, allocator: Allocator, settings: str = "") -> None:
        """Pins memory for the device of `allocator`. The environment's settings are not read."""
        self._device, self._handle = allocator, Handle()
        library.pagequilt_pinned_open(allocator._handle, _text(settings, "settings"), self._handle)
        self._core = Allocator._borrow(self._handle)
        _when_dropped(self, library.pagequilt_close, self._handle)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a pinned allocator cannot be copied or pickled")

    def allocate(self, size: int) -> PinnedBuffer:
        """A buffer that no queued work uses. At the limit this waits for freed buffers' work."""
        return PinnedBuffer(self, size)

    def trim(self) -> int:
        """Waits for freed buffers' work, gives back all idle memory, and returns how many bytes."""
        return self._core.trim()

    def set_limit(self, size: int) -> None:
        """Sets the most memory to hold."""
        self._core.set_limit(size)

    def stats(self) -> dict[str, int]:
        """As `Allocator.stats`. A freed buffer is in `pending_bytes` until its work ends."""
        library.pagequilt_poll(self._handle)
        return self._core.stats()


class PinnedBuffer:
    """Pinned bytes, which are freed once the buffer and all its views have been dropped.

    Their memory is reused only after the copies that were queued here have ended. A `stream` is one
    of the allocator that the `PinnedAllocator` was made for, or of the `allocator` that is given.
    """

    __module__ = "pagequilt"

    def __init__(self, home: PinnedAllocator, size: int) -> None:
        address = ctypes.c_void_p()
        library.pagequilt_pinned_allocate(home._handle, _unsigned(size, "size"), address)
        self._home = home
        self._bytes = (ctypes.c_ubyte * size).from_address(address.value or 0)
        self._size = size
        _when_dropped(self._bytes, _free, home, address.value)

    def __len__(self) -> int:
        return self._size

    @property
    def address(self) -> int:
        """The first byte, for the CPU and the device alike."""
        return ctypes.addressof(self._bytes)

    def view(self) -> memoryview:
        """Waits for the work that has been noted so far, and gives the bytes, to read and write."""
        self.wait()
        return memoryview(self._bytes).cast("B") if self._size else memoryview(bytearray())

    def wait(self) -> None:
        """Waits for the work that has been noted. Call it before using an earlier view again."""
        library.pagequilt_pinned_wait(self._home._handle, self.address)

    def copy_to(
        self,
        address: int,
        stream: Stream,
        *,
        offset: int = 0,
        size: int | None = None,
        allocator: Allocator | None = None,
    ) -> None:
        """Queues a copy to the device, of `size` bytes from `offset`, or of all that follow it."""
        copy = library.pagequilt_pinned_copy_to_device
        copy(*self._copy_arguments(address, stream, offset, size, allocator))

    def copy_from(
        self,
        address: int,
        stream: Stream,
        *,
        offset: int = 0,
        size: int | None = None,
        allocator: Allocator | None = None,
    ) -> None:
        """Queues a copy from the device, of `size` bytes to `offset`, or to all that follow it."""
        copy = library.pagequilt_pinned_copy_from_device
        copy(*self._copy_arguments(address, stream, offset, size, allocator))

    def record_use(self, stream: Stream, *, allocator: Allocator | None = None) -> None:
        """Notes that the work queued on `stream` so far uses it: call this after your own."""
        owner = (allocator or self._home._device)._handle
        library.pagequilt_pinned_record_use(
            self._home._handle, self.address, owner, _handle(stream)
        )

    def _copy_arguments(
        self, address: int, stream: Stream, offset: int, size: int | None, owner: Allocator | None
    ) -> tuple[object, ...]:
        size = max(self._size - offset, 0) if size is None else size
        here = self._home._handle, self.address, _unsigned(offset, "offset")
        queue = (owner or self._home._device)._handle, _handle(stream)
        return *here, *queue, _unsigned(address, "address"), _unsigned(size, "size")
