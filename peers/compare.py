"""Runs the jobs on pagequilt and on PyTorch's expandable segments, and prints tables.

Each allocator has a process, and they take turns at each job. A job's time is the sum of each
step's best time, so what only a first run pays for, such as compiling kernels, is left out. Every
run starts with an empty allocator. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import os
import sys
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

STEPS = {
    "gpt2_train": 12,
    "llama_varlen": 16,
    "llm_decode": 10,
    "resnet_multiscale": 24,
    "graph_net": 40,
    "serve_streams": 16,
    "prefetch_overlap": 16,
    "table_joins": 30,
}
ALLOCATORS = {
    "default": ("pytorch", "PYTORCH_ALLOC_CONF", "expandable_segments:False"),
    "expandable": ("pytorch", "PYTORCH_ALLOC_CONF", "expandable_segments:True"),
    "pagequilt": ("pagequilt", "PAGEQUILT_CONF", ""),
    "no-fence": ("pagequilt", "PAGEQUILT_CONF", "device_fence:False"),
    "wait": ("pagequilt", "PAGEQUILT_CONF", "cross_stream:wait"),
    "fixed-pages": ("pagequilt", "PAGEQUILT_CONF", "adaptive_pages:False"),
}
# What each of pagequilt's other settings is shown on.
OTHER_SETTINGS = {
    "no-fence": tuple(STEPS),
    "wait": ("prefetch_overlap",),
    "fixed-pages": ("table_joins",),
}
CAPPED_JOBS = ("serve_streams", "prefetch_overlap")
CAPS = (1.05, 1.03, 1.02, 1.01)
EXACT_STEPS = 3
# Two of the largest job fit in 80 GB.
SIDE_BY_SIDE = 2

MOST_TIME = 1.02
# Reserved ÷ requested.
MOST_WASTE = {
    "gpt2_train": 1.010,
    "llama_varlen": 1.010,
    "llm_decode": 1.024,
    "resnet_multiscale": 1.008,
    "graph_net": 1.010,
    "serve_streams": 1.06,
    "table_joins": 1.05,
}
# Reserved ÷ PyTorch's.
MOST_SHARE = {("prefetch_overlap", "pagequilt"): 0.8, ("prefetch_overlap", "wait"): 0.4}

Result = dict[str, Any]


def prepare(allocator: str) -> None:
    name, variable, settings = ALLOCATORS[allocator]
    os.environ[variable] = settings
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import jobs
    import torchvision  # noqa: F401
    from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

    jobs.use_allocator(name)


def run(job: str, steps: int, cap: float | None = None, exact: bool = False) -> Result | None:
    """Gives None if memory ran out, and leaves the allocator empty."""
    import jobs
    import torch

    torch.use_deterministic_algorithms(exact)
    try:
        result = jobs.run(job, steps, cap=cap)
    except torch.OutOfMemoryError:
        if cap is None:
            raise
        result = None
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    torch.cuda.empty_cache()
    return result


def best_seconds(results: list[Result]) -> float:
    runs: list[list[float]] = [each["step_seconds"] for each in results]
    return float(sum(min(step) for step in zip(*runs, strict=True)))


class Comparison:
    def __init__(self, allocators: list[str], repeats: int) -> None:
        self.repeats, self.misses = repeats, list[str]()
        self.requested: dict[str, int] = {}
        spawn = multiprocessing.get_context("spawn")
        self.workers = {allocator: ProcessPoolExecutor(1, spawn) for allocator in allocators}
        # All of them import now, so that none does so while another is timed.
        for ready in [worker.submit(prepare, name) for name, worker in self.workers.items()]:
            ready.result()

    def start(self, job: str, allocator: str, *arguments: Any) -> Future[Any]:
        return self.workers[allocator].submit(run, job, *arguments)

    def judge(self, what: str, value: float, most: float | None) -> str:
        if most is None or round(value, 3) <= most:
            return f"{value:.3f}"
        self.misses.append(f"{what} is {value:.3f}, above {most}")
        return f"**{value:.3f}**"

    def checksums(self, job: str, allocators: list[str]) -> dict[str, float]:
        """Training adds in no fixed order, so only deterministic kernels give the same sums."""
        sums: dict[str, float] = {}
        for at in range(0, len(allocators), SIDE_BY_SIDE):
            group = allocators[at : at + SIDE_BY_SIDE]
            started = {each: self.start(job, each, EXACT_STEPS, None, True) for each in group}
            sums |= {each: future.result()["checksum"] for each, future in started.items()}
        return sums

    def compare(self, job: str) -> None:
        others = [each for each in self.workers if job in OTHER_SETTINGS.get(each, ())]
        allocators = ["expandable", "pagequilt", *others]
        sums = self.checksums(job, allocators)
        runs: dict[str, list[Result]] = {allocator: [] for allocator in allocators}
        for _ in range(self.repeats):
            for allocator in allocators:
                runs[allocator].append(self.start(job, allocator, STEPS[job]).result())

        self.requested[job] = max(each["requested"] for each in runs["pagequilt"])
        base = runs["expandable"]
        for allocator, results in runs.items():
            time = best_seconds(results) / best_seconds(base)
            waste = max(each["reserved"] / each["requested"] for each in results)
            reserved = max(each["reserved"] for each in results)
            share = reserved / max(each["reserved"] for each in base)
            drift = max(abs(each["checksum"] / base[0]["checksum"] - 1) for each in results)
            name, judged = f"{job} on {allocator}:", allocator == "pagequilt"
            if sums[allocator] != sums["expandable"]:
                self.misses.append(f"{name} the checksum differs")
            row(
                job,
                allocator,
                " ".join(f"{each['seconds']:.2f}" for each in results),
                self.judge(f"{name} time", time, MOST_TIME if judged else None),
                self.judge(
                    f"{name} reserved ÷ requested", waste, MOST_WASTE.get(job) if judged else None
                ),
                self.judge(f"{name} reserved ÷ PyTorch's", share, MOST_SHARE.get((job, allocator))),
                f"{reserved / 1e9:.2f}",
                sums[allocator],
                f"{drift:.0e}",
            )

    def only_pagequilt_fits(self, job: str, share: float) -> bool:
        cap = share * self.requested[job]
        allocators = ("default", "expandable", "pagequilt")
        started = [self.start(job, allocator, STEPS[job], cap) for allocator in allocators]
        fits = [future.result() is not None for future in started]
        row(
            job,
            f"{cap / 2**30:.3f}",
            share,
            *("completes" if fit else "out of memory" for fit in fits),
        )
        return fits == [False, False, True]


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", action="append", choices=STEPS, help="by default, all of them")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        choices=[*OTHER_SETTINGS, "caps"],
        help="leave out one of pagequilt's other settings, or the search for a cap",
    )
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    jobs = arguments.job or list(STEPS)
    capped = [job for job in CAPPED_JOBS if job in jobs and "caps" not in arguments.skip]
    others = [each for each in OTHER_SETTINGS if each not in arguments.skip]
    allocators = ["expandable", "pagequilt", *others, *(["default"] if capped else [])]
    comparison = Comparison(allocators, arguments.repeats)

    heading(
        "job",
        "allocator",
        "seconds",
        "time ÷ PyTorch's",
        "reserved ÷ requested",
        "reserved ÷ PyTorch's",
        "GB",
        "deterministic checksum",
        "drift of timed runs",
    )
    for job in jobs:
        try:
            comparison.compare(job)
        except RuntimeError as error:
            comparison.misses.append(f"{job} failed: {error.__cause__ or error}")
    if capped := [job for job in capped if job in comparison.requested]:
        heading("job", "cap, GiB", "÷ requested", "default", "expandable", "pagequilt")
        if not any(comparison.only_pagequilt_fits(job, cap) for job in capped for cap in CAPS):
            comparison.misses.append("under no cap did only pagequilt complete")
    print("", *comparison.misses or ["Every target is met."], sep="\n")
    sys.exit(bool(comparison.misses))


if __name__ == "__main__":
    main()
