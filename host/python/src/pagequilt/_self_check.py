"""A program that checks that PyTorch and the backend understand each other. It runs no kernel."""

from __future__ import annotations

from typing import Any

from pagequilt._backend import Backend
from pagequilt._compile import backend_path

_SIZE = 3 << 20


def _expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise SystemExit(f"{what} is {found!r}, not {wanted!r}")


def _check_on_a_gpu(torch: Any) -> None:
    def empty(size: int) -> Any:
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    def live_blocks(segments: list[dict[str, Any]]) -> list[int]:
        blocks = (block for segment in segments for block in segment["blocks"])
        return [block["address"] for block in blocks if block["state"] == "active_allocated"]

    tensor = empty(_SIZE)
    tensor.record_stream(torch.cuda.Stream())
    _expect("the memory allocated", torch.cuda.memory_allocated(), _SIZE)
    _expect("the snapshot's blocks", live_blocks(torch.cuda.memory_snapshot()), [tensor.data_ptr()])
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        pooled = empty(_SIZE)
    _expect("a pool's blocks", live_blocks(pool.snapshot()), [pooled.data_ptr()])
    try:
        empty(1 << 50)
    except torch.OutOfMemoryError:
        del tensor, pooled, pool
    torch.cuda.empty_cache()
    _expect("the number of refusals", torch.cuda.memory_stats()["num_ooms"], 1)
    _expect("the memory left reserved", torch.cuda.memory_reserved(), 0)


def main() -> None:
    import torch

    Backend(torch, backend_path(torch)).follow_settings()
    _expect("the allocator", torch.cuda.get_allocator_backend(), "pagequilt")
    if torch.cuda.is_available():
        _check_on_a_gpu(torch)
    else:
        print("no GPU")


if __name__ == "__main__":
    main()
