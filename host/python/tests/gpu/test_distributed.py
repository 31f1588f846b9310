"""FSDP and DDP end with the same weights on both allocators."""

import functools
import math

import pytest
import workers
from training import Rank, Size, Variant, train, with_ddp, with_fsdp1, with_fsdp2
from workers import PYTORCH, Worker

pytestmark = [pytest.mark.uninstalled, pytest.mark.needs_gpu]

SLOW_OPTIMIZER = 10**8


def ranks(settings, backend, count, folder, wrap, size, variants):
    place = str(folder / ("pytorch" if settings is PYTORCH else "pagequilt"))
    return [
        Worker(
            settings,
            functools.partial(train, Rank(backend, index, count, place), wrap, size),
            variants,
        )
        for index in range(count)
    ]


def assert_same(ours, theirs, variant):
    (our_losses, our_weights), (losses, weights) = ours, theirs
    assert all(map(math.isfinite, losses))
    differing = sum(left != right for left, right in zip(our_weights, weights, strict=True))
    assert differing == 0, f"{variant}: {differing} of {len(weights)} weights differ"
    assert our_losses == losses, variant


@pytest.mark.parametrize("wrap", [with_fsdp2, with_fsdp1, with_ddp])
@pytest.mark.parametrize(("backend", "count"), [("nccl", 1), ("gloo", 2)])
def test_training_ends_with_the_same_weights(tmp_path, backend, count, wrap):
    variants = [
        Variant(prefetch=prefetch, offload=offload, delay=SLOW_OPTIMIZER)
        for prefetch in (False, True)
        for offload in (False, True)
    ]
    job = (
        backend,
        count,
        tmp_path,
        wrap,
        Size(width=1024, blocks=3, most_rows=4000, steps=4),
        variants,
    )
    results = workers.run(ranks("", *job) + ranks(PYTORCH, *job))
    for ours, theirs in zip(results[:count], results[count:], strict=True):
        for variant in variants:
            assert_same(ours[variant], theirs[variant], variant)


def test_fsdp2_with_a_prefetcher_matches_a_run_that_waits_after_every_step(tmp_path):
    """FSDP2 frees gradients that the optimizer has yet to read, and records no stream for them."""
    reference = Variant(prefetch=True, wait=True)
    variants = [
        reference,
        Variant(prefetch=True),
        Variant(prefetch=True, delay=SLOW_OPTIMIZER),
        Variant(delay=SLOW_OPTIMIZER),
        Variant(empty_cache=True),
    ]
    job = "nccl", 1, tmp_path, with_fsdp2, Size(width=4096, blocks=16, most_rows=8000, steps=8)
    ours, theirs = workers.run(ranks("", *job, variants) + ranks(PYTORCH, *job, [reference]))
    for variant in variants:
        assert_same(ours[variant], theirs[reference], variant)
