"""CuPy's arrays, streams, limits and graphs."""

import gc
import importlib.util
import os
from concurrent.futures import ThreadPoolExecutor

import pagequilt
import pytest
import torch
from support import MIB, capture, keep_busy

pytestmark = [
    pytest.mark.uninstalled,
    pytest.mark.needs_gpu("what CuPy's own copy of the runtime needs"),
    pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="CuPy is not installed"),
]


def installed():
    import cupy

    pagequilt.cupy.install()
    return cupy, pagequilt.cupy.allocator()


def reserved(allocator):
    return allocator.stats()["reserved_bytes.all.current"]


def filled(cupy, megabytes, value):
    """An array of bytes. Filling it loads no kernel, which could wait for the device."""
    array = cupy.empty(megabytes * MIB, cupy.uint8)
    array.data.memset_async(value, array.nbytes)
    return array


def values(array):
    on_host = array.get()
    return {int(on_host.min()), int(on_host.max())}


def occupy(stream):
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        keep_busy()


def churn(cupy):
    """Makes requests that no cached block fits, and that take whatever memory may move."""
    return [filled(cupy, megabytes, 7) for megabytes in (3, 30, 100)]


def captured(stream, function, *mode):
    with stream:
        stream.begin_capture(*mode)
        result = function()
        return stream.end_capture(), result


def test_arrays_come_from_pagequilt_and_go_back():
    cupy, allocator = installed()
    array = cupy.arange(MIB, dtype=cupy.int64)
    assert allocator.stats()["requested_bytes.all.current"] == 8 * MIB
    assert int((array * 2).sum()) == MIB * (MIB - 1)
    assert cupy.empty(0).size == cupy.get_default_memory_pool().total_bytes() == 0
    del array
    allocator.trim()
    assert allocator.stats()["reserved_bytes.all.current"] == 0


@pytest.mark.settings("limit:64MiB")
def test_running_out_collects_cycles_and_then_raises_cupys_error():
    cupy, _ = installed()
    cycle = [cupy.empty(48 * MIB, cupy.uint8)]
    cycle.append(cycle)
    del cycle
    kept = cupy.empty(48 * MIB, cupy.uint8)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty_like(kept)


@pytest.mark.settings("limit:256MiB")
def test_memory_passes_between_streams_that_come_and_go():
    cupy, allocator = installed()
    for mark in range(50):
        with cupy.cuda.Stream(non_blocking=True):
            array = cupy.full(16 * MIB, mark, cupy.int32)
            assert int(array.min()) == int(array.max()) == mark
    del array
    allocator.trim()
    assert allocator.stats()["reserved_bytes.all.current"] == 0


@pytest.mark.parametrize("then", ["requests", "free_all_blocks"])
def test_a_dropped_array_is_safe_for_a_reader_on_another_stream(then):
    cupy, _ = installed()
    owner, reader, third = (cupy.cuda.Stream(non_blocking=True) for _ in range(3))
    with owner:
        source, copy = filled(cupy, 64, 1), filled(cupy, 64, 0)
    reader.wait_event(owner.record())
    occupy(reader)
    copy.data.copy_from_device_async(source.data, source.nbytes, reader)
    del source
    if then == "free_all_blocks":
        cupy.get_default_memory_pool().free_all_blocks()
    with third:
        others = churn(cupy)
    cupy.cuda.Device().synchronize()
    assert values(copy) == {1}
    assert [values(other) for other in others] == [{7}] * len(others)


@pytest.mark.filterwarnings("ignore:ExternalStream is deprecated")
def test_a_busy_external_stream_keeps_its_cache_from_one_wrapper_to_the_next():
    cupy, allocator = installed()
    theirs = torch.cuda.Stream()
    with torch.cuda.stream(theirs):
        keep_busy()
    for _ in range(100):
        with cupy.cuda.ExternalStream(theirs.cuda_stream):
            filled(cupy, 64, 1)
    assert reserved(allocator) == 64 * MIB


@pytest.mark.filterwarnings("ignore:ExternalStream is deprecated")
def test_an_external_stream_inherits_nothing_from_a_destroyed_one():
    cupy, _ = installed()
    runtime, copy = cupy.cuda.runtime, filled(cupy, 64, 0)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.ExternalStream(runtime.streamCreateWithFlags(1)) as first:
        source = filled(cupy, 64, 1)
        occupy(first)
        copy.data.copy_from_device_async(source.data, source.nbytes)
    runtime.streamDestroy(first.ptr)
    del source
    with cupy.cuda.ExternalStream(runtime.streamCreateWithFlags(1)):
        other = filled(cupy, 64, 7)
    cupy.cuda.Device().synchronize()
    assert (values(copy), values(other)) == ({1}, {7})


def test_each_thread_has_its_own_per_thread_default_stream():
    cupy, _ = installed()

    def on_this_threads_stream(function):
        with cupy.cuda.Stream.ptds:
            return function()

    def copy_slowly():
        source, copy = filled(cupy, 64, 1), filled(cupy, 64, 0)
        occupy(cupy.cuda.Stream.ptds)
        copy.data.copy_from_device_async(source.data, source.nbytes)
        return copy

    copy = on_this_threads_stream(copy_slowly)
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(on_this_threads_stream, lambda: filled(cupy, 64, 7)).result()
    cupy.cuda.Device().synchronize()
    assert (values(copy), values(other)) == ({1}, {7})


