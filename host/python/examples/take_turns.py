"""Takes turns between a model that serves through a captured graph, and a trainer.

The model's cache fills most of the GPU, so the trainer fits only while the model sleeps. Each run
is a process of its own: one never sleeps or trains, one sleeps with pagequilt, and one with the
torch_memory_saver package, if that is installed. It fails if a result or a target is missed.

The trainer's turn is so short that each wake waits for the driver to clear the memory that was
given back. `--rest 0.3` shows the cost after a longer turn.
"""

from __future__ import annotations

import argparse
import hashlib
import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import torch

MIB, GIB = 1 << 20, 1 << 30
WIDTH, BATCH, STEPS = 4096, 32, 8
REGIONS = {"weights": True, "graph": True, "cache": False}
"""Whether each keeps its contents."""
AWAKE, OURS, PEER = "awake", "pagequilt", "torch_memory_saver"


class Pagequilt:
    def __init__(self, dedicated_cache: bool) -> None:
        import pagequilt

        pagequilt.torch.install()
        self.pause, self.resume = pagequilt.torch.pause, pagequilt.torch.resume
        self._api, self._dedicated_cache = pagequilt.torch, dedicated_cache

    def region(self, name: str) -> AbstractContextManager[None]:
        dedicated = name == "cache" and self._dedicated_cache
        return self._api.region(name, keep=REGIONS[name], dedicated=dedicated)

    def capture(self, graph: Any, stream: Any, work: Callable[[], Any]) -> Any:
        with self.region("graph"), torch.cuda.graph(graph, stream=stream):
            return work()


class MemorySaver:
    def __init__(self) -> None:
        from torch_memory_saver import torch_memory_saver

        # Or it would pin host memory anew for each sleep.
        torch_memory_saver.retain_cpu_backup = True
        self._saver = torch_memory_saver
        self.pause, self.resume = self._saver.pause, self._saver.resume

    def region(self, name: str) -> Any:
        return self._saver.region(name, enable_cpu_backup=REGIONS[name])

    def capture(self, graph: Any, stream: Any, work: Callable[[], Any]) -> Any:
        with self._saver.cuda_graph(graph, stream=stream, tag="graph", enable_cpu_backup=True):
            return work()


def load_weight(rows: int, columns: int) -> Any:
    """As from a checkpoint of a wider type, through a temporary."""
    return torch.empty(rows, columns, device="cuda").normal_(std=columns**-0.5).bfloat16()


class Server:
    def __init__(self, memory: Pagequilt | MemorySaver, layers: int, cache_bytes: int) -> None:
        with memory.region("weights"):
            widths = range(WIDTH, WIDTH + 1024 * layers, 1024)
            self.weights = [(load_weight(WIDTH, it), load_weight(it, WIDTH)) for it in widths]
        self.load_ratio = torch.cuda.max_memory_reserved() / torch.cuda.max_memory_allocated()
        with memory.region("cache"):
            shape = STEPS, cache_bytes // (2 * layers * STEPS) // MIB * MIB
            self.caches = [
                torch.empty(shape, dtype=torch.bfloat16, device="cuda") for _ in range(layers)
            ]
        self.bytes = sum(it.nbytes for pair in (*self.weights, self.caches) for it in pair)
        # The part that a batch uses is spread over each cache, from end to end.
        self.windows = [cache[:, -BATCH * WIDTH :] for cache in self.caches]
        self.state = torch.zeros(BATCH, WIDTH, dtype=torch.bfloat16, device="cuda")
        self.position = torch.zeros(1, dtype=torch.long, device="cuda")

        # Outside any region, since this is when cuBLAS takes the workspace that it keeps.
        stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.step()
        self.output = memory.capture(self.graph, stream, self.step)

    def step(self) -> Any:
        state = self.state
        for (up, down), window in zip(self.weights, self.windows, strict=True):
            value = torch.nn.functional.gelu(state @ up) @ down
            window.index_copy_(0, self.position, value.view(1, -1))
            state = torch.tanh(state + window.sum(0).view(BATCH, WIDTH))
        return state

    def serve(self, seed: int) -> str:
        """Decodes a batch, and returns a digest of the result."""
        for window in self.windows:
            window.zero_()
        self.state.copy_(torch.randn(BATCH, WIDTH, generator=torch.manual_seed(seed)).bfloat16())
        for position in range(STEPS):
            self.position.fill_(position)
            self.graph.replay()
            self.state.copy_(self.output)
        return hashlib.sha256(self.state.cpu().view(torch.uint8).numpy()).hexdigest()


def train(scale: Any, activation_bytes: int) -> None:
    """One step, whose saved activations take about so much."""
    activation = torch.ones(activation_bytes // (4 * 16 * WIDTH), WIDTH, device="cuda")
    for _ in range(15):
        activation = torch.tanh(activation * scale)
    activation.mean().backward()
    scale.data -= 0.01 * scale.grad
    scale.grad = None


def device_used() -> int:
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return int(total - free)


def host_used() -> int:
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) << 10


