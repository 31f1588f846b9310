"""Named parts of PyTorch's memory, which can sleep and wake at the same addresses."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from typing import Any

from pagequilt._allocator import Pool
from pagequilt._backend import Backend
from pagequilt._library import Error, OutOfMemoryError
from pagequilt._releases import release_of

_PoolVisitor = ctypes.CFUNCTYPE(None, ctypes.c_uint64)


class Region:
    """Its pools on each device: its own, and those of the graphs that were captured inside it."""

    def __init__(self, backend: Backend, name: str, keep: bool, dedicated: bool) -> None:
        self.name, self.keep, self.dedicated = name, keep, dedicated
        self._backend = backend
        self._mem_pools: dict[int, Any] = {}
        # Whether each kept its contents. Each has a reference of ours, or deleting a graph would
        # leave its outputs asleep for ever.
        self._asleep: dict[tuple[int, Pool], bool] = {}
        self._is_changing = threading.Lock()
        self.is_paused = False

    def mem_pool(self, device: int) -> Any:
        """The `MemPool` for this thread's requests on a device."""
        cuda = self._backend.torch.cuda
        if device not in self._mem_pools:
            self.require_awake()
            with cuda.device(device):
                pool = cuda.MemPool()
            self._backend.call("make_region", device, *_halves(pool.id), self.dedicated)
            self._mem_pools.setdefault(device, pool)
        return self._mem_pools[device]

    def require_awake(self) -> None:
        if self.is_paused:
            raise Error(f"the region {self.name!r} is paused: resume it first")

    def own_pool(self, device: int) -> Pool:
        """The library's name for that `MemPool`."""
        own, *graphs = self._retain_pools(device, self.mem_pool(device))
        for pool in (own, *graphs):
            self._backend.allocator(device).release_pool(pool)
        return own

    def mem_pools(self) -> list[tuple[int, Any]]:
        """Each of its `MemPool`s, with its device."""
        return list(self._mem_pools.items())

    def reserved_bytes(self) -> int:
        """What it holds, or will hold again once it is resumed."""
        with self._pools() as pools:
            allocator = self._backend.allocator
            return sum(allocator(on).pool_stats(pool)["reserved_bytes"] for on, pool in pools)

    def pause(self, keep: bool | None = None) -> None:
        """After a failure some of it may be asleep. It can be paused again, or resumed."""
        keep = self.keep if keep is None else keep
        with self._changing(), self._pools() as pools:
            for device, pool in pools:
                allocator = self._backend.allocator(device)
                try:
                    self._backend.call("forget_sent", device, ctypes.c_uint64(pool))
                    allocator.pause(pool, keep=keep)
                except Error as error:
                    raise self._explain("paused", error) from None
                finally:
                    if allocator.pool_stats(pool)["paused"] and (device, pool) not in self._asleep:
                        allocator.retain_pool(pool)
                        self._asleep[device, pool] = keep
                        self.is_paused = True
            self.is_paused = True

    def resume(self) -> None:
        """After a failure all of it is still paused, with its contents, for another try."""
        with self._changing():
            woken = []
            try:
                for device, pool in self._asleep:
                    self._backend.allocator(device).resume(pool)
                    woken.append((device, pool))
            except Error as error:
                for device, pool in woken:
                    # If this fails too, the pool only holds its memory until the next try.
                    with contextlib.suppress(Error):
                        self._backend.allocator(device).pause(pool, keep=self._asleep[device, pool])
                raise self._explain("resumed", error) from None
            self._release_sleepers()
            self.is_paused = False

    def give_up_waking(self) -> None:
        """Lets the pools that are asleep end with their tensors."""
        with self._changing():
            self._release_sleepers()

    def _release_sleepers(self) -> None:
        while self._asleep:
            (device, pool), _ = self._asleep.popitem()
            self._backend.allocator(device).release_pool(pool)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Never waits: the other thread's pause may itself be waiting for this thread's work."""
        if not self._is_changing.acquire(blocking=False):
            raise Error(f"the region {self.name!r} is already being paused or resumed")
        try:
            yield
        finally:
            self._is_changing.release()

    def _explain(self, verb: str, error: Error) -> Exception:
        """Running out is PyTorch's error, which is what its programs catch."""
        message = f"the region {self.name!r} could not be {verb}: {error}"
        if isinstance(error, OutOfMemoryError):
            return self._backend.out_of_memory(message)
        return Error(message)

    def _retain_pools(self, device: int, mem_pool: Any) -> list[Pool]:
        found: list[Pool] = []
        visit = _PoolVisitor(lambda pool: found.append(Pool(pool)))
        self._backend.call("retain_region_pools", device, *_halves(mem_pool.id), visit)
        return found

    @contextlib.contextmanager
    def _pools(self) -> Iterator[list[tuple[int, Pool]]]:
        """All of them, kept from being released meanwhile."""
        pools: list[tuple[int, Pool]] = []
        try:
            for device, mem_pool in self.mem_pools():
                pools += [(device, pool) for pool in self._retain_pools(device, mem_pool)]
            yield pools
        finally:
            for device, pool in pools:
                self._backend.allocator(device).release_pool(pool)


