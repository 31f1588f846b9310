"""Trackers, callbacks and numbers that C++ libraries such as NCCL's process group rely on."""

import ctypes
import os
import random
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_int, c_int64, c_size_t
from pathlib import Path

import pagequilt
import pytest
import torch
from pagequilt import _toolchain
from support import MIB, empty, set_limit
from test_pools import in_pool, source_of_segments
from torch.cuda import MemPool

ALLOC, FREE_REQUESTED, FREE_COMPLETED, SEGMENT_ALLOC, SEGMENT_FREE = range(5)
KEPT_ALIVE = []


@pytest.fixture(scope="module")
def probe_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("probe") / "probe.so"
    source = Path(__file__).with_name("probe.cpp")
    command = [*_toolchain.compiler(), "-shared", "-fPIC", *_toolchain.flags(torch), source]
    subprocess.run([*command, *_toolchain.libraries(torch), "-o", path], check=True)
    return path


def attach(probe_path, name, signature, callback):
    torch.cuda.init()
    KEPT_ALIVE.append(ctypes.CFUNCTYPE(*signature)(callback))
    getattr(ctypes.CDLL(probe_path), name)(KEPT_ALIVE[-1])


def track(probe_path, tracker):
    attach(probe_path, "track", (None, c_int, c_size_t, c_size_t, c_size_t), tracker)


def another_thread_gets_on():
    """Whether a second thread can use the allocator while this one is in a callback."""

    def work():
        empty(512)
        with torch.cuda.use_mem_pool(KEPT_ALIVE[0]):
            return len(torch.cuda.memory_snapshot())

    return ThreadPoolExecutor(1).submit(work).exception(timeout=60) is None


def prepare_for_another_thread():
    torch.cuda.memory._record_memory_history(context=None)
    KEPT_ALIVE.extend([MemPool(), empty(512)])


@pytest.mark.since("2.11")
@pytest.mark.parametrize("descending", [False, True])
def test_a_pools_segments_are_numbered_in_order_of_creation(probe_path, descending):
    pool, tensors = MemPool(source_of_segments(descending)[0]), []
    for size in (30, 1, 50, 20):
        tensors.append(in_pool(pool, size * MIB))
        # Ranks differ in what else they allocate.
        KEPT_ALIVE.append(in_pool(MemPool(), size * MIB))
    number = ctypes.CDLL(probe_path).creation_number
    assert [number(c_size_t(tensor.data_ptr())) for tensor in tensors] == [0, 1, 2, 3]
    assert number(c_size_t(empty(MIB).data_ptr())) >= 0


def test_a_tracker_hears_of_a_segment_while_it_exists_and_with_its_pool(probe_path):
    source, out = source_of_segments()
    pool, heard = MemPool(source), []
    earlier = in_pool(pool, 30 * MIB)
    track(probe_path, lambda action, at, size, owner: heard.append((action, out.get(at), owner)))
    later = in_pool(pool, 40 * MIB)
    owner = pool.id[1]
    assert heard == [(SEGMENT_ALLOC, 40 * MIB, owner), (ALLOC, 40 * MIB, owner)]
    del earlier, later, pool
    released = sorted(each for each in heard if each[0] == SEGMENT_FREE)
    assert released == [(SEGMENT_FREE, size * MIB, owner) for size in (30, 40)]
    assert out == {}


@pytest.mark.settings("expandable_segments:False")
@pytest.mark.parametrize("moment", [SEGMENT_ALLOC, ALLOC, FREE_REQUESTED, SEGMENT_FREE])
def test_no_lock_is_held_while_a_tracker_runs(probe_path, moment):
    def tracker(action, _address, size, _pool):
        if (action, size) == (moment, 30 * MIB):
            answers.append(another_thread_gets_on())

    answers = []
    prepare_for_another_thread()
    track(probe_path, tracker)
    empty(30 * MIB)
    torch.cuda.empty_cache()
    assert answers == [True]


