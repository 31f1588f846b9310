"""Runs jobs under a cap below their peak, with the shortfall in host memory, and prints tables.

  results  Each job gives an uncapped run's checksum, where both of PyTorch's modes fail.
  times    How much goes on the host, and what that costs the largest step and those that fit.
  full     Each job runs with no cap, on a device that something else has filled.

The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import os
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import compare
from compare import STEPS, heading, row

SETTINGS = "spill:32GiB"
# For each job, the most time of its largest step ÷ usual.
MOST_SLOWDOWN = {"llama_varlen": 8, "resnet_multiscale": 22, "llm_decode": 4}
PYTORCH_MODES = ("default", "expandable")
MOST_ON_HOST = 1.3
MOST_WHEN_FITTING = 1.05

misses: list[str] = []


@dataclass
class Step:
    seconds: float
    requested: int
    spills: int
    on_host: int
    unspill_seconds: float
    checksum: float


def prepare() -> None:
    compare.prepare("pagequilt")
    os.environ["PAGEQUILT_CONF"] = SETTINGS


def stats() -> dict[str, int]:
    import pagequilt

    return pagequilt.torch.allocator().stats()


def run(job: str, cap: float | None = None, exact: bool = False) -> list[Step]:
    """Brings survivors back after each step, and leaves idle memory cached."""
    import jobs
    import pagequilt
    import torch

    torch.use_deterministic_algorithms(exact)
    torch.manual_seed(1)
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1] if cap else 1.0)
    running, steps = jobs.JOBS[job](random.Random(1)), []
    for _ in range(STEPS[job]):
        torch.cuda.reset_peak_memory_stats()
        before, start = stats(), time.perf_counter()
        results = next(running)
        torch.cuda.synchronize()
        end, after = time.perf_counter(), stats()
        pagequilt.torch.unspill()
        steps.append(
            Step(
                seconds=end - start,
                requested=after["requested_bytes.all.peak"],
                spills=after["num_spills"] - before["num_spills"],
                on_host=after["spill_reserved_bytes.peak"],
                unspill_seconds=time.perf_counter() - end,
                checksum=sum(result.item() for result in results),
            )
        )
    del running, results
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    return steps


def run_afresh(job: str, cap: float | None = None, exact: bool = False) -> list[Step]:
    import torch

    torch.cuda.empty_cache()
    return run(job, cap, exact)


def peak(steps: list[Step]) -> int:
    return max(step.requested for step in steps)


def checksum(steps: list[Step]) -> float:
    return sum(step.checksum for step in steps)


def judge(what: str, value: float, most: float) -> str:
    if round(value, 2) <= most:
        return f"{value:.2f}"
    misses.append(f"{what} is {value:.2f}, above {most}")
    return f"**{value:.2f}**"


def same_checksum(job: str, usual: list[Step], spilling: list[Step]) -> str:
    if not any(step.spills for step in spilling):
        misses.append(f"{job} did not spill")
    if checksum(spilling) != checksum(usual):
        misses.append(f"{job} gave {checksum(spilling)}, not {checksum(usual)}")
        return "**differs**"
    return "the same"


def results(names: list[str], share: float, _repeats: int) -> None:
    spawn = multiprocessing.get_context("spawn")
    modes = [ProcessPoolExecutor(1, spawn, compare.prepare, (it,)) for it in PYTORCH_MODES]
    # This starts their imports, beside our own.
    for mode in modes:
        mode.submit(int)
    prepare()
    import torch

    heading("job", "cap, GiB", "pagequilt's checksum", *PYTORCH_MODES)
    for job in names:
        usual = run_afresh(job, exact=True)
        cap = share * peak(usual)
        ours = same_checksum(job, usual, run_afresh(job, cap, exact=True))
        torch.cuda.empty_cache()
        fits = [mode.submit(compare.run, job, STEPS[job], cap, True).result() for mode in modes]
        if any(fits):
            misses.append(f"PyTorch completes {job} under the cap")
        row(
            job,
            f"{cap / 2**30:.2f}",
            ours,
            *("completes" if it else "out of memory" for it in fits),
        )


def uncapped_runs(job: str, repeats: int) -> list[list[Step]]:
    """The first takes its pages, and the very first loads kernels too."""
    import torch

    runs = [run(job) for _ in range(1 + repeats)]
    torch.cuda.empty_cache()
    return runs


def times(names: list[str], share: float, repeats: int) -> None:
    # The usual times are of a process without the setting, so that any cost of its own counts.
    spawn = multiprocessing.get_context("spawn")
    without_spill = ProcessPoolExecutor(1, spawn, compare.prepare, ("pagequilt",))
    without_spill.submit(int)
    prepare()
    import torch

    heading(
        "job",
        "shortfall, MiB",
        "on the host ÷ shortfall",
        "in the first run",
        "largest step ÷ usual",
        "the first time",
        "steps that fit ÷ usual",
        "those after a spike",
        "most spills a step",
        "longest unspill, ms",
    )
    for job in names:
        torch.cuda.empty_cache()
        usual = without_spill.submit(uncapped_runs, job, repeats).result()
        cap = share * peak(usual[0])
        cold = run(job, cap)
        warm = [run(job, cap) for _ in range(repeats)]
        row(job, *costs(job, best(usual), cold, warm, usual[0], cap))


def best(runs: list[list[Step]]) -> list[float]:
    return [min(step.seconds for step in same) for same in zip(*runs, strict=True)]


def costs(
    job: str,
    usual: list[float],
    cold: list[Step],
    warm: list[list[Step]],
    uncapped: list[Step],
    cap: float,
) -> list[Any]:
    capped, every = best([cold, *warm]), [step for steps in [cold, *warm] for step in steps]
    # The first step builds the optimizer's state, and so is no usual one.
    later = range(1, len(usual))
    largest = max(later, key=lambda at: uncapped[at].requested)
    fitting = [at for at in later if uncapped[at].requested <= cap and not warm[-1][at].spills]
    after = [at for at in fitting if any(step.spills for step in warm[-1][:at])]

    def slowdown(what: str, steps: list[int], most: float) -> str:
        if not steps:
            return "-"
        ratio = sum(capped[at] for at in steps) / sum(usual[at] for at in steps)
        return judge(f"{job}: {what}", ratio, most)

    shortfall, on_host = peak(uncapped) - cap, max(step.on_host for step in every)
    return [
        f"{shortfall / 2**20:.0f}",
        judge(f"{job}: on the host ÷ shortfall", on_host / shortfall, MOST_ON_HOST),
        f"{max(step.on_host for step in cold) / shortfall:.2f}",
        slowdown("the largest step", [largest], MOST_SLOWDOWN[job]),
        f"{cold[largest].seconds / usual[largest]:.2f}",
        slowdown("steps that fit", fitting, MOST_WHEN_FITTING),
        slowdown("steps after a spike", after, MOST_WHEN_FITTING),
        max(step.spills for step in every),
        f"{1e3 * max(step.unspill_seconds for step in every):.0f}",
    ]


def full(names: list[str], share: float, _repeats: int) -> None:
    prepare()
    import pagequilt
    import torch

    heading("job", "left free, GiB", "on the host, MiB", "checksum", "time ÷ usual")
    for job in names:
        run_afresh(job, exact=True)
        usual = run(job, exact=True)
        torch.cuda.empty_cache()
        left = int(share * peak(usual))
        with pagequilt.Allocator("auto", "spill:0") as other:
            other.allocate(torch.cuda.mem_get_info()[0] - left, other.create_stream())
            spilling = run(job, exact=True)
        row(
            job,
            f"{left / 2**30:.2f}",
            max(step.on_host for step in spilling) >> 20,
            same_checksum(job, usual, spilling),
            f"{sum(best([spilling])) / sum(best([usual])):.2f}",
        )


def main() -> None:
    checks = {each.__name__: each for each in (results, times, full)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", nargs="+", choices=checks)
    parser.add_argument("--job", action="append", choices=MOST_SLOWDOWN, help="by default, all")
    parser.add_argument("--share", type=float, default=0.9, help="the cap ÷ the job's peak")
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.repeats < 1 or not 0 < arguments.share < 1:
        parser.error("--repeats must be at least 1, and --share between 0 and 1")
    for name in arguments.check:
        checks[name](arguments.job or list(MOST_SLOWDOWN), arguments.share, arguments.repeats)
    print("", *misses or ["Every target is met."], sep="\n")
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
