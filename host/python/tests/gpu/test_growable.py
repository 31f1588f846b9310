"""Tensors that grow and shrink in place."""

import copy
import gc

import pagequilt
import pytest
import torch
from pagequilt.torch import growable, pause, region, resize, resume
from support import KERNELS_RUN, MIB, capture, filled, holds, keep_busy, set_limit, stat


def rows_of_a_mib(most=1024, **options):
    return growable((most, MIB), dtype=torch.uint8, **options)


def allocated():
    return torch.cuda.memory_allocated()


def test_it_grows_at_one_address_and_holds_only_its_rows():
    cache = growable((1 << 20, 3, 500), dtype=torch.bfloat16)
    assert (len(cache), cache.tensor.shape, allocated()) == (0, (0, 3, 500), 0)
    expected = torch.randn(2000, 3, 500).bfloat16()
    addresses = {cache.append(rows).data_ptr() for rows in expected.split(300)}
    assert len(addresses) == 1
    assert torch.equal(cache.tensor.cpu(), expected)
    assert allocated() == torch.cuda.max_memory_allocated() == 6 * MIB
    assert torch.equal(cache.resize(10).cpu(), expected[:10])
    assert allocated() == 2 * MIB
    del cache
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def test_a_view_keeps_its_pages_through_a_shrink_and_after_its_owner():
    cache = rows_of_a_mib()
    view = cache.resize(64).fill_(1)[60:]
    cache.resize(2)
    torch.cuda.empty_cache()
    filled(64 * MIB, 2)
    assert holds(view, 1)
    assert allocated() == 64 * MIB
    view = cache.tensor
    assert allocated() == 2 * MIB
    del cache
    torch.cuda.empty_cache()
    assert holds(view, 1)
    del view
    assert allocated() == 0


def test_a_view_that_the_collector_drops_does_not_undo_a_later_growth():
    cache = rows_of_a_mib()
    cycle = [cache.resize(64)]
    cycle.append(cycle)
    cache.resize(0)
    cache.resize(32).fill_(1)
    del cycle
    gc.collect()
    torch.cuda.empty_cache()
    assert allocated() == 32 * MIB
    assert holds(cache.tensor, 1)


def test_a_group_grows_together_or_not_at_all():
    keys, values = group = rows_of_a_mib(), rows_of_a_mib()
    set_limit(64 * MIB)
    for tensor in resize(group, 16):
        tensor.fill_(1)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        resize(group, 40)
    assert (len(keys), len(values), allocated()) == (16, 16, 32 * MIB)
    assert [len(tensor) for tensor in resize(group, [40, 1])] == [40, 1]
    assert holds(values.tensor, 1)


def test_the_handler_of_a_failed_growth_can_shrink_it_to_make_room():
    cache = rows_of_a_mib(length=48)
    set_limit(64 * MIB)
    with pytest.raises(torch.OutOfMemoryError) as still_held:
        cache.resize(128)
    cache.resize(0)
    assert holds(filled(48 * MIB, 1), 1), still_held


