"""Tensors that grow and shrink along their first dimension, in place.

Every tensor that is handed out is a view of a storage over the buffer's first bytes, its *extent*.
The buffer is always as long as its longest extent, so no view can point at unmapped memory.
"""

from __future__ import annotations

import contextlib
import math
import operator
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from pagequilt._allocator import Pool
from pagequilt._backend import Backend
from pagequilt._library import Error, OutOfMemoryError
from pagequilt._regions import Region

# The backend knows a growable tensor by this, and refuses to send it to another process.
_TAG = "growable"
_DEFAULT_STEP = 2 << 20

# One for all buffers, and re-entrant, since a collection can drop any extent at any moment.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class _Buffer:
    """A growable buffer of the library's, which is freed with its last extent."""

    def __init__(
        self, backend: Backend, device: int, size: int, pool: Pool | None, page_size: int | None
    ) -> None:
        self.allocator = backend.allocator(device)
        try:
            self.handle = self.allocator.create_growable(
                size, backend.current_stream(device), pool=pool, page_size=page_size, tag=_TAG
            )
        except Error as error:
            pages = f" in pages of {page_size}" if page_size else ""
            raise Error(f"a growable tensor cannot reserve {size} bytes{pages}: {error}") from None
        weakref.finalize(self, self.allocator.free_growable, self.handle).atexit = False
        self.address = self.allocator.growable_span(self.handle)[0]
        self._extents: list[int] = []

    def hold(self, size: int) -> None:
        with _lock:
            self._extents.append(size)

    def let_go(self, size: int) -> None:
        # A shrink that fails, as in a forked child, only leaves pages mapped until the next.
        with _lock, contextlib.suppress(Error):
            self._extents.remove(size)
            if (longest := max(self._extents, default=0)) < size:
                self.allocator.shrink(self.handle, longest)


class _Extent:
    """PyTorch keeps this alive for as long as the storage that it made of it."""

    def __init__(self, buffer: _Buffer, size: int) -> None:
        buffer.hold(size)
        weakref.finalize(self, buffer.let_go, size).atexit = False
        self.__cuda_array_interface__ = {
            "version": 2,
            "typestr": "|u1",
            "shape": (size,),
            "data": (buffer.address, False),
        }


