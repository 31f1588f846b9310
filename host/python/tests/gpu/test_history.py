"""Snapshots, and what is recorded for them."""

import ctypes
import gc
import json
import pickle
import time
from pathlib import Path

import pytest
import torch
import torch.fx.experimental._config
from pagequilt._releases import release_of
from support import MIB, empty, network, ones, segment_of
from torch.cuda import _memory_viz
from torch.cuda.memory import _record_memory_history as record
from torch.cuda.memory import _snapshot as snapshot
from torch.utils.viz._cycles import observe_tensor_cycles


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
    assert ("takes_a_block" in json.dumps(snapshot())) == (context in ("alloc", "all"))
    torch.cuda.empty_cache()
    assert ("takes_a_block" in names(entries("alloc")[0])) == (context in ("alloc", "all"))
    assert ("drops_a_block" in names(entries("free_requested")[0])) == (context == "all")
    assert ("empty_cache" in names(entries("segment_unmap")[0])) == (context == "all")


def test_a_segment_has_the_frames_of_the_request_that_took_its_first_page():
    def takes_pages():
        return empty(12 * MIB)

    record(stacks="python")
    takes_pages()
    low, high = empty(6 * MIB), empty(6 * MIB)
    assert "takes_pages" in names(segment_of(low))
    del low
    torch.cuda.empty_cache()
    assert segment_of(high)["address"] == high.data_ptr()
    assert "takes_pages" in names(segment_of(high))


def test_recording_only_the_state_keeps_live_blocks_frames_and_the_last_entry():
    record("state", stacks="python")
    holder, crowd = [], [empty(512) for _ in range(600)]
    takes_a_block(holder)
    del crowd[::2], crowd[::-3]
    assert names(block_of(holder[0]))[:2] == ["empty", "takes_a_block"]
    assert "takes_a_block" in _memory_viz.segments(snapshot(), format_flamegraph=str)
    del holder, crowd
    torch.cuda.empty_cache()
    assert [each["action"] for each in entries()] == ["segment_unmap"]


def test_the_context_can_change_while_entries_stay():
    for context in ("all", None, "all"):
        record(context=context, stacks="python")
        takes_a_block([])
    assert ["takes_a_block" in names(each) for each in entries("alloc")] == [True, False, True]


def test_blocks_lose_their_frames_when_recording_stops():
    record(stacks="python")
    tensor = empty(1)
    assert names(block_of(tensor))
    record(None)
    assert not names(block_of(tensor))


def test_a_recorded_blocks_free_is_completed_in_the_history_at_once():
    record(context=None)
    empty(1).record_stream(torch.cuda.Stream())
    assert [each["action"] for each in entries()][-2:] == ["free_requested", "free_completed"]
    assert torch.cuda.memory_stats()["active.all.current"] == 1


@pytest.mark.since("2.11")
def test_a_backward_request_names_its_forward_code_in_anomaly_mode():
    record(stacks="python")
    with torch.autograd.detect_anomaly(check_nan=False):
        ones(9).requires_grad_().exp().sum().backward()
    assert any("exp()" in "".join(each.get("forward_frames", [])) for each in entries("alloc"))


def test_frames_of_a_compiled_model_name_its_graphs_nodes():
    torch.fx.experimental._config.enrich_profiler_metadata = True
    record(stacks="python")
    torch.compile(network(), backend="aot_eager", fullgraph=True)(ones((4, 256)))
    found = snapshot(augment_with_fx_traces=True)["device_traces"][0]
    nodes = {frame.get("fx_node_name") for each in found for frame in each["frames"]}
    assert {"addmm", "gelu"} <= nodes


def test_a_tensor_in_a_cycle_is_reported_with_its_frames():
    def leaves_a_cycle():
        cycle = [empty(1)]
        cycle.append(cycle)

    gc.collect()
    pages = []
    stop = observe_tensor_cycles(pages.append)
    leaves_a_cycle()
    gc.collect()
    # The observer runs at the next call of a Python function.
    names({})
    stop()
    assert "leaves_a_cycle" in "".join(pages)


def test_cpp_code_can_pickle_a_snapshot():
    class String(ctypes.Structure):
        _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t), ("_", ctypes.c_char * 16))

    library = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib/libtorch_cuda.so"))
    pickled = library._ZN5torch4cuda24_memory_snapshot_pickledB5cxx11Ev
    pickled.restype = String
    torch.cuda.memory._record_memory_history_legacy(True, True, 5, True)
    holder = []
    takes_a_block(holder)
    text = pickled()
    dump = pickle.loads(ctypes.string_at(text.data, text.size))
    last = dump["device_traces"][0][-1]
    assert (last["action"], last["size"]) == ("alloc", 12345)
    assert "takes_a_block" in names(dump["segments"][0]["blocks"][0])


@pytest.mark.parametrize(("stacks", "function"), [("python", "scripted"), ("all", "empty_cuda")])
def test_frames_include_torchscript_and_cpp(stacks, function):
    record(stacks=stacks)

    def scripted():
        return torch.rand(99, device="cuda")

    if stacks == "python" and not hasattr(torch.jit, "script"):
        pytest.skip("this release has no TorchScript")
    tensor = (torch.jit.script(scripted) if stacks == "python" else scripted)()
    assert any(function in name for name in names(block_of(tensor)))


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


@pytest.mark.since("2.11")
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


@pytest.mark.since("2.11")
@pytest.mark.parametrize("skipped", ["alloc", "free_completed", "segment_map"])
def test_any_one_action_can_be_skipped(skipped):
    record(context=None, skip_actions=[skipped])
    empty(1)
    every = {"segment_map", "alloc", "free_requested", "free_completed"}
    assert {each["action"] for each in entries()} == every - {skipped}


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
    assert "<html" in _memory_viz.segment_plot(dump)
    if release_of(torch) >= (2, 11):
        assert "<html" in _memory_viz.trace_plot(dump, filter_freed=True)
        assert torch.cuda.memory_snapshot(include_traces=False) == dump["segments"]


def test_the_profiler_sees_requests_and_frees():
    empty(1)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        empty(3 * MIB)
    usage = {event.name: event.device_memory_usage for event in profile.events()}
    assert (usage["aten::empty"], usage["[memory]"]) == (3 * MIB, -3 * MIB)


def test_a_profile_becomes_a_snapshot_with_frames_and_categories():
    options = {"profile_memory": True, "record_shapes": True, "with_stack": True}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], **options) as run:
        ones(5000).cos().sin().sum()
    found = _memory_viz._profile_to_snapshot(run)["device_traces"][0]
    requests = [each for each in found if (each["action"], each["size"]) == ("alloc", 20000)]
    assert len(requests) == 3
    assert all("category" in each for each in requests)
    assert "test_a_profile_becomes_a_snapshot" in json.dumps(requests)
    assert "<html" in _memory_viz.profile_plot(run)
