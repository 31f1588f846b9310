"""Snapshots, and what is recorded for them."""

import json
import pickle
import time

import pytest
import torch
from support import MIB, empty
from torch.cuda import _memory_viz
from torch.cuda.memory import _record_memory_history as record
from torch.cuda.memory import _snapshot as snapshot


def entries(action=None):
    return [each for each in snapshot()["device_traces"][0] if action in (None, each["action"])]


def block_of(tensor):
    blocks = (block for segment in snapshot()["segments"] for block in segment["blocks"])
    return next(block for block in blocks if block["address"] == tensor.data_ptr())


def names(item):
    return [frame["name"] for frame in item.get("frames", [])]


def takes_a_block(holder):
    holder.append(empty(12345))


def drops_a_block(holder):
    holder.clear()


@pytest.mark.parametrize("context", [None, "state", "alloc", "all"])
def test_frames_are_kept_where_the_context_says(context):
    record(context=context, stacks="python")
    holder = []
    takes_a_block(holder)
    assert block_of(holder[0])["requested_size"] == 12345
    assert ("takes_a_block" in names(block_of(holder[0]))) == (context is not None)
    drops_a_block(holder)
    torch.cuda.empty_cache()
    assert ("takes_a_block" in names(entries("alloc")[0])) == (context in ("alloc", "all"))
    assert ("drops_a_block" in names(entries("free_requested")[0])) == (context == "all")
    assert ("empty_cache" in names(entries("segment_unmap")[0])) == (context == "all")


@pytest.mark.parametrize(("stacks", "function"), [("python", "scripted"), ("all", "empty_cuda")])
def test_frames_include_torchscript_and_cpp(stacks, function):
    record(stacks=stacks)

    @torch.jit.script
    def scripted():
        return torch.rand(99, device="cuda")

    assert any(function in name for name in names(block_of(scripted())))


def test_entries_come_in_order_with_their_stream_time_and_metadata():
    record(stacks="python")
    torch.cuda.memory._set_memory_metadata("step 7")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        address = empty(1000).data_ptr()
    torch.cuda.empty_cache()
    with pytest.raises(torch.OutOfMemoryError):
        empty(1 << 42)
    found = entries()
    assert [each["action"] for each in found] == (
        ["segment_map", "alloc", "free_requested", "free_completed", "segment_unmap", "oom"]
    )
    assert [found[1][key] for key in ("addr", "size", "stream")] == (
        [address, 1000, stream.cuda_stream]
    )
    assert found[-1]["device_free"] > 0
    assert {each["user_metadata"] for each in found} == {"step 7"}
    assert all(abs(each["time_us"] / 1e6 - time.time()) < 600 for each in found)


def test_the_history_is_a_ring_that_can_skip_actions_and_be_cleared():
    skipped = ["free_requested", "free_completed"]
    record(max_entries=3, context=None, skip_actions=skipped)
    for size in range(1, 6):
        empty(size)
    assert [each["size"] for each in entries()] == [3, 4, 5]
    record(context=None, clear_history=True)
    assert torch._C._cuda_isHistoryEnabled()
    assert entries() == []
    record(None)
    empty(1)
    assert not torch._C._cuda_isHistoryEnabled()
    assert entries() == []


def test_annotations_are_recorded():
    record(context=None, global_record_annotations=True)
    with torch.profiler.record_function("a phase"):
        empty(1)
    found = [(each["name"], each["stage"]) for each in snapshot()["external_annotations"]]
    assert found == [("a phase", "START"), ("a phase", "END")]


def test_pytorchs_viewer_reads_a_dump(tmp_path):
    record(stacks="python")
    holder = [empty(size * MIB) for size in (1, 5, 40)]
    takes_a_block(holder)
    del holder[1]
    torch.cuda.memory._dump_snapshot(tmp_path / "dump.pickle")
    dump = pickle.loads((tmp_path / "dump.pickle").read_bytes())
    assert "takes_a_block" in json.dumps(dump)
    assert "total_reserved" in _memory_viz.segsum(dump)
    assert "del " in _memory_viz.trace(dump)
    assert "<html" in _memory_viz.trace_plot(dump)
    assert torch.cuda.memory_snapshot(include_traces=False) == dump["segments"]


def test_the_profiler_sees_requests_and_frees():
    empty(1)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        empty(3 * MIB)
    usage = {event.name: event.device_memory_usage for event in profile.events()}
    assert (usage["aten::empty"], usage["[memory]"]) == (3 * MIB, -3 * MIB)
