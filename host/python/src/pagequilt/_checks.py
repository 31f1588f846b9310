"""Quick checks on a GPU, which the doctor and the tests share.

Each wants a new process in which the backend is installed. It raises if it fails. All but the last
use only fills and copies, and look at the results on the host.
"""

import copy
import os
import random
from collections.abc import Callable
from typing import Any

import torch

import pagequilt

MIB = 1 << 20


def _expect(holds: object, what: str) -> None:
    if not holds:
        raise AssertionError(f"expected {what}")


def _filled(size: int, mark: int) -> Any:
    return torch.full((size // 4,), mark, dtype=torch.int32, device="cuda")


def _expect_mark(tensor: Any, mark: int) -> None:
    least, most = map(int, tensor.cpu().aminmax())
    _expect(least == most == mark, f"{mark} in all of {tensor.nbytes} bytes, not {least} to {most}")


def requests() -> None:
    """Requests reach pagequilt, are counted, and go back to the driver."""
    tensors = [_filled(size, size) for size in (512, MIB, 30 * MIB)]
    requested = pagequilt.torch.allocator().stats()["requested_bytes.all.current"]
    _expect(requested == torch.cuda.memory_allocated() == 512 + 31 * MIB, "equal counts")
    while tensors:
        _expect_mark(tensors[-1], tensors.pop().nbytes)
    torch.cuda.empty_cache()
    _expect(torch.cuda.memory_reserved() == 0, "all memory to go back")


def contents() -> None:
    """Tensors keep their contents while idle pages move around them."""
    os.environ["PAGEQUILT_CONF"] = f"{os.environ.get('PAGEQUILT_CONF', '')},slack:0".lstrip(",")
    rng, live = random.Random(1), dict[int, Any]()
    for mark in range(100):
        live[mark] = _filled(int(2 ** rng.uniform(18, 26)), mark)
        while len(live) > rng.randrange(4, 16):
            chosen = rng.choice(list(live))
            _expect_mark(live.pop(chosen), chosen)


def streams() -> None:
    """A block that a busy stream still reads is not handed out again."""
    source, target, side = _filled(8 * MIB, 1), _filled(8 * MIB, 0), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(5 * 10**8)
        target.copy_(source)
    source.record_stream(side)
    del source
    other = _filled(8 * MIB, 2)
    torch.cuda.synchronize()
    _expect_mark(target, 1)
    _expect_mark(other, 2)


def graphs() -> None:
    """A graph keeps its memory through other requests and a trim."""
    source, graph = _filled(16 * MIB, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source.clone().clone()
    torch.cuda.empty_cache()
    other = _filled(16 * MIB, 2)
    source.fill_(3)
    graph.replay()
    _expect_mark(result, 3)
    _expect_mark(other, 2)


def pools() -> None:
    """A MemPool holds its own tensors, and its memory goes with it."""
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensor = _filled(4 * MIB, 1)
    _expect_mark(tensor, 1)
    _expect(sum(each["active_size"] for each in pool.snapshot()) == 4 * MIB, "it in the pool")
    del tensor, pool
    torch.cuda.empty_cache()
    _expect(torch.cuda.memory_reserved() == 0, "all memory to go back")


def limit() -> None:
    """A request beyond the limit raises OutOfMemoryError, and one within it then fits."""
    torch.cuda.set_per_process_memory_fraction(256 * MIB / torch.cuda.mem_get_info()[1])
    try:
        _filled(512 * MIB, 1)
    except torch.OutOfMemoryError:
        _expect_mark(_filled(64 * MIB, 2), 2)
    else:
        _expect(False, "OutOfMemoryError")


def training() -> None:
    """A small network learns what it does on the CPU."""
    torch.manual_seed(1)
    layers = torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 16)
    on_cpu, batches = torch.nn.Sequential(*layers), torch.randn(5, 64, 256)
    on_gpu = copy.deepcopy(on_cpu).cuda()
    for model, device in ((on_cpu, "cpu"), (on_gpu, "cuda")):
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        for batch in batches:
            optimizer.zero_grad()
            model(batch.to(device)).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(on_gpu.cpu().state_dict(), on_cpu.state_dict(), atol=1e-4, rtol=1e-3)


CHECKS: dict[str, Callable[[], None]] = {
    check.__name__: check for check in (requests, contents, streams, graphs, pools, limit, training)
}
