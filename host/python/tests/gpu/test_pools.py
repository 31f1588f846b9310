"""MemPool, and the pluggable pair."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pagequilt
import pytest
import torch
from pagequilt._releases import release_of
from support import (
    DEFAULT_POOL,
    KERNELS_RUN,
    MIB,
    capture,
    empty,
    live_in,
    segment_of,
    segments_of,
    set_limit,
)
from torch.cuda import MemPool, use_mem_pool

KEPT_ALIVE = []


def custom_allocator(*functions):
    KEPT_ALIVE.extend(functions)
    addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in functions)
    allocator = torch._C._cuda_customAllocator(*addresses)
    # In this release a pool has a bare pointer to it, on PyTorch's own allocator too.
    if release_of(torch) < (2, 11):
        KEPT_ALIVE.append(allocator)
    return allocator


def source_of_segments(descending=False):
    """A program's own allocator, which cuts up one range, and the segments that it has out."""
    allocator, out = pagequilt.Allocator("cuda"), {}
    base = allocator.allocate(256 * MIB, allocator.adopt_stream(0))
    places = sorted(range(base, base + 256 * MIB, 64 * MIB), reverse=descending)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    @ctypes.CFUNCTYPE(pointer, size, number, pointer)
    def take(length, _device, _stream):
        address = next(place for place in places if place not in out)
        out[address] = length
        return address

    @ctypes.CFUNCTYPE(None, pointer, size, number, pointer)
    def give_back(address, length, _device, _stream):
        assert out[address] == length
        del out[address]

    return custom_allocator(take, give_back), out


def in_pool(pool, size):
    with use_mem_pool(pool):
        return empty(size)


def test_scopes_nest_count_their_uses_and_cover_one_thread():
    torch.cuda.memory._record_memory_history(context=None)
    outer, inner = MemPool(), MemPool()
    with use_mem_pool(outer), ThreadPoolExecutor(1) as thread:
        first, nested, last = empty(1), in_pool(inner, 1), empty(1)
        elsewhere = thread.submit(empty, 1).result()
        assert (outer.use_count(), inner.use_count()) == (2, 1)
    assert outer.use_count() == 1
    assert live_in(outer.id) == {first.data_ptr(), last.data_ptr()}
    assert live_in(inner.id) == {nested.data_ptr()}
    assert live_in(DEFAULT_POOL) == {elsewhere.data_ptr()}
    assert inner.snapshot() == segments_of(inner.id)
    if release_of(torch) >= (2, 11):
        assert inner.snapshot(include_traces=False) == segments_of(inner.id)
    entries = torch.cuda.memory._snapshot()["device_traces"][0]
    assert [each["addr"] for each in entries if each["action"] == "alloc"][1] == nested.data_ptr()


def test_a_pool_keeps_its_memory_until_it_is_deleted():
    pools = [MemPool() for _ in range(4)]

    def use_and_trim(pool):
        with use_mem_pool(pool):
            empty(MIB)
            torch.cuda.empty_cache()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(use_and_trim, pools))
    assert [len(pool.snapshot()) for pool in pools] == [1] * 4
    pools.clear()
    assert torch.cuda.memory_reserved() == 0


def test_a_pool_can_have_the_default_pools_idle_memory():
    set_limit(80 * MIB)
    empty(60 * MIB)
    assert in_pool(MemPool(), 60 * MIB).numel() == 60 * MIB


def test_the_same_requests_get_the_same_offsets_in_any_pool():
    def offsets():
        with use_mem_pool(MemPool()):
            tensors = [empty(size * 4096) for size in (3, 1, 200, 7, 90)]
            del tensors[1:3]
            tensors += [empty(size * 4096) for size in (150, 2)]
        return [tensor.data_ptr() - tensors[0].data_ptr() for tensor in tensors]

    with ThreadPoolExecutor(1) as thread:
        assert offsets() == thread.submit(offsets).result()


