"""Regions, and their sleep."""

from concurrent.futures import ThreadPoolExecutor

import pagequilt
import pytest
import torch
from pagequilt.torch import pause, region, resume
from support import MIB, capture, device_free, empty, filled, holds, keep_busy, set_limit, stat


def reserved():
    return torch.cuda.memory_reserved()


@pytest.mark.parametrize("dedicated", [False, True])
def test_a_region_gives_its_memory_back_and_wakes_with_its_contents(dedicated):
    with region("weights", dedicated=dedicated):
        keep_busy()
        large, small = filled(256 * MIB, 3), filled(100, 4)
    outside = filled(MIB, 5)
    for _ in range(3):
        awake = reserved()
        pause("weights")
        assert awake - reserved() == stat("paused_bytes") >= 256 * MIB
        assert holds(outside, 5)
        filled(256 * MIB, 6)
        resume("weights")
        assert holds(large, 3)
        assert holds(small, 4)
        torch.cuda.empty_cache()


def test_regions_nest_and_each_keeps_or_drops_its_contents():
    with region("weights"):
        first = filled(32 * MIB, 1)
        with region("cache", keep=False):
            cache = filled(64 * MIB, 2)
            with region(None):
                awake = filled(8 * MIB, 3)
            with region("weights"):
                second = filled(16 * MIB, 4)
    pause("cache")
    assert stat("paused_bytes") == 64 * MIB
    pause()
    assert stat("paused_bytes") == 112 * MIB
    assert holds(awake, 3)
    resume()
    assert stat("paused_bytes") == 0
    assert holds(first, 1)
    assert holds(second, 4)
    assert not holds(cache, 2)

    cache.fill_(2)
    pause("cache", keep=True)
    resume("cache")
    assert holds(cache, 2)


def test_another_threads_tensors_stay_outside():
    with region("weights"), ThreadPoolExecutor() as other_thread:
        outside = other_thread.submit(filled, 8 * MIB, 1).result()
    pause("weights")
    assert stat("paused_bytes") == 0
    assert holds(outside, 1)


def test_freed_memory_serves_larger_requests():
    with region("weights"):
        kept = []
        for size in range(64, 257, 16):
            temporary = filled(2 * size * MIB, 1)
            kept.append(filled(size * MIB, 2))
            del temporary
    assert torch.cuda.max_memory_reserved() <= 1.03 * torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    assert reserved() <= 1.03 * torch.cuda.memory_allocated()


def test_a_region_wakes_smaller_than_it_slept():
    with region("cache"):
        tensors = [filled(64 * MIB, byte) for byte in range(4)]
    pause("cache")
    del tensors[1:3]
    resume("cache")
    assert stat("reserved_bytes.large_pool.current") == 128 * MIB
    assert holds(tensors[1], 3)


def test_allocating_in_a_paused_region_is_an_error_that_passes():
    with region("cache"):
        empty(MIB)
        pause("cache")
        with pytest.raises(RuntimeError, match="paused: resume it first"):
            empty(MIB)
        resume("cache")
        assert holds(filled(MIB, 1), 1)
    pause("cache")
    with pytest.raises(RuntimeError, match="paused: resume it first"), region("cache"):
        capture(lambda: empty(MIB))


def test_a_wake_that_does_not_fit_can_be_tried_again():
    with region("weights"):
        weights = filled(256 * MIB, 1)
    set_limit(384 * MIB)
    pause("weights")
    trainer = filled(256 * MIB, 2)
    with pytest.raises(torch.OutOfMemoryError, match="'weights' could not be resumed"):
        resume("weights")
    assert holds(trainer, 2)
    del trainer
    resume("weights")
    assert holds(weights, 1)


