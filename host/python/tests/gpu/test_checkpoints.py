"""Checkpoints of a graph's pool, and torch.compile, which relies on them."""

import copy
import gc

import pytest
import torch
from support import MIB, capture, empty, live_in, network, ones, segments_of, train, warm_up


def restore(state, stale=(), owners=()):
    storages = [[each.untyped_storage()._cdata for each in group] for group in (stale, owners)]
    torch._C._cuda_setCheckpointPoolState(0, state, *storages)


@pytest.mark.parametrize("kept", [[5], [5, 8], [5, 6], [0, 11]])
def test_a_checkpoint_brings_back_blocks_that_were_freed(kept):
    def some():
        tensors = [empty(512) for _ in range(11)] + [empty(30 * MIB)]
        return [tensors[index].fill_(1) for index in kept]

    graph, results = capture(some)
    pool, addresses = graph.pool(), {result.data_ptr() for result in results}
    state, before = torch._C._cuda_getCheckpointState(0, pool), segments_of(pool)
    restore(state)
    assert segments_of(pool) == before
    results.clear()
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool, set())
    restore(state)
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool, addresses)
    assert not torch._C._cuda_checkPoolLiveAllocations(0, pool, addresses | {0})
    assert not torch._C._cuda_checkPoolLiveAllocations(0, pool, set())
    for address in addresses:
        torch.cuda.caching_allocator_delete(address)
    assert live_in(pool) == set()


def test_a_checkpoint_frees_later_blocks_and_gives_its_own_to_tensors():
    graph, result = capture(lambda: ones(MIB))
    pool, address = graph.pool(), result.data_ptr()
    state = torch._C._cuda_getCheckpointState(0, pool)
    del result
    _larger, later = capture(lambda: [ones(16 * MIB), ones(16 * MIB)], pool)
    storage = torch._C._construct_storage_from_data_pointer(address, later[0].device, 4 * MIB)
    owner = torch.empty(0, device="cuda").set_(storage)
    restore(state, stale=later, owners=[owner])
    del later, storage
    assert live_in(pool) == {address}
    del owner
    gc.collect()
    assert live_in(pool) == set()


@pytest.mark.needs_gpu("cuDNN")
def test_a_checkpoint_of_a_convolutional_network_changes_nothing():
    stages = [
        layer
        for width in (8, 16, 32)
        for layer in (torch.nn.Conv2d(width, 2 * width, 3), torch.nn.BatchNorm2d(2 * width))
    ]
    model, image = torch.nn.Sequential(*stages).cuda().eval(), ones((2, 8, 120, 120))
    warm_up(lambda: model(image))
    graph, result = capture(lambda: model(image))
    before = segments_of(graph.pool())
    restore(torch._C._cuda_getCheckpointState(0, graph.pool()))
    assert segments_of(graph.pool()) == before
    graph.replay()
    torch.testing.assert_close(result, model(image))


def test_a_checkpoint_is_restored_in_a_pool_that_has_grown_since():
    graph, first = capture(lambda: empty(3 * MIB))
    pool, address = graph.pool(), first.data_ptr()
    state = torch._C._cuda_getCheckpointState(0, pool)
    del first
    _second, larger = capture(lambda: empty(50 * MIB), pool)
    (grown,) = segments_of(pool)
    restore(state, stale=[larger])
    (segment,) = segments_of(pool)
    assert [(each["address"], each["size"], each["state"]) for each in segment["blocks"]] == [
        (address, 3 * MIB, "active_allocated"),
        (address + 3 * MIB, grown["total_size"] - 3 * MIB, "inactive"),
    ]


def test_a_checkpoint_of_an_empty_pool_frees_everything():
    source = ones()
    graph, _ = capture(lambda: source.add_(1))
    state = torch._C._cuda_getCheckpointState(0, graph.pool())
    _later, result = capture(ones, graph.pool())
    restore(state, stale=[result])
    assert live_in(graph.pool()) == set()


@pytest.mark.needs_gpu("Triton")
def test_reduce_overhead_trains_as_eager_does():
    eager = network()
    copied = copy.deepcopy(eager)
    compiled = torch.compile(copied, mode="reduce-overhead")
    first, second = (torch.optim.SGD(m.parameters(), lr=0.1) for m in (eager, copied))
    for _ in range(6):
        batch = torch.randn(64, 256, device="cuda")
        train(eager, first, batch)
        train(compiled, second, batch)
    torch.testing.assert_close(copied.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-4)
    assert torch._inductor.cudagraph_trees.get_manager(0).new_graph_id().id >= 2


@pytest.mark.needs_gpu("Triton")
def test_reduce_overhead_records_a_new_branch_from_a_checkpoint():
    def branching(value):
        value = value * 2
        return value + 1 if value.sum() > 0 else value.square() - 1

    torch.cuda.memory._record_memory_history(stacks="python", compile_context=True)
    compiled = torch.compile(branching, mode="reduce-overhead")
    for sign in [1] * 4 + [-1] * 4 + [1, -1]:
        torch.compiler.cudagraph_mark_step_begin()
        value = ones(MIB) * sign
        torch.testing.assert_close(compiled(value), branching(value))
    assert torch._inductor.cudagraph_trees.get_manager(0).debug_checkpointing_counter > 0
    regions = {
        each["compile_context"] for each in torch.cuda.memory._snapshot()["device_traces"][0]
    }
    assert any("Torch-Compiled Region" in region for region in regions)