class GrowableTensor:
    """What `pagequilt.torch.growable` returns. One thread at a time may resize it."""

    __module__ = "pagequilt.torch"

    def __init__(
        self,
        backend: Backend,
        max_shape: int | Sequence[int],
        dtype: Any,
        device: int,
        region: Region | None,
        page_size: int | None,
    ) -> None:
        self.max_shape = _integers(max_shape, 1)
        """Its shape at its greatest length."""
        if not self.max_shape or min(self.max_shape) < 1:
            raise ValueError(f"max_shape is {self.max_shape}, but needs sizes, each at least 1")
        if region and region.dedicated:
            raise Error(f"the region {region.name!r} is dedicated, so nothing can grow in it")
        self._backend, self._device, self._region = backend, device, region
        with backend.torch.inference_mode(False):
            shape, place = (0, *self.max_shape[1:]), backend.torch.device("cuda", device)
            self._no_rows = backend.torch.empty(shape, dtype=dtype, device=place)
        if self._no_rows.is_quantized:
            raise TypeError(f"a growable tensor has no scale, and so cannot be of {dtype}")
        self._row_bytes = math.prod(self.max_shape[1:]) * self._no_rows.dtype.itemsize
        self._max_bytes = self.max_shape[0] * self._row_bytes
        self._step = page_size or _DEFAULT_STEP
        self._stream = backend.torch.cuda.current_stream(device)
        pool = region.own_pool(device) if region else None
        self._buffer = _Buffer(backend, device, self._max_bytes, pool, page_size)
        self._mapped, self._mapped_bytes = self._no_rows.detach(), 0
        self.tensor = self._mapped[:0]
        """The rows that it has now: an ordinary tensor, and after each resize another."""

    def __len__(self) -> int:
        return int(self.tensor.shape[0])

    def __repr__(self) -> str:
        return f"GrowableTensor({len(self)} rows of {self.max_shape}, {self._no_rows.dtype})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a growable tensor cannot be copied or pickled, but its `tensor` can")

    def resize(self, length: int) -> Any:
        """Gives it `length` rows, and returns its `tensor`. New rows are not initialised."""
        if self._bytes_for(length) == self._mapped_bytes:
            self.tensor = self._mapped[:length]
        else:
            resize([self], length)
        return self.tensor

    def append(self, rows: Any) -> Any:
        """Adds a copy of `rows` at the end, and returns its `tensor`."""
        if not isinstance(rows, self._backend.torch.Tensor):
            raise TypeError(f"the rows are a {type(rows).__name__}, not a tensor")
        if rows.shape[1:] != self.max_shape[1:] or rows.dim() == 0:
            raise ValueError(f"{tuple(rows.shape)} is not the shape of rows of {self.max_shape}")
        start = len(self)
        self.resize(start + rows.shape[0])
        try:
            self.tensor[start:] = rows
        except BaseException:
            self.resize(start)
            raise
        return self.tensor

    def record_stream(self, stream: Any) -> None:
        """`Tensor.record_stream`, for all its present and future rows."""
        if stream.device != self._no_rows.device:
            raise ValueError(f"the stream is on {stream.device}, not {self._no_rows.device}")
        with self._backend.torch.cuda.stream(stream):
            handle = self._backend.current_stream(self._device)
        self._buffer.allocator.record_growable_stream(self._buffer.handle, handle)

    def _bytes_for(self, length: int) -> int:
        """What must be mapped for a length, if it may have that now."""
        length = operator.index(length)
        if not 0 <= length <= self.max_shape[0]:
            raise ValueError(f"the length is {length}, which is not from 0 to {self.max_shape[0]}")
        # Even within its pages: the new rows are about to be written.
        if self._region and self._region.is_paused and length > len(self):
            self._region.require_awake()
        steps = -(-length * self._row_bytes // self._step)
        return int(min(steps * self._step, self._max_bytes))

    def _rows_over(self, extent: _Extent, size: int) -> Any:
        """To autograd all extents are one tensor, with one version and one history."""
        torch, count = self._backend.torch, size // self._row_bytes
        # Or it could be written only in inference mode, if that is where it happened to grow.
        with torch.inference_mode(False):
            rows = self._no_rows.detach()
            if count > 0:
                flat = torch.as_tensor(extent, device=rows.device)[: count * self._row_bytes]
                rows.data = flat.view(rows.dtype).view(count, *self.max_shape[1:])
            if self._mapped.grad_fn and (kept := min(count, len(self._mapped))):
                # Both are at one address, so no byte is copied.
                rows[:kept] = self._mapped[:kept]
            return rows

    def _order_after_growth(self) -> None:
        """Its new pages are ready for its own stream, whose queued work may have used them."""
        cuda = self._backend.torch.cuda
        current = cuda.current_stream(self._device)
        if current != self._stream and not cuda.is_current_stream_capturing():
            current.wait_stream(self._stream)
            self.record_stream(current)


def _integers(values: int | Iterable[int], repeats: int) -> tuple[int, ...]:
    """One number alone, even as an array or tensor of no dimensions, is repeated."""
    numbers: Any = values
    if not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        numbers = [values] * repeats
    return tuple(map(operator.index, numbers))


def resize(group: Iterable[GrowableTensor], lengths: int | Iterable[int]) -> list[Any]:
    """Gives one length, or a length each, to growable tensors of one device: to all, or to none.

    Returns their `tensor`s.
    """
    group = list(group)
    if not all(isinstance(each, GrowableTensor) for each in group):
        raise TypeError("a group is of what `growable` returns, not of their `tensor`s")
    lengths = _integers(lengths, len(group))
    if len(lengths) != len(group):
        raise ValueError(f"there are {len(lengths)} lengths for a group of {len(group)}")
    sizes = {each: each._bytes_for(length) for each, length in zip(group, lengths, strict=True)}
    if len(sizes) < len(group) or len({each._device for each in group}) > 1:
        raise ValueError("a group's tensors must be distinct, and on one device")
    _remap({each: size for each, size in sizes.items() if size != each._mapped_bytes})
    for each, length in zip(group, lengths, strict=True):
        each.tensor = each._mapped[:length]
    return [each.tensor for each in group]


def _remap(sizes: dict[GrowableTensor, int]) -> None:
    # First, so that no other thread's shrink takes back what is mapped for them.
    extents = {each: _Extent(each._buffer, size) for each, size in sizes.items()}
    try:
        _grow({each: size for each, size in sizes.items() if size > each._mapped_bytes})
        mapped = {each: each._rows_over(extents[each], size) for each, size in sizes.items()}
    finally:
        # A traceback would keep them, and so keep an error's handler from shrinking anything.
        extents.clear()
    for each, size in sizes.items():
        each._mapped, each._mapped_bytes = mapped[each], size


def _grow(sizes: dict[GrowableTensor, int]) -> None:
    if not sizes:
        return
    first = next(iter(sizes))
    try:
        first._buffer.allocator.grow({each._buffer.handle: size for each, size in sizes.items()})
    except OutOfMemoryError as error:
        raise first._backend.out_of_memory(str(error)) from None
    for each in sizes:
        each._order_after_growth()
