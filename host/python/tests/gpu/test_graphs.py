"""CUDA graphs and their pools."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    DEFAULT_POOL,
    KERNELS_RUN,
    MIB,
    capture,
    empty,
    keep_busy,
    live_in,
    ones,
    segment_of,
    segments_of,
    set_limit,
    stat,
    warm_up,
)


@pytest.mark.settings("slack:0")
def test_a_graph_replays_after_other_requests_and_a_trim():
    source = ones()
    graph, result = capture(lambda: (source * 2 + 1).square())
    others = [torch.zeros(size * MIB, device="cuda") for size in (4, 4, 30, 100)]
    del others[2:]
    torch.cuda.empty_cache()
    source.fill_(2)
    graph.replay()
    assert not KERNELS_RUN or result.unique().tolist() == [25]
    assert not any(other.cpu().any() for other in others)


@pytest.mark.parametrize("size", [512, MIB, MIB + 512, 10 * MIB - 512, 10 * MIB + 512])
def test_a_result_outlives_its_graph_and_then_the_pool_goes(size):
    source = empty(size).fill_(1)
    graph, result = capture(lambda: source.clone().clone() + 5)
    pool = graph.pool()
    held = segments_of(pool)
    assert sum(segment["active_size"] for segment in held) == size
    torch.cuda.empty_cache()
    assert segments_of(pool) == held
    graph.replay()
    del graph
    torch.cuda.empty_cache()
    one_page = 2 * MIB if size <= MIB else 16 * MIB
    assert [segment["total_size"] for segment in segments_of(pool)] == [one_page]
    assert live_in(pool) == {result.data_ptr()}
    assert not KERNELS_RUN or result.sum().item() == 6 * size
    del result
    torch.cuda.empty_cache()
    assert segments_of(pool) == []


@pytest.mark.parametrize("shared", [False, True])
def test_graphs_reuse_each_others_memory_only_in_a_shared_pool(shared):
    source, pool = ones(), torch.cuda.graph_pool_handle() if shared else None
    scratch = []

    def add_one():
        temporary = source + 1
        scratch.append(temporary.data_ptr())
        source.copy_(temporary)

    graphs = [capture(add_one, pool)[0] for _ in range(3)]
    for graph in graphs:
        graph.replay()
    assert not KERNELS_RUN or source.unique().tolist() == [4]
    assert len(set(scratch)) == (1 if shared else 3)


@pytest.mark.parametrize("shared", [False, True])
def test_a_later_graph_takes_what_an_earlier_one_freed_only_in_their_pool(shared):
    first, results = capture(lambda: [ones(999) * 2])
    pool, address = first.pool() if shared else None, results[0].data_ptr()
    second, total = capture(lambda: results.pop() + 1, pool)
    third, later = capture(lambda: [ones(999), ones(999)], pool)
    assert (address in [tensor.data_ptr() for tensor in later]) == shared
    for graph in (first, second, third):
        graph.replay()
    assert not KERNELS_RUN or total.unique().tolist() == [3]


@pytest.mark.parametrize("keep", [False, True])
def test_a_graph_that_is_reset_lets_its_pool_go_and_can_capture_again(keep):
    graph, total = torch.cuda.CUDAGraph(keep_graph=keep), ones()
    for step in (10, 100):
        with torch.cuda.graph(graph, capture_error_mode="relaxed"):
            total += ones() * step
        pool = graph.pool()
        for _ in range(2):
            if keep:
                graph.instantiate()
            graph.replay()
        graph.reset()
        torch.cuda.empty_cache()
        assert segments_of(pool) == []
    assert not KERNELS_RUN or total.unique().tolist() == [221]


def test_capturing_again_and_again_takes_no_more_memory():
    matrix, held = ones((256, 256)), []
    warm_up(lambda: matrix @ matrix)
    for _ in range(40):
        capture(lambda: matrix @ matrix)[0].replay()
        held.append(torch.cuda.memory_reserved())
    assert max(held[5:]) <= max(held[:5])


def test_thousands_of_graphs_can_each_have_a_pool():
    source, captured, count = ones(8), [], 4000 if KERNELS_RUN else 100
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(count):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            captured.append((graph, source + step))
            graph.capture_end()
    for graph, _ in captured:
        graph.replay()
    results = torch.stack([result for _, result in captured]).cpu()
    assert not KERNELS_RUN or results[:, 0].tolist() == list(range(1, count + 1))
    assert len({graph.pool() for graph, _ in captured}) == count


def test_a_stream_that_joins_a_capture_allocates_in_its_pool():
    def forked():
        first, main = ones(), torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            second = first + 1
        main.wait_stream(side)
        return first, second

    side = torch.cuda.Stream()
    graph, results = capture(forked)
    graph.replay()
    assert live_in(graph.pool()) == {result.data_ptr() for result in results}
    assert not KERNELS_RUN or results[1].unique().tolist() == [2]


def test_a_block_recorded_in_a_capture_is_not_reused_even_after_the_join():
    def joined():
        main, shared = torch.cuda.current_stream(), ones(8)
        address = shared.data_ptr()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            result = shared + 1
        shared.record_stream(side)
        del shared
        main.wait_stream(side)
        result += 1
        assert ones(8).data_ptr() != address
        return result

    torch._C._accelerator_setAllocatorSettings("graph_capture_record_stream_reuse:True")
    side = torch.cuda.Stream()
    graph, result = capture(joined)
    graph.replay()
    assert not KERNELS_RUN or result.unique().tolist() == [3]


def test_an_empty_capture_and_one_on_the_default_stream_leave_the_allocator_working():
    with pytest.warns(UserWarning, match="Graph is empty"):
        capture(lambda: None)
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()
    empty(64 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 2 * MIB


def test_graphs_in_their_own_pools_replay_at_once():
    def chain(step):
        value = ones()
        for _ in range(50):
            value = value + step
        return value

    captured = [capture(lambda step=step: chain(step)) for step in (1, 2)]
    for graph, _ in captured:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    assert not KERNELS_RUN or [result.unique().tolist() for _, result in captured] == [[51], [101]]


def test_running_out_during_a_capture_raises_and_leaves_it_whole():
    def after_a_refusal():
        with pytest.raises(torch.OutOfMemoryError):
            empty(1 << 42)
        return ones()

    graph, result = capture(after_a_refusal)
    graph.replay()
    assert result.cpu().all()


def test_memory_is_given_back_after_a_failed_capture():
    source, spare = ones(), empty(64 * MIB)
    with pytest.raises(RuntimeError, match="captur"):
        capture(lambda: source.sum().item())
    before = torch.cuda.memory_reserved()
    del spare
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before - 48 * MIB
    assert segment_of(ones())["segment_pool_id"] == DEFAULT_POOL


def test_blocks_used_on_other_streams_neither_break_a_capture_nor_come_back_in_it():
    main, side, outside = (torch.cuda.Stream() for _ in range(3))
    earlier, graph = ones(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(outside):
        keep_busy()
    earlier.record_stream(outside)
    del earlier
    with torch.cuda.stream(main):
        graph.capture_begin()
        forked = ones()
        address = forked.data_ptr()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            result = forked + 1
        forked.record_stream(side)
        del forked
        assert torch.zeros(4 * MIB, device="cuda").data_ptr() != address
        main.wait_stream(side)
        graph.capture_end()
    graph.replay()
    assert not KERNELS_RUN or result.unique().tolist() == [2]
    torch.cuda.empty_cache()
    assert (
        torch.cuda.memory_stats()["active.all.current"]
        == (torch.cuda.memory_stats()["allocation.all.current"])
    )


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_another_thread_allocates_and_trims_outside_a_capture(mode):
    def elsewhere():
        with torch.cuda.stream(side):
            empty(300 * MIB)
            torch.cuda.empty_cache()
            return empty(600 * MIB)

    def with_a_neighbour():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(elsewhere).result(), ones()

    side = torch.cuda.Stream()
    graph, (_outside, result) = capture(with_a_neighbour, capture_error_mode=mode)
    graph.replay()
    assert live_in(graph.pool()) == {result.data_ptr()}
    assert result.cpu().all()


def test_a_failed_capture_does_not_keep_memory_from_a_later_request():
    set_limit(128 * MIB)
    with torch.cuda.stream(torch.cuda.Stream()):
        spare = empty(100 * MIB)
    with pytest.raises(RuntimeError, match="captur"):
        capture(lambda: spare[0].item())
    spare = None
    assert empty(100 * MIB).numel() == 100 * MIB


@pytest.mark.parametrize("until", ["empty_cache", "the limit", "no graph is left"])
@pytest.mark.parametrize("other_requests", [0, 1000])
def test_a_side_streams_block_that_a_graph_may_use_stays_put_after_its_free(until, other_requests):
    set_limit(128 * MIB)
    with torch.cuda.stream(torch.cuda.Stream()):
        buffers = [empty(64 * MIB)]
        for _ in range(other_requests):
            empty(1)
    graph, _ = capture(buffers[0].zero_)
    # Newer releases have freed scratch of their own by now.
    scratch = stat("pending_bytes")
    buffers.clear()
    del _
    torch.cuda.synchronize()
    empty(32 * MIB)
    graph.replay()
    torch.cuda.synchronize()
    assert torch.cuda.memory_allocated() < MIB
    assert stat("pending_bytes") == scratch + 64 * MIB
    if until == "empty_cache":
        torch.cuda.empty_cache()
    elif until == "the limit":
        empty(100 * MIB)
    else:
        del graph
        empty(48 * MIB)
    assert stat("pending_bytes") == 0


@pytest.mark.parametrize(
    "plain", [False, pytest.param(True, marks=pytest.mark.settings("plain_graph_pools:True"))]
)
def test_plain_graph_pools_gives_captured_tensors_the_drivers_own_handles(plain):
    outside = empty(MIB)
    _graph, inside = capture(outside.clone)
    assert [segment_of(each)["is_expandable"] for each in (outside, inside)] == [True, not plain]
    if KERNELS_RUN:
        handle, address = ctypes.create_string_buffer(64), ctypes.c_void_p(inside.data_ptr())
        assert (ctypes.CDLL("libcuda.so.1").cuIpcGetMemHandle(handle, address) == 0) == plain