def _halves(pool_id: tuple[int, int]) -> Iterator[ctypes.c_uint64]:
    return map(ctypes.c_uint64, pool_id)


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a region's name is a string, not {name!r}")


class _Open(threading.local):
    def __init__(self) -> None:
        # Oldest first. Generators and coroutines may leave theirs in any order.
        self.scopes: dict[object, tuple[int, Region]] = {}


class Regions:
    """The process's regions, and those that each thread is inside."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._named: dict[str, Region] = {}
        self._open = _Open()
        self._idle_graphs: dict[int, Any] = {}
        self.outside = Region(backend, "outside any region", keep=True, dedicated=False)
        """Never paused: it takes the requests that are to escape an enclosing region."""

    def all(self) -> list[Region]:
        """Oldest first."""
        return list(self._named.values())

    def get(self, name: str) -> Region | None:
        """The region of that name, if there is one."""
        return self._named.get(name)

    def find(self, names: tuple[str, ...]) -> list[Region]:
        """Those that are named, or else all."""
        for name in names:
            _check_name(name)
            if name not in self._named:
                raise Error(f"there is no region {name!r}, only {sorted(self._named)}")
        return [self._named[name] for name in names] or self.all()

    def define(self, name: str, keep: bool | None, dedicated: bool | None) -> Region:
        """The region of that name. An option that is None is as at its first use."""
        _check_name(name)
        fresh = Region(self._backend, name, keep is None or bool(keep), bool(dedicated))
        region = self._named.setdefault(name, fresh)
        for option, value in {"keep": keep, "dedicated": dedicated}.items():
            if value is not None and bool(value) != getattr(region, option):
                raise Error(f"the region {name!r} was first used with {option}={not value}")
        return region

    def forget(self, region: Region) -> None:
        """Frees its name. Its tensors stay as they are, awake or asleep."""
        self._named.pop(region.name, None)
        region.give_up_waking()

    def innermost(self, device: int) -> Region | None:
        """The one that this thread's requests on a device go to."""
        scopes = reversed(list(self._open.scopes.values()))
        return next((region for on, region in scopes if on == device), None)

    @contextlib.contextmanager
    def enter(self, region: Region, device: int) -> Iterator[None]:
        """Sends this thread's requests on a device to the region."""
        self._keep_generator_state_outside(device)
        with self._backend.torch.cuda.use_mem_pool(region.mem_pool(device), device):
            scopes, key = self._open.scopes, object()
            scopes[key] = device, region
            try:
                yield
            finally:
                del scopes[key]

    def _keep_generator_state_outside(self, device: int) -> None:
        """Before 2.12, the first graph allocates the random generator's state for all graphs.

        In a region, that would make every other capture fault while the region slept.
        """
        torch = self._backend.torch
        if release_of(torch) >= (2, 12) or device in self._idle_graphs:
            return
        if not torch.cuda.is_current_stream_capturing():
            with torch.cuda.device(device), torch.inference_mode(False):
                graph = self._idle_graphs[device] = torch.cuda.CUDAGraph()
                graph.register_generator_state(torch.cuda.default_generators[device])
