"""One device's allocator."""

from __future__ import annotations

import ctypes
import warnings
from typing import NewType

from pagequilt._library import Error, Handle, OpenOptions, StatVisitor, WarningVisitor, library

Stream = NewType("Stream", int)
"""A stream that an allocator has adopted. The number means nothing to the driver."""

_LONG_LIVED = 1


def _unsigned(value: int, name: str) -> int:
    """Checks a number that ctypes would silently wrap."""
    if not 0 <= value < 1 << 64:
        raise ValueError(f"{name} is {value}, which is not from 0 to 2**64 - 1")
    return value


def _text(value: str, name: str) -> bytes:
    """Checks text that C would silently cut short."""
    if "\0" in value:
        raise ValueError(f"{name} holds a null character")
    return value.encode()


def _handle(stream: Stream) -> Handle:
    return Handle(_unsigned(stream, "stream"))


def open_handle(device: str, settings: str = "", defaults: str = "") -> tuple[Handle, list[str]]:
    """Opens an allocator, with `defaults` under the environment's settings. Gives its warnings."""
    handle, messages = Handle(), list[str]()
    options = OpenOptions(
        struct_size=ctypes.sizeof(OpenOptions),
        defaults=_text(defaults, "defaults"),
        settings=_text(settings, "settings"),
        warn=WarningVisitor(lambda _, message: messages.append(message.decode(errors="replace"))),
    )
    library.pagequilt_open_with(_text(device, "device"), options, handle)
    return handle, [f"pagequilt: {message}" for message in messages]


class Allocator:
    """An allocator for one device. Addresses are integers. Any thread may use it."""

    __module__ = "pagequilt"

    def __init__(self, device: str = "auto", settings: str = "") -> None:
        """Opens `cuda[:N]`, `hip[:N]`, `mock`, or `auto`: the first of those that exists.

        `settings`, such as `limit:8GiB`, apply on top of the environment's.
        """
        self._handle, messages = open_handle(device, settings)
        self._owned = True
        try:
            for message in messages:
                warnings.warn(message, stacklevel=2)
        except Warning:
            self.close()
            raise

    @classmethod
    def _borrow(cls, handle: Handle) -> Allocator:
        allocator = cls.__new__(cls)
        allocator._handle, allocator._owned = handle, False
        return allocator

    def close(self) -> None:
        """Gives back all memory, live blocks included; again, it does nothing.

        No other thread may be using it.
        """
        if not self._owned:
            raise Error("this allocator belongs to a library, and lasts as long as the process")
        handle, self._handle = self._handle, Handle()
        if handle.id:
            library.pagequilt_close(handle)

    def __enter__(self) -> Allocator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def adopt_stream(self, native: int, *, long_lived: bool = False) -> Stream:
        """Makes a `cudaStream_t` or `hipStream_t` known; 0 is the default stream.

        Unless it is `long_lived`, it is touched only during calls that name it.
        """
        stream, flags = Handle(), _LONG_LIVED if long_lived else 0
        library.pagequilt_stream_adopt(self._handle, _unsigned(native, "native"), flags, stream)
        return Stream(stream.id)

    def abandon_stream(self, stream: Stream) -> None:
        """Ends a stream's handle, even if the stream has been destroyed. Its blocks stay live."""
        library.pagequilt_stream_abandon(self._handle, _handle(stream))

    def allocate(self, size: int, stream: Stream) -> int:
        """Allocates for work that is queued on `stream` from now on."""
        address = ctypes.c_void_p()
        library.pagequilt_allocate(self._handle, _unsigned(size, "size"), _handle(stream), address)
        return address.value or 0

    def free(self, address: int, stream: Stream | None = None) -> None:
        """Frees a block without waiting. Name its last `stream` if that may soon be destroyed."""
        if stream is None:
            library.pagequilt_free(self._handle, _unsigned(address, "address"))
        else:
            library.pagequilt_free_on(self._handle, _unsigned(address, "address"), _handle(stream))

    def record_stream(self, address: int, stream: Stream) -> None:
        """Keeps a block from being reused, after its free, until this stream's work has ended."""
        library.pagequilt_record_stream(
            self._handle, _unsigned(address, "address"), _handle(stream)
        )

    def trim(self) -> int:
        """Gives the device all idle memory, and returns how many bytes that was."""
        released = ctypes.c_uint64()
        library.pagequilt_trim(self._handle, released)
        return released.value

    def set_limit(self, size: int) -> None:
        """Sets the most memory to hold."""
        library.pagequilt_set_limit(self._handle, _unsigned(size, "size"))

    def stats(self) -> dict[str, int]:
        """PyTorch's statistics under its names, and pagequilt's own, such as `page_moves`."""
        stats: dict[str, int] = {}
        visit = StatVisitor(lambda _, name, value: stats.__setitem__(name.decode(), value))
        library.pagequilt_visit_stats(self._handle, visit, None)
        return stats
