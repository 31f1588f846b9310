"""Requests, statistics and limits."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pagequilt
import pytest
import torch
from support import MIB, assert_statistics_match_the_snapshot, empty, segment_of, set_limit, stat


def test_both_of_pytorchs_interfaces_reach_pagequilt():
    pagequilt.torch.install()
    kept = empty(1000)
    assert torch.cuda.get_allocator_backend() == "pagequilt"
    assert torch.accelerator.memory_allocated() == torch.cuda.memory_allocated() == 1024
    assert stat("requested_bytes.all.current") == kept.numel()
    del kept
    torch.accelerator.empty_cache()
    assert stat("reserved_bytes.all.current") == 0
    assert torch.accelerator.memory_stats()["active_bytes.all.freed"] == 1024
    torch.accelerator.reset_peak_memory_stats()
    assert torch.accelerator.max_memory_reserved() == 0
    with pytest.raises(pagequilt.Error, match="no device 256"):
        pagequilt.torch.allocator(256)


def test_installing_starts_neither_the_driver_nor_triton():
    program = (
        "import ctypes, sys, pagequilt, torch; pagequilt.torch.install();"
        "print(ctypes.CDLL('libcuda.so.1').cuDeviceGetCount(ctypes.byref(ctypes.c_int())));"
        "torch.ones(1, device='cuda'); print('triton' in sys.modules)"
    )
    not_initialised = b"3"
    assert subprocess.check_output([sys.executable, "-c", program]).split() == (
        [not_initialised, b"False"]
    )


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


@pytest.mark.parametrize(
    ("size", "words"),
    [(1 << 42, "4096.00 GiB. GPU 0 has a total"), (1 << 62, "more than 1EB memory")],
)
def test_a_request_beyond_the_device_raises_and_tells_observers(size, words):
    torch.cuda.init()
    seen = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *facts: seen.append(facts))
    with pytest.raises(
        torch.OutOfMemoryError, match=f"^CUDA out of memory. Tried to allocate {words}"
    ):
        empty(size)
    assert [facts[:2] for facts in seen] == [(0, size)]
    assert torch.cuda.memory_stats()["num_ooms"] == 1
    assert empty(1).fill_(7).item() == 7
    torch.cuda.reset_accumulated_memory_stats()
    assert torch.cuda.memory_stats()["num_ooms"] == 0


def test_a_request_that_the_device_refused_fits_once_memory_is_freed():
    # Not all of the device, since other tests share it.
    most = torch.cuda.mem_get_info()[1] * 51 // 100
    first = empty(most)
    with pytest.raises(torch.OutOfMemoryError):
        empty(most)
    del first
    assert empty(most)[-1:].fill_(3).item() == 3


@pytest.mark.parametrize("fraction", [0.0, 0.3125, 1.0])
def test_the_fraction_reads_back(fraction):
    torch.cuda.set_per_process_memory_fraction(fraction)
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(fraction)


def test_memory_comes_in_pages_which_the_statistics_count():
    small, large = empty(1), empty(5 * MIB)
    stats = torch.cuda.memory_stats()
    assert (stats["segment.small_pool.current"], stats["segment.large_pool.current"]) == (1, 3)
    assert [segment_of(each)["total_size"] for each in (small, large)] == [2 * MIB, 6 * MIB]
    assert stats["inactive_split_bytes.all.current"] == 0
    assert stat("stranded_bytes") == 3 * MIB - 512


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
    assert torch.cuda.memory_stats()["num_alloc_retries"] > 0


def test_raw_blocks_are_counted_unless_caching_is_off():
    address = torch.cuda.caching_allocator_alloc(MIB, stream=torch.cuda.Stream())
    assert torch.cuda.memory_allocated() == MIB
    torch.cuda.caching_allocator_delete(address)
    with pytest.raises(RuntimeError, match="already free"):
        torch.cuda.caching_allocator_delete(address)
    torch.cuda.caching_allocator_enable(False)
    uncached = empty(MIB)
    torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(MIB))
    torch.cuda.caching_allocator_enable(True)
    assert torch.cuda.memory_stats()["requested_bytes.all.allocated"] == MIB
    assert torch.cuda.memory_allocated() == 0
    assert uncached.fill_(1).cpu().sum().item() == MIB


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


@pytest.mark.needs_gpu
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


@pytest.mark.needs_gpu
@pytest.mark.settings("slack:0")
def test_contents_survive_pages_moving_under_queued_work():
    assert churn(1, steps=4000) == 0
    assert stat("page_moves") > 0


@pytest.mark.needs_gpu("cuDNN")
def test_cudnn_can_search_for_a_plan():
    torch.backends.cudnn.benchmark = True
    convolution, image = torch.nn.Conv2d(8, 8, 3), torch.randn(4, 8, 32, 32)
    expected = convolution(image)
    found = convolution.cuda()(image.cuda())
    torch.testing.assert_close(found.cpu(), expected, atol=1e-2, rtol=1e-2)


def test_cublas_has_a_counted_workspace_and_products_leave_nothing_else():
    layer, batch = torch.nn.Linear(64, 64).cuda(), torch.ones(8, 64, device="cuda")
    bare = torch.cuda.memory_allocated()
    peaks = []
    with torch.autocast("cuda"), torch.no_grad():
        for _ in range(4):
            layer(batch)
            peaks.append(torch.cuda.max_memory_allocated())
            torch.cuda.reset_peak_memory_stats()
    assert peaks[1] == peaks[2] == peaks[3]
    # Newer releases keep the workspace only during a call.
    assert peaks[3] >= bare + MIB
    torch._C._cuda_clearCublasWorkspaces()
    assert torch.cuda.memory_allocated() == bare


@pytest.mark.needs_gpu("PyTorch's expandable segments")
def test_the_driver_says_of_a_tensor_what_it_says_on_pytorchs_expandable_segments():
    program = (
        "import ctypes, torch; tensor = torch.empty(5 << 20, device='cuda')\n"
        "RDMA_CAPABLE, HANDLE_TYPES = 15, 14\n"
        "def ask(attribute):\n"
        "    answer, address = ctypes.c_uint64(), ctypes.c_void_p(tensor.data_ptr())\n"
        "    driver = ctypes.CDLL('libcuda.so.1')\n"
        "    assert driver.cuPointerGetAttribute(ctypes.byref(answer), attribute, address) == 0\n"
        "    return answer.value\n"
        "print(ask(RDMA_CAPABLE), ask(HANDLE_TYPES) != 0)"
    )

    def answers(prefix):
        return subprocess.check_output([sys.executable, "-c", prefix + program])

    ours = answers("import pagequilt; pagequilt.torch.install(); ")
    assert ours == answers(
        "import os; os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'expandable_segments:True'; "
    )
    assert ours.endswith(b"True\n")
