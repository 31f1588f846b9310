"""What working programs assume of PyTorch's allocator. Each test runs on that, and on pagequilt."""

import ctypes
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import MIB, capture, empty, keep_busy, ones

PER_THREAD_STREAM = 2


@pytest.fixture(
    autouse=True, params=[pytest.param("pytorch", marks=pytest.mark.uninstalled), "pagequilt"]
)
def allocator():
    pass


def post_a_receive():
    """Like a pipeline stage's early `irecv`, this outlasts whatever the test does next."""
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(4 * 10**10)
        return torch.cuda.current_stream().record_event()


def values(tensor):
    return {int(each) for each in tensor.cpu().aminmax()}


def fill_free_memory(value):
    """Makes requests that no cached block fits, and that take whatever memory may move."""
    return [empty(size * MIB).fill_(value) for size in (3, 30, 100, 200)]


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(text, marks=pytest.mark.settings(text))
        for text in ("", "expandable_segments:False", "device_fence:False")
    ],
)
def test_requests_short_of_the_limit_do_not_wait_for_a_pending_receive(settings):
    for size in range(12, 40, 4):
        empty(size * MIB)
    torch.cuda.synchronize()
    receive, sizes, live = post_a_receive(), random.Random(0), {}
    for _ in range(3000):
        live[sizes.randrange(8)] = empty(sizes.randrange(64 * MIB))
    assert not receive.query()


def test_emptying_an_empty_cache_does_not_wait_for_a_pending_receive():
    empty(30 * MIB)
    torch.cuda.empty_cache()
    receive = post_a_receive()
    torch.cuda.empty_cache()
    assert not receive.query()


def test_a_hopeless_request_does_not_wait_for_a_pending_receive():
    receive = post_a_receive()
    with pytest.raises(torch.OutOfMemoryError):
        empty(2 * torch.cuda.mem_get_info()[1])
    assert not receive.query()


def test_deleting_an_unused_pool_does_not_wait_for_a_pending_receive():
    receive = post_a_receive()
    pool = torch.cuda.MemPool()
    del pool
    assert not receive.query()


def test_a_graph_keeps_working_after_its_streams_warm_up_buffer_is_dropped():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        buffers = [empty(32 * MIB)]
    graph, copy = capture(lambda: buffers[0].fill_(1).clone(), stream=side)
    buffers.clear()
    others = fill_free_memory(7)
    graph.replay()
    assert values(copy) == {1}
    assert [values(other) for other in others] == [{7}] * len(others)


@pytest.mark.needs_gpu("cuBLAS")
def test_a_graph_keeps_working_after_cublas_workspaces_are_cleared():
    """`torch.compile` clears them whenever it records. A product this long needs its workspace."""
    side, rows = torch.cuda.Stream(), ones(64 << 16).view(64, -1).half() / 256
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        rows @ rows.T
    graph, product = capture(lambda: rows @ rows.T, stream=side)
    torch._C._cuda_clearCublasWorkspaces()
    others = fill_free_memory(7)
    graph.replay()
    assert values(product) == {1}
    assert [values(other) for other in others] == [{7}] * len(others)


def test_a_capture_survives_the_gap_between_its_scopes():
    """PyTorch ends and reopens a capture's scope around each conditional node."""
    source, pool, other = ones(), torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def miss():
        with torch.cuda.stream(other):
            for size in (20, 40, 80):
                empty(size * MIB)

    def with_a_gap():
        torch._C._cuda_endAllocateToPool(0, pool)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(miss).result()
        torch._C._cuda_beginAllocateCurrentStreamToPool(0, pool)
        return source.clone()

    graph, result = capture(with_a_gap, pool, capture_error_mode="thread_local")
    graph.replay()
    assert values(result) == {1}


def test_an_external_stream_can_make_its_first_request_in_a_capture():
    source, raw = ones(), ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(raw), 1) == 0
    joined = torch.cuda.ExternalStream(raw.value)

    def on_the_external_stream():
        origin = torch.cuda.current_stream()
        joined.wait_stream(origin)
        with torch.cuda.stream(joined):
            result = source.clone()
        origin.wait_stream(joined)
        return result

    graph, result = capture(on_the_external_stream)
    graph.replay()
    assert values(result) == {1}


@pytest.mark.needs_gpu("the per-thread default stream")
def test_the_per_thread_default_stream_serves_tensors():
    with torch.cuda.stream(torch.cuda.ExternalStream(PER_THREAD_STREAM)):
        source = ones()
        keep_busy()
        result = source.clone()
        del source
        fill_free_memory(7)
        assert values(result) == {1}


def test_a_stream_under_two_names_reuses_its_own_memory():
    stream, pool = torch.cuda.Stream(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        with torch.cuda.stream(stream):
            address = empty(30 * MIB).data_ptr()
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.cuda_stream)):
            assert empty(30 * MIB).data_ptr() == address


def test_recording_one_reader_does_not_expose_a_tensor_to_another():
    owner, recorded, reader = (torch.cuda.Stream() for _ in range(3))
    copy = empty(64 * MIB).fill_(0)
    torch.cuda._sleep(1)
    with torch.cuda.stream(owner):
        source = empty(64 * MIB).fill_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(reader):
        keep_busy()
        copy.copy_(source)
    source.record_stream(recorded)
    del source
    others = fill_free_memory(7)
    torch.cuda.synchronize()
    assert values(copy) == {1}
    assert values(others[-1]) == {7}
