"""Random programs on PyTorch's allocator and on pagequilt.

PAGEQUILT_FIRST_SEED and PAGEQUILT_SEEDS choose the programs. To read one, print
`random_programs.generate(seed)`.
"""

import os

import interpreter
import pytest
import workers
from random_programs import generate
from support import KERNELS_RUN
from workers import PYTORCH, Failure, Worker

pytestmark = pytest.mark.uninstalled

FIRST_SEED = int(os.environ.get("PAGEQUILT_FIRST_SEED", "0"))
COUNT = int(os.environ.get("PAGEQUILT_SEEDS", "500" if KERNELS_RUN else "40"))
SEEDS = range(FIRST_SEED, FIRST_SEED + COUNT)
# The processes take turns on the GPU, so more would only wait for each other.
PROCESSES = 4
# A program that fails may lose the device, and a new process takes about a second.
SEEDS_THAT_MAY_FAIL = range(FIRST_SEED, FIRST_SEED + 24)


def outcomes(seeds, *allocators):
    """For each allocator, a dictionary from seed to outcome."""
    shares = [list(seeds[first::PROCESSES]) for first in range(PROCESSES)]
    results = workers.run(
        [Worker(settings, interpreter.run, share) for settings in allocators for share in shares],
        survive=True,
    )
    return [
        {seed: each for share in results[at : at + PROCESSES] for seed, each in share.items()}
        for at in range(0, len(results), PROCESSES)
    ]


def fault_of(seed, outcome):
    if isinstance(outcome, Failure):
        return outcome.reason
    for slot, (seen, value) in enumerate(zip(outcome.reads, generate(seed).expected, strict=True)):
        if seen != (value, value):
            return f"read {slot} saw values from {seen[0]} to {seen[1]}, not {value}"
    return None


def faults(by_seed):
    return {
        seed: fault for seed, each in sorted(by_seed.items()) if (fault := fault_of(seed, each))
    }


def assert_right(by_seed, allocator):
    found = faults(by_seed)
    examples = [f"seed {seed}: {fault}" for seed, fault in found.items()][:3]
    if found:
        summary = f"{len(found)} of {len(by_seed)} programs fail on {allocator}: {list(found)}"
        pytest.fail("\n".join([summary, *examples]))


def test_random_programs_give_the_same_results_on_both_allocators():
    theirs, ours = outcomes(SEEDS, PYTORCH, "")
    assert_right(theirs, "PyTorch's allocator")
    assert_right(ours, "pagequilt")
    assert all(ours[seed].reads == theirs[seed].reads for seed in SEEDS)

    met_the_cap = sum(each.met_the_cap for each in ours.values())
    refusals = [sum(each.refusals for each in either.values()) for either in (ours, theirs)]
    print(
        f"{met_the_cap} of {COUNT} met the cap. Ours and PyTorch's refused: {refusals}", flush=True
    )
    assert met_the_cap >= COUNT // 10
    assert refusals[0] <= refusals[1]


@pytest.mark.parametrize(
    "settings", ["device_fence:False", "expandable_segments:False", "backend:cudaMallocAsync"]
)
def test_random_programs_are_right_under_other_settings(settings):
    (ours,) = outcomes(SEEDS[: max(len(SEEDS) // 4, 1)], settings)
    assert_right(ours, settings)


def test_the_programs_catch_an_allocator_that_waits_only_for_declared_streams():
    (ours,) = outcomes(SEEDS_THAT_MAY_FAIL, "cross_stream:finished")
    caught = [fault for fault in faults(ours).values() if "saw" in fault or "illegal" in fault]
    print(f"{len(caught)} of {len(ours)} programs go wrong", flush=True)
    assert len(caught) >= len(ours) // 4
