"""What the newer releases of PyTorch added, and a release that is newer than we know."""

import os
import subprocess
import sys

import pytest
import torch
from pagequilt import _releases
from support import MIB, empty, segment_of
from torch.cuda import MemPool, memory, use_mem_pool


@pytest.mark.since("2.12")
def test_a_live_block_has_the_traceback_of_its_request():
    def takes_a_block():
        return empty(4096)

    memory._record_memory_history(stacks="python")
    tensor = takes_a_block()
    address = tensor.data_ptr()
    assert "takes_a_block" in [frame["name"] for frame in memory._allocation_traceback(address)]
    assert memory._allocation_traceback(address + 512) is None
    del tensor
    assert memory._allocation_traceback(address) is None


@pytest.mark.since("2.13")
def test_each_pools_statistics_follow_it_until_its_memory_has_gone():
    def reserved(size, part):
        stats = torch.cuda.memory_stats_as_nested_dict()["reserved_bytes_by_private_pools"]
        return stats[identity][size][part] // MIB

    pool = MemPool()
    identity, _outside = pool.id, empty(10 * MIB)
    with use_mem_pool(pool):
        small = empty(1)
        assert reserved("all", "current") == 2
        empty(32 * MIB)
    del pool
    assert [reserved(size, "peak") for size in ("all", "small_pool", "large_pool")] == [34, 2, 32]
    assert [reserved("all", part) for part in ("current", "allocated", "freed")] == [2, 34, 32]
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    del small
    torch.cuda.empty_cache()
    assert [reserved("all", part) for part in ("current", "peak", "freed")] == [0, 2, 2]


@pytest.mark.since("2.13")
def test_placing_a_tensor_at_an_address_is_a_clear_error():
    storage = empty(MIB).untyped_storage()
    address = storage.data_ptr()
    storage.resize_(0)
    with pytest.raises(NotImplementedError, match="pagequilt cannot place"):
        storage._resize_with_addr_(MIB, address)


@pytest.mark.since("2.14")
@pytest.mark.parametrize("skipped", [[], ["annotate"]])
def test_a_live_block_can_be_annotated(skipped):
    assert memory._memory_metadata_supported()
    tensor = empty(1000)
    memory._record_memory_history(context=None, skip_actions=skipped)
    memory._annotate_tensor(tensor, "weights")
    entries = memory._snapshot()["device_traces"][0]
    found = [
        (each["action"], each["addr"], each["size"], each["user_metadata"]) for each in entries
    ]
    assert found == ([] if skipped else [("annotate", tensor.data_ptr(), 1000, "weights")])
    with pytest.raises(RuntimeError, match="pagequilt"):
        torch._C._cuda_annotateMemory(tensor.data_ptr() + 8, "inside")


@pytest.mark.since("2.16")
def test_a_segment_names_its_reservation_but_restoring_one_is_a_clear_error():
    pool = MemPool()
    with use_mem_pool(pool):
        tensor = empty(MIB)
    segment = segment_of(tensor)
    offset = segment["address"] - segment["expandable_segment_base"]
    assert 0 <= offset <= segment["expandable_reservation_size"] - segment["total_size"]
    assert segment["expandable_segment_size"] == 2 * MIB
    with pytest.raises(NotImplementedError, match="pagequilt cannot restore"):
        memory._restore_expandable_segments([segment], pool.id)


def as_if_newer(tmp_path, **variables):
    """Installs twice where this release is the first that we do not know."""
    backend = _releases.backend_path(torch)
    (tmp_path / backend.name).symlink_to(backend)
    program = (
        "import pagequilt, torch; major, minor = pagequilt._releases.release_of(torch);"
        "pagequilt._releases.NEWEST = major, minor - 1;"
        "pagequilt.torch.install(); pagequilt.torch.install();"
        "print(torch.cuda.get_allocator_backend(), torch.cuda.is_initialized())"
    )
    environment = os.environ | {"PAGEQUILT_CACHE_DIR": str(tmp_path)} | variables
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_a_newer_release_runs_with_one_warning_after_its_self_check(tmp_path):
    done = as_if_newer(tmp_path, PAGEQUILT_CONF="limit:1MiB")
    assert done.stdout == "pagequilt False\n", done.stderr
    assert done.stderr.count("is newer. The backend compiled and passed") == 1
    assert len(list(tmp_path.glob("*.passed"))) == 1


def test_a_newer_release_that_fails_its_self_check_is_refused_with_the_reason(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import torch; torch.cuda.memory_allocated = lambda: 'changed'"
    )
    done = as_if_newer(tmp_path, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert done.returncode == 1
    assert "is newer. It was tried, and failed" in done.stderr
    assert "the memory allocated is 'changed'" in done.stderr
    assert not list(tmp_path.glob("*.passed"))
