"""pagequilt's pinned memory beside PyTorch's, on a GPU. Each runs in a process of its own.

Prints lines of `WORKLOAD ALLOCATOR key=value…`, which figures.py merges.
"""

import argparse
import collections
import ctypes
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pagequilt
import torch
from pagequilt import _compile, _toolchain

MIB, GIB = 1 << 20, 1 << 30
Results = Iterator[tuple[str, dict[str, float]]]


def pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def milliseconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    kept = action(*arguments)
    took = time.perf_counter() - start
    del kept
    return 1000 * took


def start_afresh() -> None:
    torch.cuda.synchronize()
    torch._C._host_emptyCache()


def memory(largest: int) -> Results:
    """The most that is held, over the most that the program has in use. Each buffer is copied."""
    draw = random.Random(1)
    workloads = {
        "growing": (1, [largest * step // 24 for step in range(1, 25)]),
        "any_size": (4, [int(largest * 2 ** draw.uniform(-11, -0.5)) for _ in range(100)]),
        "batches": (8, [int(largest * draw.uniform(0.01, 0.06)) for _ in range(100)]),
    }
    target = torch.empty(largest, dtype=torch.uint8, device="cuda")
    for name, (most_live, sizes) in workloads.items():
        start_afresh()
        live, in_use, held, seconds = collections.deque[torch.Tensor](), 0, 0, 0.0
        for size in sizes:
            if len(live) == most_live:
                live.popleft()
                torch.cuda.synchronize()
            start = time.perf_counter()
            live.append(pinned(size))
            seconds += time.perf_counter() - start
            target[:size].copy_(live[-1], non_blocking=True)
            torch.cuda.synchronize()
            in_use = max(in_use, sum(map(len, live)))
            held = max(held, torch.cuda.host_memory_stats()["allocated_bytes.current"])
        live.clear()
        yield name, {"ratio": held / in_use, "in_use_gib": in_use / GIB, "requests_s": seconds}


def first(largest: int) -> Results:
    """A request that finds the cache empty; and that, with the first write of all its bytes."""
    for size in (4096, MIB, 100 * MIB, 512 * MIB, largest // 2):
        times = collections.defaultdict[str, list[float]](list)
        for _ in range(3 if size <= 100 * MIB else 1):
            start_afresh()
            times["ms"].append(milliseconds(pinned, size))
            buffer = pinned(size)
            write = milliseconds(ctypes.memset, buffer.data_ptr(), 1, size)
            times["written_ms"].append(times["ms"][-1] + write)
            del buffer
        yield f"first_{size / MIB:g}MiB", {key: min(each) for key, each in times.items()}


def copies(largest: int) -> Results:
    for size in (MIB, largest // 8):
        host, device = pinned(size), torch.empty(size, dtype=torch.uint8, device="cuda")
        count, rates = min(largest // size, 256), {}
        for key, to, source in (("up_gib_s", device, host), ("down_gib_s", host, device)):
            to.copy_(source)
            start = time.perf_counter()
            for _ in range(count):
                to.copy_(source, non_blocking=True)
            torch.cuda.synchronize()
            rates[key] = count * size / GIB / (time.perf_counter() - start)
        yield f"copy_{size / MIB:g}MiB", rates


def hits(_: int) -> Results:
    source, cpu = Path(__file__).with_name("pinned_hits.cpp"), "lib/libtorch_cpu.so"
    libraries = [*_toolchain.libraries(torch), str(Path(torch.__path__[0]) / cpu)]
    name = _compile.cached_name("pinned-hits", torch.version.git_version, [source])
    arguments = [*_toolchain.flags(torch), str(source), *libraries]
    loops = ctypes.CDLL(str(_compile.find_or_compile("benchmark", name, lambda: arguments)))
    loops.through_pytorch.restype = loops.through_c.restype = ctypes.c_double
    for name, sizes_change in (("hit", False), ("hit_of_changing_size", True)):
        start_afresh()
        unused, used = (loops.through_pytorch(sizes_change, is_used) for is_used in (False, True))
        yield name, {"ns": unused, "used_ns": used}
    if torch.cuda.get_allocator_backend() == "pagequilt":
        own = pagequilt.PinnedAllocator(pagequilt.torch.allocator())
        yield "hit_from_c", {"ns": loops.through_c(own._handle)}


PARTS = {part.__name__: part for part in (hits, copies, first, memory)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allocator", choices=["pytorch", "pagequilt"], help="only this one")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--largest-mib", type=int, default=3000)
    parser.add_argument("--settings", default="", help="pagequilt's")
    options = parser.parse_args()
    if not options.allocator:
        for allocator in ("pytorch", "pagequilt"):
            subprocess.run([sys.executable, *sys.argv, "--allocator", allocator], check=True)
        return
    if options.allocator == "pagequilt":
        pagequilt.torch.install()
        pagequilt.torch.serve_pin_memory(options.settings)
    pinned(1).cuda()
    for part in options.parts:
        for workload, figures in PARTS[part](options.largest_mib * MIB):
            pairs = (f"{key}={value:.4g}" for key, value in figures.items())
            print(workload, options.allocator, *pairs, flush=True)


if __name__ == "__main__":
    main()