def run(name: str, options: argparse.Namespace) -> dict[str, Any]:
    memory = MemorySaver() if name == PEER else Pagequilt(options.dedicated_cache)
    torch.manual_seed(0)
    before, total = device_used(), torch.cuda.mem_get_info()[1]
    server = Server(memory, options.layers, int(options.cache_share * total))
    scale = torch.ones(WIDTH, device="cuda", requires_grad=True)
    torch.cuda.empty_cache()
    rounds = []

    def each_region(action: Callable[[str], None], seconds: dict[bool, float]) -> None:
        for region, keeps in REGIONS.items():
            start = time.perf_counter()
            action(region)
            torch.cuda.synchronize()
            seconds[keeps] += time.perf_counter() - start

    for number in range(options.rounds):
        digest, seconds = server.serve(number), {True: 0.0, False: 0.0}
        held, returned = device_used() - before, 0
        if name != AWAKE:
            each_region(memory.pause, seconds)
            returned = held + before - device_used()
            train(scale, int(options.trainer_share * total))
            torch.cuda.empty_cache()
            time.sleep(options.rest)
            each_region(memory.resume, seconds)
        figures = {"held": held, "host": host_used(), "returned": returned}
        rounds.append(
            {"digest": digest, "kept": seconds[True], "dropped": seconds[False]} | figures
        )
    series = {key: [each[key] for each in rounds] for key in rounds[0]}
    return series | {"bytes": server.bytes, "load_ratio": server.load_ratio}


def run_all(names: list[str]) -> dict[str, dict[str, Any]]:
    """All start together, since importing takes long, and then each has the GPU in turn."""
    children = {}
    for name in names:
        hook = importlib.import_module(PEER).configure_subprocess if name == PEER else nullcontext
        with hook():
            command = [sys.executable, __file__, *sys.argv[1:], "--child", name]
            children[name] = Popen(command, stdin=PIPE, stdout=PIPE, text=True)
    print("run                 load  held GiB  returned  sleep and wake, ms: kept  dropped  first")
    runs = {}
    for name, child in children.items():
        output = child.communicate("go")[0]
        if child.returncode == 0:
            runs[name] = summarise(name, json.loads(output.splitlines()[-1]))
    return runs


def summarise(name: str, run: dict[str, Any]) -> dict[str, Any]:
    """The first round pins host memory and loads kernels, so times and growth leave it out."""
    first = run["kept"][0] + run["dropped"][0]
    run |= {kind: statistics.median(run[kind][1:]) for kind in ("kept", "dropped")}
    run["share"] = min(run["returned"]) / run["bytes"]
    print(
        f"{name:18} {run['load_ratio']:5.3f} {max(run['held']) / GIB:9.3f} {run['share']:9.4f} "
        f"{run['kept'] * 1e3:25.1f} {run['dropped'] * 1e3:8.1f} {first * 1e3:6.0f}",
        flush=True,
    )
    return run


def judge(runs: dict[str, dict[str, Any]]) -> dict[str, bool]:
    ours = runs[OURS]
    verdicts = {
        "the outputs equal those of a run that never sleeps": ours["digest"]
        == runs[AWAKE]["digest"],
        "the outputs differ from round to round": len(set(ours["digest"])) == len(ours["digest"]),
        "nothing grows on the device": max(ours["held"][1:]) == ours["held"][1],
        "nothing grows on the host": ours["host"][-1] <= ours["host"][1] + 16 * MIB,
        "asleep, 99% of the regions' bytes are back": ours["share"] >= 0.99,
        "loading holds at most 1.03 of the peak in use": ours["load_ratio"] <= 1.03,
    }
    print("MiB held in each round:", *(held // MIB for held in ours["held"]))
    if peer := runs.get(PEER):
        verdicts[f"it holds less than {PEER}"] = max(ours["held"]) < max(peer["held"])
        for kind in ("kept", "dropped"):
            verdicts[f"it takes no longer with contents {kind}"] = ours[kind] <= peer[kind]
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--cache-share", type=float, default=0.87, help="of the GPU's memory")
    parser.add_argument("--trainer-share", type=float, default=0.13, help="for its activations")
    parser.add_argument("--dedicated-cache", action="store_true", help="with dedicated=True")
    parser.add_argument("--rest", type=float, default=0, help="seconds to wait before each wake")
    parser.add_argument("--no-peer", action="store_true", help=f"leave {PEER} out")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 3:
        parser.error("it takes three rounds to tell whether anything grows")
    if options.child:
        if sys.stdin.read() == "go":
            print(json.dumps(run(options.child, options)))
        return
    has_peer = not options.no_peer and importlib.util.find_spec(PEER) is not None
    names = [AWAKE, OURS, PEER] if has_peer else [AWAKE, OURS]
    runs = run_all(names)
    verdicts = judge(runs) if AWAKE in runs and OURS in runs else {}
    verdicts |= {f"the run called {name} ends": name in runs for name in names}
    for claim, holds in verdicts.items():
        print("ok    " if holds else "FAILED", claim)
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main()