def test_pages_that_a_shrink_frees_under_queued_work_serve_another_after_it():
    first, second = rows_of_a_mib(length=64), rows_of_a_mib()
    set_limit(72 * MIB)
    keep_busy()
    clone = first.tensor.fill_(1)[-1].clone()
    first.resize(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        second.resize(64).fill_(2)
    torch.cuda.synchronize()
    assert stat("page_moves") > 0
    assert holds(clone, 1)
    assert holds(second.tensor, 2)


def test_it_sleeps_with_its_region():
    with region("cache"):
        cache = rows_of_a_mib(length=8)
    cache.resize(16).fill_(1)
    pause("cache")
    assert stat("paused_bytes") == 16 * MIB
    with pytest.raises(pagequilt.Error, match="paused"):
        cache.resize(32)
    resume("cache")
    assert holds(cache.resize(32)[:16], 1)


def test_asleep_it_shrinks_but_gains_no_row_even_within_its_pages():
    with region("cache"):
        cache = rows_of_a_mib(length=63)
    cache.tensor.fill_(1)
    pause("cache")
    for call in (lambda: cache.append(filled(MIB, 2)[None]), lambda: resize([cache], 64)):
        with pytest.raises(pagequilt.Error, match="'cache' is paused"):
            call()
    address = cache.tensor.data_ptr()
    assert cache.resize(8).data_ptr() == address
    resume("cache")
    assert stat("reserved_bytes.large_pool.current") == 8 * MIB
    assert holds(cache.tensor, 1)


def test_it_joins_the_region_that_is_left_when_generators_end_out_of_order():
    def inside(name):
        with region(name):
            yield

    first, second = inside("first"), inside("second")
    next(first), next(second)
    first.close()
    cache = rows_of_a_mib(length=8)
    second.close()
    pause("second")
    assert stat("paused_bytes") == cache.tensor.nbytes


def test_gradients_reach_rows_that_were_appended_before_it_grew():
    cache = growable((8, MIB // 4))
    parts = [torch.ones(2, MIB // 4, device="cuda", requires_grad=True) for _ in range(3)]
    for part in parts:
        cache.append(part)
    cache.resize(4)
    torch.autograd.backward(cache.tensor, torch.full_like(cache.tensor, 3))
    assert all(part.grad is not None for part in parts)
    assert not KERNELS_RUN or [part.grad.unique().item() for part in parts] == [3, 3, 0]


def test_autograd_sees_a_write_to_saved_rows_after_it_has_grown():
    cache = growable((8, MIB // 4), length=1)
    scale = torch.ones(1, device="cuda", requires_grad=True)
    loss = (cache.tensor * scale).sum()
    cache.resize(8).fill_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [None, float, torch.bool, torch.complex128])
def test_it_takes_sizes_and_types_as_pytorch_does(dtype):
    [rows] = resize([growable(100, dtype=dtype)], torch.tensor(3))
    assert (rows.shape, rows.dtype) == ((3,), torch.empty(0, dtype=dtype).dtype)


def test_a_graph_still_replays_on_it_after_it_has_grown():
    cache = rows_of_a_mib(length=2)
    graph, output = capture(lambda: cache.tensor[1].clone())
    cache.resize(64).fill_(3)
    graph.replay()
    assert holds(output, 3)


def test_rows_that_came_in_inference_mode_can_be_written_outside_it():
    cache = rows_of_a_mib()
    with torch.inference_mode():
        cache.resize(3)
    assert holds(cache.resize(4).fill_(1), 1)


def test_misuse_is_named_and_changes_nothing():
    cache = rows_of_a_mib(most=4, length=1)
    for call, words in [
        (lambda: cache.resize(5), "not from 0 to 4"),
        (lambda: cache.resize(-1), "not from 0 to 4"),
        (lambda: cache.append(torch.zeros(MIB)), "shape of rows"),
        (lambda: resize([cache, cache], 2), "distinct"),
        (lambda: resize([cache], [2, 3]), "2 lengths for a group of 1"),
        (lambda: growable(()), "needs sizes"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    for call, words in [
        (lambda: cache.append([[0] * MIB]), "a list, not a tensor"),
        (lambda: resize([cache.tensor], 2), "what `growable` returns"),
        (lambda: growable(4, dtype="float16"), "dtype"),
        (lambda: growable(4, dtype=torch.qint8), "no scale"),
        (lambda: copy.copy(cache), "cannot be copied"),
    ]:
        with pytest.raises(TypeError, match=words):
            call()
    with pytest.raises(pagequilt.Error, match=f"cannot reserve {1 << 60} bytes"):
        growable(1 << 60, dtype=torch.uint8)
    with pytest.raises(pagequilt.Error, match="is dedicated"), region("cache", dedicated=True):
        growable(4)
    if torch.cuda.device_count() > 1:
        with pytest.raises(ValueError, match="stream is on cuda:1"):
            cache.record_stream(torch.cuda.Stream(1))
    with pytest.raises(RuntimeError, match="not resizable"):
        cache.tensor.untyped_storage().resize_(8 * MIB)
    with pytest.raises(RuntimeError, match="growable tensor cannot be sent"):
        cache.tensor.untyped_storage()._share_cuda_()
    assert len(cache) == 1
