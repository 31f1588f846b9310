"""Training and random numbers in CUDA graphs."""

import copy
import gc

import pytest
import torch
from support import active, capture, network, ones, train, warm_up
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.needs_gpu


@pytest.mark.parametrize(
    "options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str
)
def test_a_captured_training_step_matches_an_eager_one(options):
    eager = network()
    graphed, batch = copy.deepcopy(eager), torch.randn(64, 256, device="cuda")
    first, second = (
        torch.optim.Adam(model.parameters(), capturable=True, **options)
        for model in (eager, graphed)
    )
    warm_up(lambda: train(graphed, second, batch))
    graph, _ = capture(lambda: train(graphed, second, batch))
    for _ in range(4):
        graph.replay()
    for _ in range(7):
        train(eager, first, batch)
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict())


def test_a_captured_gradient_scaler_skips_a_step_that_overflows():
    weight, factor = ones(64).requires_grad_(), ones(64)
    optimizer = torch.optim.SGD([weight], lr=0.25, fused=True)
    scaler = torch.amp.GradScaler(init_scale=16.0)

    def step():
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    warm_up(step)
    graph, _ = capture(step)
    for value in (1, float("inf"), 2):
        factor.fill_(value)
        graph.replay()
    assert (weight.unique().tolist(), scaler.get_scale()) == ([1 - 0.25 * (3 + 1 + 2)], 8)


@pytest.mark.parametrize("mixed", [False, True])
def test_graphed_callables_that_share_a_pool_give_eager_gradients(mixed):
    pool, batch = torch.cuda.graph_pool_handle(), torch.randn(64, 256, device="cuda")
    with torch.autocast("cuda", enabled=mixed, cache_enabled=False):
        pairs = [
            (eager, torch.cuda.make_graphed_callables(copy.deepcopy(eager), (batch,), pool=pool))
            for eager in (network(), network())
        ]
        for eager, graphed in pairs:
            for model in (eager, graphed):
                model(batch).sum().backward()
            torch.testing.assert_close(graphed[0].weight.grad, eager[0].weight.grad)


@pytest.mark.parametrize("inference", [False, True])
def test_a_function_with_no_parameters_can_be_graphed(inference):
    with torch.inference_mode(inference):
        graphed = torch.cuda.make_graphed_callables(lambda x: x.flip(0) * 2, (ones(3),))
        assert graphed(torch.arange(3.0, device="cuda")).tolist() == [4, 2, 0]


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
    assert model(batch)[0].isfinite().all()


def test_a_replay_draws_what_eager_code_would_even_when_recomputing():
    def draw():
        value = ones(500).requires_grad_()
        dropped = checkpoint(torch.nn.functional.dropout, value, use_reentrant=False)
        noise = [torch.randn_like(value), torch.poisson(value.detach()), ones(500).exponential_()]
        return torch.stack([*torch.autograd.grad(dropped.sum(), value), *noise])

    warm_up(draw)
    graph, drawn = capture(draw)
    for seed in (11, 12):
        torch.cuda.manual_seed(seed)
        expected = draw()
        torch.cuda.manual_seed(seed)
        graph.replay()
        assert drawn.equal(expected)


def test_a_generators_state_takes_the_same_memory_for_any_number_of_graphs():
    def graph_with(generators):
        graph = torch.cuda.CUDAGraph()
        for generator in generators:
            graph.register_generator_state(generator)
        with torch.cuda.graph(graph):
            for generator in generators:
                noise.uniform_(generator=generator)
        return graph

    noise, generators = ones(8), [torch.Generator("cuda") for _ in range(3)]
    bare = active()
    graphs = [graph_with(generators)]
    with_one = active()
    graphs += [graph_with(generators) for _ in range(4)]
    graphs[-1].replay()
    assert noise.max() < 1
    assert bare < with_one == active()
    graphs.clear()
    gc.collect()
    assert active() == bare
