"""Runs the jobs on pagequilt and on PyTorch's expandable segments, and prints tables.

Each job has a process for each allocator, and they take turns. The exit status is 1 if a target is
missed.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import os
import sys
from concurrent.futures import Future, ProcessPoolExecutor
from statistics import median
from typing import Any

STEPS = {
    "gpt2_train": 12,
    "llama_varlen": 16,
    "llm_decode": 10,
    "resnet_multiscale": 24,
    "graph_net": 40,
    "serve_streams": 16,
    "prefetch_overlap": 16,
}
ALLOCATORS = {
    "default": ("pytorch", "PYTORCH_ALLOC_CONF", "expandable_segments:False"),
    "expandable": ("pytorch", "PYTORCH_ALLOC_CONF", "expandable_segments:True"),
    "pagequilt": ("pagequilt", "PAGEQUILT_CONF", ""),
    "pagequilt, wait": ("pagequilt", "PAGEQUILT_CONF", "cross_stream:wait"),
}
CAPPED_JOBS = ("serve_streams", "prefetch_overlap")
CAPS = (1.05, 1.03, 1.02, 1.01)
MOST_TIME = 1.02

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


class Comparison:
    def __init__(self, jobs: list[str], repeats: int) -> None:
        self.repeats, self.misses = repeats, list[str]()
        self.requested: dict[str, int] = {}
        spawn = multiprocessing.get_context("spawn")
        self.workers = {
            (job, allocator): ProcessPoolExecutor(1, spawn)
            for job in jobs
            for allocator in self.timed(job) + ["default"] * (job in CAPPED_JOBS)
        }
        # All of them import now, so that none does so while another is timed.
        for ready in [worker.submit(prepare, key[1]) for key, worker in self.workers.items()]:
            ready.result()

    @staticmethod
    def timed(job: str) -> list[str]:
        return ["expandable", "pagequilt"] + ["pagequilt, wait"] * (job == "prefetch_overlap")

    def start(self, job: str, allocator: str, *arguments: Any) -> Future[Any]:
        return self.workers[job, allocator].submit(run, job, *arguments)

    def judge(self, what: str, value: float, most: float) -> str:
        if value <= most:
            return f"{value:.3f}"
        self.misses.append(f"{what} is {value:.3f}, above {most}")
        return f"**{value:.3f}**"

    def compare(self, job: str) -> None:
        allocators = self.timed(job)
        runs: dict[str, list[Result]] = {allocator: [] for allocator in allocators}
        for _ in range(self.repeats):
            for allocator in allocators:
                runs[allocator].append(self.start(job, allocator, STEPS[job]).result())
        # Training adds in no fixed order, so only deterministic kernels give the very same sums.
        exact = {each: self.start(job, each, 3, None, True) for each in allocators}
        sums = {each: future.result()["checksum"] for each, future in exact.items()}

        self.requested[job] = max(each["requested"] for each in runs["pagequilt"])
        base = runs["expandable"]
        for allocator, results in runs.items():
            seconds = median(each["seconds"] for each in results)
            time = seconds / median(each["seconds"] for each in base)
            waste = max(each["reserved"] / each["requested"] for each in results)
            reserved = max(each["reserved"] for each in results)
            share = reserved / max(each["reserved"] for each in base)
            drift = max(abs(each["checksum"] / base[0]["checksum"] - 1) for each in results)
            cells = [f"{value:.3f}" for value in (time, waste, share)]
            name = f"{job} on {allocator}:"
            if allocator == "pagequilt":
                cells[0] = self.judge(f"{name} time", time, MOST_TIME)
            if allocator != "expandable" and job == "prefetch_overlap":
                most = 0.8 if allocator == "pagequilt" else 0.4
                cells[2] = self.judge(f"{name} reserved ÷ PyTorch's", share, most)
            elif allocator != "expandable":
                most = 1.06 if job == "serve_streams" else 1.03
                cells[1] = self.judge(f"{name} reserved ÷ requested", waste, most)
            if sums[allocator] != sums["expandable"]:
                self.misses.append(f"{name} the checksum differs")
            times = " ".join(f"{each['seconds']:.2f}" for each in results)
            row(
                job,
                allocator,
                times,
                *cells,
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
    arguments = parser.parse_args()
    jobs = arguments.job or list(STEPS)
    comparison = Comparison(jobs, arguments.repeats)

    heading(
        "job",
        "allocator",
        "seconds",
        "median ÷ PyTorch's",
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
    if capped := [job for job in CAPPED_JOBS if job in comparison.requested]:
        heading("job", "cap, GiB", "÷ requested", "default", "expandable", "pagequilt")
        if not any(comparison.only_pagequilt_fits(job, cap) for job in capped for cap in CAPS):
            comparison.misses.append("under no cap did only pagequilt complete")
    print("", *comparison.misses or ["Every target is met."], sep="\n")
    sys.exit(bool(comparison.misses))


if __name__ == "__main__":
    main()
