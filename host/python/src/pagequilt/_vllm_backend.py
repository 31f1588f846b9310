"""vLLM's `MemAllocator` and sleep backend, with a region for each of its tags."""

from __future__ import annotations

import gc
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from vllm.device_allocator import DEFERRABLE_TAGS
from vllm.device_allocator.cumem import CuMemAllocator
from vllm.device_allocator.sleep_mode_backend import CuMemBackend

from pagequilt import torch as _pytorch
from pagequilt._library import Error
from pagequilt._regions import Region

_Tags = tuple[str, ...] | str
# A live block's device, address and size.
_Block = tuple[int, int, int]

_DEFAULT_TAG, _WEIGHTS_TAG, _CACHE_TAG = "default", "weights", "kv_cache"


def _as_tuple(tags: _Tags) -> tuple[str, ...]:
    return (tags,) if isinstance(tags, str) else tags


def _live_blocks(region: Region) -> Iterator[_Block]:
    pools = {(device, tuple(pool.id)) for device, pool in region.mem_pools()}
    for segment in torch.cuda.memory_snapshot():
        if (segment["device"], tuple(segment["segment_pool_id"])) in pools:
            live = (block for block in segment["blocks"] if block["state"] == "active_allocated")
            yield from ((segment["device"], it["address"], it["requested_size"]) for it in live)


def _read_all_but(region: Region, discardable: Collection[int]) -> dict[_Block, bytes]:
    backend, discardable = _pytorch._installed(), set(discardable)
    backend.allocator(torch.cuda.current_device()).synchronize()
    return {
        (on, at, size): backend.allocator(on).read(at, size, backend.current_stream(on))
        for on, at, size in _live_blocks(region)
        if at not in discardable
    }


class RegionAllocator:
    def __init__(self) -> None:
        self.pointer_to_data: dict[int, Any] = {}
        """Empty: a region has no driver handle for each address."""
        self._regions: dict[str, Region] = {}
        # At level 2: what lies among the weights, and will not be loaded again.
        self._saved: dict[_Block, bytes] = {}

    def use_memory_pool(self, tag: str | None = None) -> AbstractContextManager[None]:
        tag = tag or _DEFAULT_TAG
        region = _pytorch._regions().define(f"vllm.{tag}", None, dedicated=tag == _CACHE_TAG)
        self._regions[tag] = region
        return _pytorch.region(region.name)

    def sleep(self, offload_tags: _Tags | None = None, discardable: Collection[int] = ()) -> None:
        kept = _as_tuple(_DEFAULT_TAG if offload_tags is None else offload_tags)
        # First, so that dead tensors are neither copied nor given pages again.
        gc.collect()
        for tag, region in self._regions.items():
            if tag == _WEIGHTS_TAG and not region.is_paused:
                is_level_2 = tag in kept and bool(discardable)
                self._saved = _read_all_but(region, discardable) if is_level_2 else {}
                region.pause(keep=tag in kept and not is_level_2)
            else:
                region.pause(keep=tag in kept)
        torch.cuda.empty_cache()

    def discard(self, tags: _Tags) -> None:
        for tag in set(_as_tuple(tags)) & set(self._regions):
            self._regions[tag].pause(keep=False)

    def wake_up(self, tags: list[str] | None = None) -> None:
        # As vLLM's own does: a trainer's dead tensors may lie in cycles.
        gc.collect()
        for tag, region in self._regions.items():
            if region.is_paused and (tags is None or tag in tags or tag not in DEFERRABLE_TAGS):
                region.resume()
                if tag == _WEIGHTS_TAG:
                    self._restore(region)

    def get_current_usage(self) -> int:
        return sum(region.reserved_bytes() for region in self._regions.values())

    def release_pools(self) -> None:
        """At a worker's shutdown. The next engine of this process chooses and allocates afresh."""
        for region in self._regions.values():
            _pytorch._regions().forget(region)
        self._regions, self._saved, CuMemAllocator.instance = {}, {}, None

    def _restore(self, region: Region) -> None:
        backend = _pytorch._installed()
        for block in _live_blocks(region) if self._saved else ():
            if block in self._saved:
                on, at, _ = block
                backend.allocator(on).write(at, self._saved[block], backend.current_stream(on))
        self._saved = {}


class SleepBackend(CuMemBackend):  # type: ignore[misc]
    """vLLM's default backend says which tags are kept, and lets a subclass give the allocator."""

    def _get_allocator(self) -> RegionAllocator:
        allocator = CuMemAllocator.instance
        if not isinstance(allocator, RegionAllocator):
            raise Error(
                "this engine's memory is not pagequilt's, so its sleep backend cannot put it to "
                "sleep: start vLLM with PAGEQUILT_ENABLE=1 and --enable-sleep-mode"
            )
        return allocator