def test_placement_does_not_depend_on_the_order_of_segments_addresses():
    def placements(descending):
        source, out = source_of_segments(descending)
        pool = MemPool(source)
        tensors = [in_pool(pool, 24 * MIB) for _ in range(3)]
        tensors.clear()
        tensors += [in_pool(pool, size * MIB) for size in (12, 24, 24, 12)]
        starts = [start + half * 12 * MIB for start in out for half in (0, 1)]
        return [starts.index(tensor.data_ptr()) for tensor in tensors]

    assert placements(descending=False) == placements(descending=True)


def test_a_block_recorded_on_another_stream_returns_to_its_pool():
    pool = MemPool()
    tensor = in_pool(pool, 32 * MIB)
    address = tensor.data_ptr()
    tensor.record_stream(torch.cuda.Stream())
    del tensor
    torch.cuda.synchronize()
    assert in_pool(pool, 32 * MIB).data_ptr() == address


def test_a_programs_allocator_gives_segments_and_gets_them_back_with_the_pool():
    source, out = source_of_segments()
    pool = MemPool(source)
    assert out == {}
    tensors = [in_pool(pool, MIB) for _ in range(3)]
    assert list(out.values()) == [2 * MIB] * 2
    assert [each["is_expandable"] for each in pool.snapshot()] == [False] * 2
    assert segment_of(empty(MIB))["is_expandable"]
    tensors.clear()
    del pool
    assert out == {}


def test_a_tensor_outlives_its_pool_and_that_pools_allocator():
    source, out = source_of_segments()
    tensor = in_pool(MemPool(source), 16)
    del source
    torch.cuda.empty_cache()
    assert list(out) == [tensor.data_ptr()]
    del tensor
    torch.cuda.empty_cache()
    assert out == {}


def test_only_a_live_pool_that_offers_its_memory_lends_it_at_the_limit():
    source, _ = source_of_segments()
    set_limit(80 * MIB)
    in_pool(MemPool(source, use_on_oom=True), 40 * MIB)
    keeper, lender = MemPool(source), MemPool(source, use_on_oom=True)
    in_pool(keeper, 40 * MIB)
    address = in_pool(lender, 40 * MIB).data_ptr()
    borrowed = empty(30 * MIB)
    assert borrowed.data_ptr() == address
    assert torch.cuda.memory_stats()["num_ooms"] == 0
    with pytest.raises(torch.OutOfMemoryError):
        empty(30 * MIB)
    assert torch.cuda.memory_stats()["num_ooms"] == 1
    del borrowed
    assert in_pool(lender, 20 * MIB).data_ptr() == address


@pytest.mark.parametrize("custom", [False, True])
def test_no_split_gives_each_block_a_segment_that_is_reused_whole(custom):
    source, out = source_of_segments()
    pool = MemPool(source if custom else None, no_split=True)
    tensors = [in_pool(pool, size) for size in (512, 512, 24 * MIB)]
    address = tensors.pop().data_ptr()
    tensors += [in_pool(pool, 5 * MIB), in_pool(pool, 23 * MIB)]
    assert tensors[-1].data_ptr() == address
    assert [len(segment["blocks"]) for segment in pool.snapshot()] == [1] * 4
    assert set(out) == ({tensor.data_ptr() for tensor in tensors} if custom else set())


@pytest.mark.needs_gpu("symmetric memory")
def test_pytorchs_pool_of_symmetric_memory_works():
    from torch.distributed import _symmetric_memory

    pool = _symmetric_memory.get_mem_pool(torch.device("cuda", 0))
    tensors = [in_pool(pool, 4096).fill_(mark) for mark in (1, 2)]
    assert {segment["address"] for segment in pool.snapshot()} == {t.data_ptr() for t in tensors}
    assert not KERNELS_RUN or [tensor.unique().item() for tensor in tensors] == [1, 2]


def test_pools_made_on_several_threads_are_distinct():
    with ThreadPoolExecutor(4) as threads:
        pools = list(threads.map(lambda _: MemPool(), range(8)))
    assert len({pool.id for pool in pools} | {torch.cuda.graph_pool_handle()}) == 9
    assert [pool.use_count() for pool in pools] == [1] * 8


