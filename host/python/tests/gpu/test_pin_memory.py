"""`pin_memory()` on pagequilt."""

import os

import pagequilt
import pytest
import torch
from support import KERNELS_RUN, MIB, capture, holds, keep_busy


@pytest.fixture(autouse=True)
def real_bytes(monkeypatch):
    monkeypatch.setenv("PAGEQUILT_STAND_IN_HOST", "real")


def pinned(size, byte=0):
    return torch.empty(size, dtype=torch.uint8, pin_memory=True).fill_(byte)


def stat(name):
    return pagequilt.torch.pinned_allocator().stats()[name]


def test_sizes_are_not_rounded_to_a_power_of_two():
    pagequilt.torch.serve_pin_memory()
    assert not torch.cuda.is_initialized()
    tensor = torch.full((33 * MIB,), 7, dtype=torch.uint8).pin_memory()
    assert tensor.is_pinned()
    assert tensor[MIB:].is_pinned()
    assert tensor.data_ptr() % 4096 == 0
    assert holds(tensor.cuda(non_blocking=True).to("cpu", non_blocking=False), 7)
    assert stat("allocated_bytes.all.current") == 33 * MIB
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] == 34 * MIB
    del tensor
    torch._C._host_emptyCache()
    assert stat("reserved_bytes.all.current") == 0


@pytest.mark.parametrize("settings", ["", "expandable_segments:False"])
def test_a_buffer_is_not_reused_under_its_copy(settings):
    pagequilt.torch.serve_pin_memory(f"limit:32MiB,{settings}")
    targets = [torch.empty(11 * MIB, dtype=torch.uint8, device="cuda") for _ in range(6)]
    keep_busy()
    for byte, target in enumerate(targets):
        target.copy_(pinned(12 * MIB, byte)[MIB:], non_blocking=True)
        assert stat("pending_bytes") >= 12 * MIB
    assert all(holds(target, byte) for byte, target in enumerate(targets))
    with pytest.raises(torch.OutOfMemoryError, match="pinned host memory"):
        pinned(33 * MIB)


def test_pytorch_keeps_what_it_pinned_earlier():
    earlier = pinned(MIB, 1)
    pagequilt.torch.serve_pin_memory()
    later, address = pinned(MIB, 2), earlier.data_ptr()
    assert holds(earlier.cuda(non_blocking=True), 1)
    assert holds(later.cuda(non_blocking=True), 2)
    del earlier
    assert stat("allocated_bytes.all.current") == MIB
    assert pinned(MIB).data_ptr() != address


@pytest.mark.since("2.11")
def test_a_capture_pins_through_pytorch_and_puts_off_a_free():
    pagequilt.torch.serve_pin_memory()
    before, target = [pinned(MIB, 3)], torch.empty(MIB, dtype=torch.uint8, device="cuda")

    def copies():
        target.copy_(before.pop(), non_blocking=True)
        target.copy_(pinned(MIB, 4), non_blocking=True)

    graph, _ = capture(copies)
    assert stat("allocation.all.allocated") == stat("allocation.all.current") == 1
    graph.replay()
    assert not KERNELS_RUN or holds(target, 4)
    del graph
    torch._C._host_emptyCache()
    assert stat("reserved_bytes.all.current") == 0


def test_a_buffer_that_was_freed_in_a_capture_makes_room_at_the_limit():
    pagequilt.torch.serve_pin_memory("limit:32MiB")
    before, target = [pinned(20 * MIB)], torch.empty(20 * MIB, dtype=torch.uint8, device="cuda")
    graph, _ = capture(lambda: target.copy_(before.pop(), non_blocking=True))
    del graph
    assert stat("allocation.all.current") == 1
    assert holds(pinned(30 * MIB, 6).cuda(), 6)


def test_a_gpu_that_is_opened_later_can_read_it():
    if torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")
    pagequilt.torch.serve_pin_memory()
    tensor = pinned(MIB, 5)
    assert holds(tensor.to("cuda:1", non_blocking=True), 5)


def test_a_data_loader_pins_its_batches():
    pagequilt.torch.serve_pin_memory()
    rows = torch.arange(64, dtype=torch.uint8).repeat_interleave(1000).view(64, 1000)
    loader = torch.utils.data.DataLoader(rows, batch_size=8, pin_memory=True, num_workers=1)
    for _ in range(2):
        batches = [batch.cuda(non_blocking=True) for batch in loader]
        assert torch.equal(torch.cat([batch.cpu() for batch in batches]), rows)
    assert stat("allocation.all.allocated") == 16


def test_a_forked_worker_reads_a_pinned_dataset():
    pagequilt.torch.serve_pin_memory()
    rows = torch.arange(64).view(8, 8)
    loader = torch.utils.data.DataLoader(
        rows.pin_memory(), batch_size=4, num_workers=1, multiprocessing_context="fork"
    )
    assert torch.equal(torch.cat(list(loader)), rows)


@pytest.mark.uninstalled
def test_the_environment_turns_it_on_and_bad_use_is_named():
    with pytest.raises(pagequilt.Error, match="install"):
        pagequilt.torch.serve_pin_memory()
    os.environ["PAGEQUILT_PIN_MEMORY"] = "limt:1GiB"
    with pytest.raises(pagequilt.Error, match="limit"):
        pagequilt.torch.install()
    os.environ["PAGEQUILT_PIN_MEMORY"] = "limit:1GiB"
    pagequilt.torch.install()
    assert stat("limit") == 1 << 30
    with pytest.raises(pagequilt.Error, match="other settings"):
        pagequilt.torch.serve_pin_memory()
