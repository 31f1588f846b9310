"""CuPy's graph captures, and the memory that their graphs replay in.

An array that is made in a capture may be dropped long before the last replay. CuPy's own pool keeps
its memory on that stream. Here it comes from a pool for that stream, which lasts as long as any
graph that used it.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from pagequilt._allocator import Stream
from pagequilt._cupy_streams import Streams, identity, is_owned
from pagequilt._library import Handle, Request, library


class _Pool:
    """A graph's pool, for as long as anything refers to this."""

    def __init__(self, allocator: Handle, peers: Iterable[int]) -> None:
        self.handle, capture = Handle(), Handle()
        library.pagequilt_pool_create(allocator, None, self.handle)
        weakref.finalize(
            self, library.pagequilt_pool_release, allocator, self.handle
        ).atexit = False
        for peer in peers:
            library.pagequilt_pool_grant_peer_access(allocator, self.handle, peer)
        # An empty capture makes it a graph's.
        library.pagequilt_capture_begin(allocator, self.handle, capture)
        library.pagequilt_capture_abort(allocator, capture)


class _Capture:
    """A declared capture, and the pools that it has used."""

    def __init__(self, allocator: Handle) -> None:
        self._allocator, self._handle = allocator, Handle()
        self.pools: set[_Pool] = set()
        self.watch: weakref.finalize[Any, Any] | None = None
        library.pagequilt_capture_declare(allocator, self._handle)

    def end(self) -> None:
        if self.watch:
            self.watch.detach()
        library.pagequilt_capture_abort(self._allocator, self._handle)


class Graphs:
    """One device's."""

    def __init__(self, allocator: Handle, streams: Streams, peers: list[int]) -> None:
        self._allocator, self._streams, self._peers = allocator, streams, peers
        self._captures: dict[int, _Capture] = {}
        self._pools = weakref.WeakValueDictionary[Stream, _Pool]()
        # Those of graphs whose end cannot be seen.
        self._lasting_pools: set[_Pool] = set()

    def begin_capture(self, stream: Any, begin: Callable[[], None]) -> None:
        # Until the capture ends, the allocator cannot learn what the device has finished with.
        library.pagequilt_poll(self._allocator)
        capture, key = _Capture(self._allocator), identity(stream)
        try:
            begin()
        except BaseException:
            capture.end()
            raise
        # One that is still here was ended behind CuPy's back, and may have made a graph.
        self._lasting_pools |= self._end(key)
        self._captures[key] = capture
        if is_owned(stream):
            capture.watch = weakref.finalize(stream, self._end, key)
            capture.watch.atexit = False

    def end_capture(self, stream: Any, end: Callable[[], Any]) -> Any:
        try:
            graph = end()
        except BaseException:
            if not self._streams.is_capturing(stream):
                self._end(identity(stream))
            raise
        pools = self._end(identity(stream))
        # A graph takes no attributes or weak references. From CuPy 14 it keeps this list alive.
        if isinstance(kept := getattr(graph, "host_funcargs", None), list):
            kept.append(pools)
        else:
            self._lasting_pools |= pools
        return graph

    def allocate(self, size: int, stream: Any) -> int:
        """Allocates on a stream that is capturing."""
        if captures := list(self._captures.values()):
            # CuPy cannot say which capture a second stream has joined.
            own = self._captures.get(identity(stream))
            return self._allocate(size, stream, [own] if own else captures)
        # Another library began this capture, so it is declared for this request.
        capture = _Capture(self._allocator)
        try:
            return self._allocate(size, stream, [capture])
        finally:
            self._lasting_pools |= capture.pools
            capture.end()

    def _allocate(self, size: int, stream: Any, captures: list[_Capture]) -> int:
        handle = self._streams.adoption(stream).handle
        pool = self._pools.get(handle)
        if pool is None:
            pool = self._pools[handle] = _Pool(self._allocator, self._peers)
        for capture in captures:
            capture.pools.add(pool)
        request = Request(ctypes.sizeof(Request), size, Handle(handle), pool.handle)
        address = ctypes.c_void_p()
        library.pagequilt_allocate_with(self._allocator, request, address)
        return address.value or 0

    def _end(self, key: int) -> set[_Pool]:
        capture = self._captures.pop(key, None)
        if capture is None:
            return set()
        capture.end()
        return capture.pools