def test_deleting_a_pool_leaves_the_default_pools_cache():
    pool = MemPool()
    in_pool(pool, 6 * MIB)
    empty(4 * MIB)
    del pool
    assert [each["segment_pool_id"] for each in torch.cuda.memory_snapshot()] == [DEFAULT_POOL]


def test_a_thread_allocates_in_a_graphs_pool_while_another_does_not():
    def requests():
        for _ in range(20):
            kept = [empty(10 * MIB) for _ in range(3)]
        return {tensor.data_ptr() for tensor in kept}, kept

    def in_the_pool():
        torch._C._cuda_beginAllocateCurrentThreadToPool(0, pool)
        try:
            return requests()
        finally:
            torch._C._cuda_endAllocateToPool(0, pool)
            torch._C._cuda_releasePool(0, pool)

    graph = capture(lambda: empty(1).fill_(1))[0]
    pool = graph.pool()
    with ThreadPoolExecutor(2) as threads:
        inside, outside = threads.map(lambda work: work(), (in_the_pool, requests))
    assert live_in(pool) == inside[0]
    assert live_in(DEFAULT_POOL) >= outside[0]
    del graph, inside
    torch.cuda.empty_cache()
    assert segments_of(pool) == []


@pytest.mark.parametrize("custom", [False, True])
def test_a_graph_can_be_captured_into_a_pool_and_outlive_it(custom):
    pool = MemPool(source_of_segments()[0] if custom else None)
    identity = pool.id
    graph, result = capture(lambda: empty(MIB).fill_(3) + 1, identity)
    assert pool.use_count() == 2
    del pool
    graph.replay()
    assert live_in(identity) == {result.data_ptr()}
    assert not KERNELS_RUN or result.unique().tolist() == [4]


@pytest.mark.uninstalled
def test_the_pluggable_pair_serves_one_pool():
    pool = MemPool(pagequilt.torch.pluggable().allocator())
    inside, _outside = in_pool(pool, 40 * MIB), empty(60 * MIB)
    behind = pagequilt.torch.allocator()
    assert behind.stats()["requested_bytes.all.current"] == 40 * MIB
    with pytest.raises(torch.OutOfMemoryError):
        in_pool(pool, 1 << 42)
    assert inside.fill_(1).cpu().all()
    del inside, pool
    assert behind.trim() >= 40 * MIB


def test_the_pluggable_pair_is_not_offered_beside_the_backend():
    with pytest.raises(pagequilt.Error, match="already serves"):
        pagequilt.torch.pluggable()


def pool_of_nccl():
    """What a process group's `mem_allocator` makes, which PyTorch offers only with multicast."""
    nccl, pointer = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p

    @ctypes.CFUNCTYPE(pointer, ctypes.c_size_t, ctypes.c_int, pointer)
    def take(length, _device, _stream):
        nccl.ncclMemAlloc(ctypes.byref(address := pointer()), ctypes.c_size_t(length))
        return address.value

    @ctypes.CFUNCTYPE(None, pointer, ctypes.c_size_t, ctypes.c_int, pointer)
    def give_back(address, _length, _device, _stream):
        nccl.ncclMemFree(pointer(address))

    return MemPool(custom_allocator(take, give_back))


@pytest.mark.needs_gpu("NCCL")
@pytest.mark.parametrize("make", [MemPool, pagequilt.torch.shareable_pool, pool_of_nccl])
def test_nccl_registers_a_pools_segments_from_before_and_after(make):
    device, distributed = torch.device("cuda", 0), torch.distributed
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group(
        "nccl", store=distributed.HashStore(), rank=0, world_size=1, device_id=device
    )
    backend, pool = distributed.group.WORLD._get_backend(device), make()
    tensors = [in_pool(pool, size * MIB).fill_(size) for size in (1, 30)]
    backend.register_mem_pool(pool)
    tensors.append(in_pool(pool, 40 * MIB).fill_(40))
    for tensor in tensors:
        distributed.all_reduce(tensor)
        assert tensor.unique().item() == tensor.numel() // MIB
    # This fails for a segment that was never registered.
    backend.deregister_mem_pool(pool)
    distributed.destroy_process_group()
