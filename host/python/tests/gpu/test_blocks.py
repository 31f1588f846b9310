"""Requests, statistics, limits and streams."""

import ctypes
import random
from concurrent.futures import ThreadPoolExecutor

import pagequilt
import pytest
import torch
from support import MIB, assert_statistics_match_the_snapshot, empty, keep_busy, set_limit, stat


def test_both_of_pytorchs_interfaces_reach_pagequilt():
    pagequilt.torch.install()
    kept = empty(1000)
    assert torch.cuda.get_allocator_backend() == "pagequilt"
    assert torch.accelerator.memory_allocated() == torch.cuda.memory_allocated() == 1024
    assert stat("requested_bytes.all.current") == kept.numel()
    del kept
    torch.accelerator.empty_cache()
    assert stat("reserved_bytes.all.current") == 0


@pytest.mark.uninstalled
def test_installing_after_cuda_is_in_use_is_refused():
    empty(1)
    with pytest.raises(pagequilt.Error, match="too late"):
        pagequilt.torch.install()
    assert torch.cuda.get_allocator_backend() == "native"


def test_statistics_follow_each_request_and_reset_apart():
    assert empty(0).data_ptr() == 0
    assert torch.cuda.max_memory_reserved() == 0
    tensors = []
    for size in (1, 513, MIB, MIB + 1, 30 * MIB):
        before = torch.cuda.memory_allocated()
        tensors.append(empty(size))
        assert torch.cuda.memory_allocated() - before == -(-size // 512) * 512
        assert_statistics_match_the_snapshot()
    peak, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    del tensors[-1]
    assert (torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved()) == (peak, reserved)
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == peak - 30 * MIB
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == 5
    torch.cuda.reset_accumulated_memory_stats()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == 0
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved
    assert_statistics_match_the_snapshot()
    assert "Allocated memory" in torch.cuda.memory_summary()


@pytest.mark.parametrize("size", [1 << 42, 1 << 62])
def test_a_request_beyond_the_device_raises_and_tells_observers(size):
    torch.cuda.init()
    seen = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *facts: seen.append(facts))
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\. Tried to allocate"):
        empty(size)
    assert [facts[:2] for facts in seen] == [(0, size)]
    assert torch.cuda.memory_stats()["num_ooms"] == 1
    assert empty(1).fill_(7).item() == 7


def test_the_fraction_is_a_limit_under_which_all_cached_memory_is_usable():
    assert torch.cuda.get_per_process_memory_fraction() == 1
    with pytest.raises(ValueError, match="Invalid fraction"):
        torch.cuda.set_per_process_memory_fraction(1.5)
    set_limit(512 * MIB)
    tensors = [empty(64 * MIB) for _ in range(8)]
    with pytest.raises(torch.OutOfMemoryError, match=r"512\.00 MiB is live"):
        empty(64 * MIB)
    del tensors[::2]
    with torch.cuda.stream(torch.cuda.Stream()):
        empty(256 * MIB)
    assert torch.cuda.max_memory_reserved() == 512 * MIB


@pytest.mark.settings("per_process_memory_fraction:0.5,roundup_power2_divisions:4")
def test_pytorchs_settings_apply():
    assert torch.cuda.get_per_process_memory_fraction() == 0.5
    empty(84 * MIB)
    assert torch.cuda.max_memory_allocated() == 96 * MIB


@pytest.mark.settings("expandable_segments:False,max_split_size_mb:40")
def test_a_large_plain_segment_is_not_split():
    empty(100 * MIB)
    kept = empty(15 * MIB)
    assert torch.cuda.memory_reserved() > 100 * MIB + kept.numel()
    assert not any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


@pytest.mark.settings("expandable_segments:False,limit:200MiB,garbage_collection_threshold:0.5")
def test_idle_memory_is_collected_above_the_threshold():
    empty(60 * MIB)
    torch.cuda.synchronize()
    empty(80 * MIB)
    assert torch.cuda.memory_reserved() == 80 * MIB