def test_a_wake_that_fails_at_a_graphs_pool_leaves_all_of_the_region_asleep():
    with region("model", keep=False):
        weights = filled(64 * MIB, 1)
        graph, output = capture(weights.clone)
    graph.replay()
    pause("model", keep=True)
    asleep = reserved()
    set_limit(100 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        resume("model")
    assert reserved() == asleep
    with pytest.raises(RuntimeError, match="paused: resume it first"), region("model"):
        empty(MIB)
    pause("model")
    set_limit(200 * MIB)
    resume("model")
    assert holds(weights, 1)
    assert holds(output, 1)


def test_a_graph_replays_after_a_wake_and_its_own_memory_sleeps_too():
    with region("weights"):
        weights = filled(32 * MIB, 1)
    with region("graphs", keep=False):
        graph, output = capture(lambda: empty(32 * MIB).copy_(weights).clone())
    for byte in (2, 3):
        weights.fill_(byte)
        pause()
        assert stat("paused_bytes") == 96 * MIB
        assert stat("reserved_bytes.large_pool.current") == 0
        resume()
        torch.cuda.empty_cache()
        graph.replay()
        assert holds(output, byte)


def test_a_region_can_be_entered_during_a_capture():
    source = filled(32 * MIB, 1)

    def step():
        with region("scratch"):
            scratch = source.clone()
        return scratch.clone()

    graph, output = capture(step)
    torch.cuda.empty_cache()
    pause("scratch")
    assert stat("paused_bytes") == 32 * MIB
    resume("scratch")
    graph.replay()
    assert holds(output, 1)


@pytest.mark.parametrize("name", ["scratch", None])
def test_graphs_that_enter_a_region_share_memory_only_if_they_share_a_pool(name):
    def fill_inside(byte):
        with region(name):
            return filled(32 * MIB, byte)

    first, temporary = capture(lambda: fill_inside(1).data_ptr())
    second, output = capture(lambda: fill_inside(2))
    second.replay()
    first.replay()
    assert holds(output, 2)
    third, reused = capture(lambda: fill_inside(3), pool=first.pool())
    assert reused.data_ptr() == temporary

    del first, second, third, output, reused
    torch.cuda.empty_cache()
    assert stat("reserved_bytes.large_pool.current") == 0


def test_a_capture_cannot_enter_a_paused_region():
    def step():
        with pytest.raises(RuntimeError, match="paused: resume it first"), region("cache"):
            empty(MIB)
        return filled(MIB, 1)

    with region("cache"):
        pause("cache")
    graph, output = capture(step)
    graph.replay()
    assert holds(output, 1)


def test_an_exception_leaves_the_region():
    with pytest.raises(torch.OutOfMemoryError), region("cache"):
        empty(1 << 40)
    outside = filled(MIB, 1)
    pause()
    pause()
    assert holds(outside, 1)


def test_other_graphs_are_captured_and_replayed_while_a_region_sleeps():
    with region("graphs"):
        asleep = capture(lambda: filled(32 * MIB, 1))
    pause("graphs")
    assert stat("paused_bytes") == 32 * MIB, "the generator's state is in the region"
    graph, output = capture(lambda: filled(MIB, 2))
    graph.replay()
    assert holds(output, 2)
    del asleep


def test_the_output_of_a_graph_that_is_deleted_asleep_still_wakes():
    with region("graphs"):
        graph, output = capture(lambda: filled(8 * MIB, 1))
    graph.replay()
    pause("graphs")
    del graph
    resume("graphs")
    assert holds(output, 1)
    del output
    torch.cuda.empty_cache()
    assert stat("reserved_bytes.large_pool.current") == 0


def test_a_region_spans_devices():
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    tensors = []
    for device in range(2):
        with torch.cuda.device(device), region("weights"):
            tensors.append(filled(8 * MIB, device + 1))
    pause("weights")
    for device in range(2):
        assert pagequilt.torch.allocator(device).stats()["paused_bytes"] == 8 * MIB
    resume("weights")
    assert holds(tensors[0], 1)
    assert holds(tensors[1], 2)


def test_a_tensor_that_was_sent_does_not_keep_its_pages_from_the_device():
    with region("weights"):
        weights = filled(64 * MIB, 1)
    before = weights.untyped_storage()._share_cuda_()[1]
    free = device_free()
    pause("weights")
    assert device_free() - free > 48 * MIB
    resume("weights")
    assert weights.untyped_storage()._share_cuda_()[1] != before


@pytest.mark.settings("expandable_segments:False")
def test_a_region_has_pages_whatever_the_setting():
    with region("weights"):
        weights = filled(8 * MIB, 1)
    pause("weights")
    resume("weights")
    assert holds(weights, 1)
    with region("graphs"):
        graph = capture(lambda: empty(MIB))
    with pytest.raises(pagequilt.Error, match="'graphs' could not be paused: pausing is not"):
        pause("graphs")
    resume("graphs")
    del graph


def test_a_pause_waits_for_every_stream():
    with region("cache"):
        cache = filled(MIB, 1)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        keep_busy()
        cache.fill_(2)
    with ThreadPoolExecutor() as other_thread:
        other_thread.submit(pause).result()
    assert side.query()
    resume()
    assert holds(cache, 2)


def test_no_thread_waits_for_anothers_pause(monkeypatch):
    def meddle():
        with region("cache"), pytest.raises(pagequilt.Error, match="already being paused"):
            resume()

    def pause_after_meddling(allocator, pool, keep):
        with ThreadPoolExecutor() as other_thread:
            other_thread.submit(meddle).result()
        pause_pool(allocator, pool, keep=keep)

    with region("cache"):
        cache = filled(2 * MIB, 1)
    pause_pool = pagequilt.Allocator.pause
    monkeypatch.setattr(pagequilt.Allocator, "pause", pause_after_meddling)
    pause()
    assert stat("paused_bytes") == cache.nbytes


def test_misuse_is_named():
    with region("cache", keep=False):
        pass
    with pytest.raises(pagequilt.Error, match=r"no region 'cahce', only \['cache'\]"):
        pause("cahce")
    with pytest.raises(pagequilt.Error, match="keep=False"), region("cache", keep=True):
        pass
    with pytest.raises(TypeError, match=r"is a string, not \['cache'\]"):
        resume(["cache"])
    with pytest.raises(pagequilt.Error, match="no device"), region("unused", device=99):
        pass
    with pytest.raises(pagequilt.Error, match="no region 'unused'"):
        resume("unused")

    def pause_meanwhile():
        with pytest.raises(pagequilt.Error, match="graph capture"):
            pause("cache")
        return filled(MIB, 1)

    graph, output = capture(pause_meanwhile)
    graph.replay()
    assert holds(output, 1)


@pytest.mark.uninstalled
def test_it_needs_the_install():
    with pytest.raises(pagequilt.Error, match=r"install\(\) first"), region("cache"):
        pass
