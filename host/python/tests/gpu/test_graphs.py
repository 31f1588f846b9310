"""CUDA graphs, checkpoints of their pools, and torch.compile."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import MIB, capture, empty, keep_busy, live_in, segments_of, warm_up


def ones(length=4 * MIB):
    return torch.ones(length, device="cuda")


def network():
    layers = torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 16)
    return torch.nn.Sequential(*layers).cuda()


def train(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


@pytest.mark.settings("slack:0")
def test_a_graph_replays_after_other_requests_and_a_trim():
    source = ones()
    graph, result = capture(lambda: (source * 2 + 1).square())
    others = [torch.zeros(size * MIB, device="cuda") for size in (4, 4, 30, 100)]
    del others[2:]
    torch.cuda.empty_cache()
    source.fill_(2)
    graph.replay()
    assert result.unique().tolist() == [25]
    assert not any(other.any() for other in others)


@pytest.mark.parametrize("size", [512, MIB, MIB + 512, 10 * MIB + 512])
def test_a_result_outlives_its_graph_and_then_the_pool_goes(size):
    source = empty(size).fill_(1)
    graph, result = capture(lambda: source.clone().clone() + 5)
    pool = graph.pool()
    graph.replay()
    del graph
    torch.cuda.empty_cache()
    assert live_in(pool) == {result.data_ptr()}
    assert result.sum().item() == 6 * size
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
    assert source.unique().tolist() == [4]
    assert len(set(scratch)) == (1 if shared else 3)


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
    assert [result.unique().tolist() for _, result in captured] == [[51], [101]]


def test_running_out_during_a_capture_raises_and_leaves_it_whole():
    def after_a_refusal():
        with pytest.raises(torch.OutOfMemoryError):
            empty(1 << 42)
        return ones()

    graph, result = capture(after_a_refusal)
    graph.replay()
    assert result.all()


def test_memory_is_given_back_after_a_failed_capture():
    source, spare = ones(), empty(64 * MIB)
    with pytest.raises(RuntimeError, match="captur"):
        capture(lambda: source.sum().item())
    before = torch.cuda.memory_reserved()
    del spare
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before - 48 * MIB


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
    assert result.unique().tolist() == [2]
    torch.cuda.empty_cache()
    assert (
        torch.cuda.memory_stats()["active.all.current"]
        == (torch.cuda.memory_stats()["allocation.all.current"])
    )


def test_another_thread_allocates_and_trims_outside_a_capture():
    def elsewhere():
        with torch.cuda.stream(side):
            empty(300 * MIB)
            torch.cuda.empty_cache()
            return empty(600 * MIB)

    def with_a_neighbour():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(elsewhere).result(), ones()

    side = torch.cuda.Stream()
    graph, (_outside, result) = capture(with_a_neighbour)
    graph.replay()
    assert live_in(graph.pool()) == {result.data_ptr()}
    assert result.all()


def test_a_captured_training_step_matches_an_eager_one():
    eager = network()
    graphed, batch = copy.deepcopy(eager), torch.randn(64, 256, device="cuda")
    first, second = (torch.optim.Adam(m.parameters(), capturable=True) for m in (eager, graphed))
    warm_up(lambda: train(graphed, second, batch))
    graph, _ = capture(lambda: train(graphed, second, batch))
    for _ in range(4):
        graph.replay()
    for _ in range(7):
        train(eager, first, batch)
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict())


def test_graphed_callables_give_eager_gradients():
    eager, batch = network(), torch.randn(64, 256, device="cuda")
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(eager), (batch.clone(),))
    for model in (eager, graphed):
        model(batch).sum().backward()
    torch.testing.assert_close(graphed[0].weight.grad, eager[0].weight.grad)


def test_random_numbers_and_cudnns_dropout_work_in_a_graph():
    model = torch.nn.LSTM(64, 64, 2, dropout=0.5).cuda()
    batch = torch.ones(8, 4, 64, device="cuda")
    warm_up(lambda: model(batch))
    graph, (state, noise) = capture(lambda: (model(batch)[0], torch.rand(99, device="cuda")))
    graph.replay()
    earlier = noise.clone()
    graph.replay()
    assert state.isfinite().all()
    assert not noise.equal(earlier)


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