def test_raw_blocks_are_counted_unless_caching_is_off():
    address = torch.cuda.caching_allocator_alloc(MIB, stream=torch.cuda.Stream())
    assert torch.cuda.memory_allocated() == MIB
    torch.cuda.caching_allocator_delete(address)
    with pytest.raises(RuntimeError, match="already free"):
        torch.cuda.caching_allocator_delete(address)
    torch.cuda.caching_allocator_enable(False)
    uncached = empty(MIB)
    torch.cuda.caching_allocator_enable(True)
    assert torch.cuda.memory_allocated() == 0
    assert uncached.fill_(1).sum().item() == MIB


def churn(seed, steps=1500):
    """Random requests, each checked for its own mark before it is freed."""
    rng, live, wrong = random.Random(seed), [], torch.zeros((), dtype=torch.int64, device="cuda")
    for step in range(steps):
        if len(live) > rng.randrange(24):
            mark, tensor = live.pop(rng.randrange(len(live)))
            wrong += (tensor != mark).any()
        else:
            mark = seed * steps + step
            length = int(2 ** rng.uniform(4, 25))
            live.append((mark, torch.full((length,), mark, dtype=torch.int32, device="cuda")))
        if rng.random() < 0.002:
            torch.cuda.empty_cache()
    return wrong.item()


@pytest.mark.parametrize(
    "_backing",
    [
        pytest.param(text, marks=pytest.mark.settings(text))
        for text in ("slack:0", "cross_stream:wait", "expandable_segments:False")
    ]
    + [pytest.param("ordered", marks=pytest.mark.settings("backend:cudaMallocAsync"))],
)
def test_threads_on_their_own_streams_never_share_a_byte(_backing):
    def on_a_stream(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            return churn(seed)

    torch.cuda.init()
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(on_a_stream, range(3))) == [0, 0, 0]
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@pytest.mark.settings("slack:0")
def test_contents_survive_pages_moving_under_queued_work():
    assert churn(1, steps=4000) == 0
    assert stat("page_moves") > 0


@pytest.mark.parametrize("offset", [0, 4096])
def test_a_block_recorded_on_a_busy_stream_is_not_reused_until_that_ends(offset):
    source, copy, side = empty(8 * MIB).fill_(1), empty(8 * MIB), torch.cuda.Stream()
    address = source.data_ptr()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        keep_busy()
        copy.copy_(source)
    source[offset:].record_stream(side)
    del source
    other = empty(8 * MIB).fill_(2)
    assert other.data_ptr() != address
    assert torch.cuda.memory_stats()["active.all.current"] == 3
    assert_statistics_match_the_snapshot()
    side.synchronize()
    assert copy.max().item() == 1
    torch.cuda.empty_cache()
    assert torch.cuda.memory_stats()["active.all.current"] == 2


def test_a_stream_reuses_its_block_at_once_and_others_once_it_is_finished():
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(first):
        address = empty(512 * MIB).data_ptr()
        keep_busy()
        assert empty(512 * MIB).data_ptr() == address
    with torch.cuda.stream(second):
        kept = empty(512 * MIB)
        assert kept.data_ptr() != address
        first.synchronize()
        empty(512 * MIB)
    assert torch.cuda.max_memory_reserved() < 1100 * MIB


def test_an_external_stream_may_be_destroyed_before_its_tensors():
    driver, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    torch.cuda.synchronize()
    assert driver.cuStreamCreate(ctypes.byref(raw), 1) == 0
    with torch.cuda.stream(torch.cuda.ExternalStream(raw.value)):
        tensor = empty(64 * MIB).fill_(1)
    assert driver.cuStreamDestroy_v2(raw) == 0
    del tensor
    empty(128 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def test_cudnn_can_search_for_a_plan():
    torch.backends.cudnn.benchmark = True
    convolution, image = torch.nn.Conv2d(8, 8, 3), torch.randn(4, 8, 32, 32)
    expected = convolution(image)
    found = convolution.cuda()(image.cuda())
    torch.testing.assert_close(found.cpu(), expected, atol=1e-2, rtol=1e-2)