def test_no_lock_is_held_while_a_callback_frees_memory(probe_path):
    def callback():
        answers.append(another_thread_gets_on())
        return bool(cache) and cache.pop() is not None

    prepare_for_another_thread()
    set_limit(100 * MIB)
    answers, cache = [], [empty(20 * MIB) for _ in range(4)]
    attach(probe_path, "on_reclaim", (c_bool,), callback)
    assert empty(50 * MIB).numel() == 50 * MIB
    assert (answers, len(cache)) == ([True, True], 2)


def test_a_callback_that_asks_for_memory_gets_an_error_and_so_does_the_request(probe_path):
    def callback():
        with pytest.raises(RuntimeError) as refusal:
            empty(60 * MIB)
        refusals.append(refusal)
        return False

    set_limit(100 * MIB)
    refusals, _kept = [], empty(80 * MIB)
    attach(probe_path, "on_reclaim", (c_bool,), callback)
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 50\.00 MiB.*is live"):
        empty(50 * MIB)
    assert len(refusals) == 1


@pytest.mark.parametrize(
    "_backing",
    [
        pytest.param(text, marks=pytest.mark.settings(text))
        for text in ("slack:0", "expandable_segments:False", "backend:cudaMallocAsync")
    ],
)
def test_the_history_of_several_threads_never_has_an_address_twice(_backing):
    def churn(seed):
        rng, live = random.Random(seed), []
        for step in range(400):
            live.append(empty(rng.choice([512, MIB, 3 * MIB, 20 * MIB])))
            del live[: rng.randrange(3)]
            if step % 100 == 0:
                torch.cuda.empty_cache()

    torch.cuda.memory._record_memory_history(context=None)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    torch.cuda.empty_cache()
    entries = torch.cuda.memory._snapshot()["device_traces"][0]
    assert sum(each["action"] == "alloc" for each in entries) == 1600
    for begin, end in [("alloc", "free_completed"), ("segment_alloc", "segment_free")]:
        live = set()
        for entry in (each for each in entries if each["action"] in (begin, end)):
            assert (entry["addr"] in live) == (entry["action"] == end)
            live ^= {entry["addr"]}
        assert not live


@pytest.mark.since("2.12")
def test_early_refusal_keeps_to_its_fraction_and_tells_its_own_observers(probe_path):
    seen, fraction = [], 100 * MIB / torch.cuda.mem_get_info()[1]
    signature = None, c_int64, c_size_t, c_size_t, c_size_t
    attach(probe_path, "on_rejection", signature, lambda *facts: seen.append(facts[:3]))
    kept, change = empty(60 * MIB), torch._C._accelerator_setAllocatorSettings
    change(f"throw_on_cudamalloc_oom:True,per_process_memory_fraction:{fraction}")
    with pytest.raises(torch.OutOfMemoryError, match="preemptively rejected"):
        empty(60 * MIB)
    stats = torch.cuda.memory_stats()
    assert (stats["num_oom_rejections"], stats["num_ooms"]) == (1, 0)
    assert seen == [(0, 60 * MIB, kept.numel())]
    assert torch.cuda.get_per_process_memory_fraction() == 1
    change("throw_on_cudamalloc_oom:False")
    assert empty(60 * MIB).numel() == 60 * MIB


@pytest.mark.since("2.13")
def test_a_capture_that_is_only_marked_is_declared_until_its_mark_ends(probe_path):
    empty(64 * MIB)
    probe = ctypes.CDLL(probe_path)
    probe.mark_capture(True)
    assert pagequilt.torch.allocator().trim() == 0
    probe.mark_capture(False)
    assert pagequilt.torch.allocator().trim() == 64 * MIB


@pytest.mark.uninstalled
def test_a_key_that_only_pytorch_knows_is_one_warning(probe_path):
    ctypes.CDLL(probe_path).add_key(b"newer_key")
    del os.environ["PAGEQUILT_CONF"]
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "newer_key:[a:1,b:2],roundup_power2_divisions:2"
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        pagequilt.torch.install()
        empty(70 * MIB)
    assert [
        "newer_key" in str(each.message) for each in warned if "pagequilt" in str(each.message)
    ] == [True]
    assert torch.cuda.max_memory_allocated() == 96 * MIB
