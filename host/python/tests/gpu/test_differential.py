"""Random programs on PyTorch's allocator and on pagequilt.

PAGEQUILT_FIRST_SEED and PAGEQUILT_SEEDS choose the programs. To read one, print
`random_programs.generate(seed)`. PAGEQUILT_ALLOW_FAULTS=1 adds the test that makes a real GPU
fault. Run that alone: beside other processes, such faults have been seen to stall them all.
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
# What a read of reused or unmapped memory leads to, on a GPU or on the mock.
SYMPTOMS = ("saw values", "illegal memory access", "device is lost", "saw a violation")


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
    # At the cap, PyTorch's own allocator can break a capture beside another thread's work.
    for _ in range(3):
        if unlucky := [seed for seed, each in theirs.items() if isinstance(each, Failure)]:
            theirs |= outcomes(unlucky, PYTORCH)[0]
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


def count_caught(count, settings):
    (ours,) = outcomes(range(FIRST_SEED, FIRST_SEED + count), settings)
    caught = sum(any(each in fault for each in SYMPTOMS) for fault in faults(ours).values())
    print(f"{caught} of {count} programs go wrong under {settings}", flush=True)
    return caught


def test_the_programs_catch_segments_that_wait_only_for_declared_streams():
    """The driver's free waits for the device, so these read wrong values, and never fault."""
    count = 120 if KERNELS_RUN else 24
    assert count_caught(count, "cross_stream:finished,expandable_segments:False") >= count // 24


@pytest.mark.skipif(
    KERNELS_RUN and "PAGEQUILT_ALLOW_FAULTS" not in os.environ, reason="it makes the GPU fault"
)
def test_the_programs_catch_pages_that_wait_only_for_declared_streams():
    assert count_caught(24, "cross_stream:finished") >= 6