def test_a_kernel_reads_an_array_on_another_gpu():
    cupy, _ = installed()
    runtime = cupy.cuda.runtime
    if runtime.getDeviceCount() < 2 or not runtime.deviceCanAccessPeer(1, 0):
        pytest.skip("there is no second GPU that can reach the first")
    array = filled(cupy, 64, 1)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Device(1):
        assert values(array + 1) == {2}


@pytest.mark.parametrize("text", [str(64 * MIB), "1%"])
def test_cupys_variable_sets_the_limit(text):
    os.environ["CUPY_GPU_MEMORY_LIMIT"] = text
    cupy, allocator = installed()
    limit = cupy.cuda.runtime.memGetInfo()[1] // 100 if text == "1%" else int(text)
    assert allocator.stats()["limit"] == limit
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match=f"limit set to: {limit:,}"):
        cupy.empty(limit + 1, cupy.uint8)


@pytest.mark.settings("limit:128MiB")
def test_the_lower_of_cupys_limit_and_the_settings_holds():
    cupy, allocator = installed()
    for given, holds in [(64, 64), (256, 128), (32, 32), (0, 128)]:
        cupy.get_default_memory_pool().set_limit(size=given * MIB)
        assert allocator.stats()["limit"] == holds * MIB


def test_freeing_all_blocks_gives_memory_back():
    cupy, allocator = installed()
    filled(cupy, 64, 1)
    cupy.get_default_memory_pool().free_all_blocks()
    assert reserved(allocator) == 0


def test_what_the_settings_leave_out_is_a_warning():
    del os.environ["PAGEQUILT_CONF"]
    os.environ["PYTORCH_ALLOC_CONF"] = "from_a_later_release:1"
    with pytest.warns(UserWarning, match="from_a_later_release"):
        installed()


@pytest.mark.parametrize("kind", [{}, {"non_blocking": True}, {"ptds": True}], ids=str)
def test_a_graphs_temporaries_last_as_long_as_the_graph(kind):
    cupy, allocator = installed()
    source, stream = filled(cupy, 32, 1), cupy.cuda.Stream(**kind)
    (source + source) + source
    graph, result = captured(stream, lambda: (source + source) + source)
    allocator.trim()
    others = churn(cupy)
    with stream:
        others += churn(cupy)
    cupy.cuda.Device().synchronize()
    graph.launch(stream)
    stream.synchronize()
    assert values(result) == {3}
    assert [values(other) for other in others] == [{7}] * len(others)
    del graph, result, others
    allocator.trim()
    assert reserved(allocator) == source.nbytes


def test_a_stream_that_joins_a_capture_keeps_its_temporaries_too():
    cupy, allocator = installed()
    origin, joined = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    result = filled(cupy, 32, 0)

    def branch():
        joined.wait_event(origin.record())
        with joined:
            temporary = filled(cupy, 32, 5)
            result.data.copy_from_device_async(temporary.data, result.nbytes)
        origin.wait_event(joined.record())

    graph, _ = captured(origin, branch)
    allocator.trim()
    graph.launch(origin)
    origin.synchronize()
    assert values(result) == {5}


@pytest.mark.parametrize("mode", ["Global", "ThreadLocal", "Relaxed"])
def test_another_threads_requests_do_not_break_a_capture(mode):
    cupy, allocator = installed()
    stream, other = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    result = filled(cupy, 1, 0)
    cupy.cuda.Device().synchronize()

    def miss():
        with other:
            for megabytes in (20, 40, 80):
                cupy.empty(megabytes * MIB, cupy.uint8)
        allocator.trim()

    def meanwhile():
        with ThreadPoolExecutor(1) as thread:
            thread.submit(miss).result()
        result.data.memset_async(5, result.nbytes)

    graph, _ = captured(stream, meanwhile, getattr(cupy.cuda.runtime, f"streamCaptureMode{mode}"))
    graph.launch(stream)
    stream.synchronize()
    assert values(result) == {5}


@pytest.mark.parametrize("failure", ["refused", "invalidated", "abandoned"])
def test_a_failed_capture_leaves_nothing_behind(failure):
    cupy, allocator = installed()
    stream = cupy.cuda.Stream(non_blocking=True)
    if failure == "refused":
        with pytest.raises(RuntimeError, match="default"):
            cupy.cuda.Stream.null.begin_capture()
    else:
        with stream:
            stream.begin_capture()
            filled(cupy, 32, 1)
    if failure == "invalidated":
        with pytest.raises(RuntimeError):
            stream.synchronize()
        with pytest.raises(RuntimeError):
            stream.end_capture()
    if failure == "abandoned":
        del stream
    gc.collect()
    filled(cupy, 64, 1)
    allocator.trim()
    assert reserved(allocator) == 0


def test_cupys_requests_do_not_break_a_capture_of_pytorchs_and_can_join_it():
    pagequilt.torch.install()
    cupy, allocator = installed()
    result = filled(cupy, 32, 0)
    cupy.cuda.Device().synchronize()

    def with_cupy():
        for megabytes in (20, 40, 80):
            cupy.empty(megabytes * MIB, cupy.uint8)
        with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
            temporary = filled(cupy, 32, 5)
            result.data.copy_from_device_async(temporary.data, result.nbytes)

    graph, _ = capture(with_cupy)
    gc.collect()
    allocator.trim()
    graph.replay()
    assert values(result) == {5}
