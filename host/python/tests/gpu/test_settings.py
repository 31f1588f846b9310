"""Settings from the environment, and from `_set_allocator_settings`."""

import os
import subprocess
import sys

import pagequilt
import pytest
import torch
from pagequilt import _variables
from support import DEFAULT_POOL, MIB, empty, segment_of, set_limit


def change(text):
    torch._C._accelerator_setAllocatorSettings(text)


def size_of_block(size):
    before = torch.cuda.memory_allocated()
    tensor = empty(size)
    assert tensor.numel() == size
    return torch.cuda.memory_allocated() - before


def run_with(variables, program):
    """Runs a program after an install, with none of the settings' variables but these."""
    _variables.restore()
    environment = {key: value for key, value in os.environ.items() if not key.endswith("_CONF")}
    command = [
        sys.executable,
        "-c",
        f"import os, pagequilt, torch; pagequilt.torch.install(); {program}",
    ]
    return subprocess.run(
        command, env=environment | variables, capture_output=True, text=True, check=False
    )


@pytest.mark.settings("per_process_memory_fraction:0.5,roundup_power2_divisions:4")
def test_pytorchs_settings_apply():
    assert torch.cuda.get_per_process_memory_fraction() == 0.5
    empty(84 * MIB)
    assert torch.cuda.max_memory_allocated() == 96 * MIB


@pytest.mark.settings("expandable_segments:False,max_split_size_mb:40")
def test_a_large_plain_segment_is_not_split():
    empty(100 * MIB)
    kept = empty(15 * MIB)
    assert torch.cuda.memory_reserved() > 100 * MIB + kept.numel()
    assert not any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


@pytest.mark.settings("expandable_segments:False,limit:200MiB,garbage_collection_threshold:0.5")
def test_idle_memory_is_collected_above_the_threshold():
    empty(60 * MIB)
    torch.cuda.synchronize()
    empty(80 * MIB)
    assert torch.cuda.memory_reserved() == 80 * MIB


@pytest.mark.parametrize(("fraction", "shown"), [("0.0", "0.0\n"), ("0.25", "0.25\n"), ("1.5", "")])
def test_pytorchs_variable_sets_the_fraction_or_is_refused(fraction, shown):
    variables = {"PYTORCH_CUDA_ALLOC_CONF": f"per_process_memory_fraction:{fraction}"}
    done = run_with(variables, "print(torch.cuda.get_per_process_memory_fraction())")
    assert done.stdout == shown
    assert shown or "per_process_memory_fraction is invalid" in done.stderr


def test_the_backend_key_picks_the_drivers_pool_and_keeps_the_name():
    done = run_with(
        {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"},
        "kept = torch.ones(9, device='cuda'); segments = torch.cuda.memory_snapshot();"
        "print(torch.cuda.get_allocator_backend(), [each['total_size'] for each in segments])",
    )
    assert done.stdout == "pagequilt [512]\n", done.stderr


def test_pytorchs_variable_turns_caching_off():
    program = (
        "print(torch.ones(9, device='cuda').cpu().sum().item(), torch.cuda.max_memory_reserved())"
    )
    assert run_with({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, program).stdout == "9.0 0\n"


@pytest.mark.settings("slak:1%")
def test_a_bad_setting_is_named_at_the_first_request():
    with pytest.raises(RuntimeError, match="nearest known key is `slack`"):
        empty(1)


def test_rounding_lasts_from_one_call_to_the_next():
    assert size_of_block(70 * MIB) == 70 * MIB
    change("roundup_power2_divisions:2")
    assert size_of_block(70 * MIB) == 96 * MIB
    assert torch.cuda.memory_stats()["requested_bytes.all.allocated"] == 140 * MIB
    change("roundup_power2_divisions:[64:16, 128:4, >:1], release_lock_on_cudamalloc:True")
    assert [size_of_block(size * MIB) // MIB for size in (70, 130, 300)] == [72, 160, 300]
    change("garbage_collection_threshold:0.9")
    assert size_of_block(70 * MIB) == 70 * MIB


@pytest.mark.uninstalled
def test_a_call_before_the_install_counts():
    change("expandable_segments:False,roundup_power2_divisions:2")
    pagequilt.torch.install()
    assert size_of_block(70 * MIB) == 96 * MIB
    assert not segment_of(empty(1))["is_expandable"]


@pytest.mark.parametrize(
    "text",
    [
        "colour:blue",
        "max_split_size_mb:3",
        "garbage_collection_threshold:7",
        "release_lock_on_cudamalloc:perhaps",
        "pinned_num_register_threads:4096",
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(text):
    empty(1)
    change("roundup_power2_divisions:2")
    with pytest.raises(ValueError, match=r"."):
        change(text)
    assert size_of_block(70 * MIB) == 96 * MIB


@pytest.mark.settings("expandable_segments:False")
def test_a_new_max_split_size_covers_blocks_that_are_already_live():
    early = empty(100 * MIB)
    change("max_split_size_mb:40")
    assert torch.cuda.memory_stats()["oversize_allocations.current"] == 1
    address = early.data_ptr()
    del early
    assert empty(15 * MIB).data_ptr() != address
    assert torch.cuda.memory_stats()["oversize_allocations.current"] == 0
    with pytest.raises(torch.OutOfMemoryError):
        empty(1 << 42)


@pytest.mark.parametrize("other", ["max_split_size_mb:32", "garbage_collection_threshold:0.4"])
@pytest.mark.parametrize(
    "_start",
    [
        pytest.param(start, marks=pytest.mark.settings(f"expandable_segments:{start}"))
        for start in (True, False)
    ],
)
def test_pages_and_plain_segments_can_alternate_under_one_limit(_start, other):
    set_limit(192 * MIB)
    kinds, tensors = [False, True, False, True], []
    for expandable in kinds:
        change(f"expandable_segments:{expandable},{other}")
        tensors.append(empty(48 * MIB).fill_(len(tensors)))
    found = [segment_of(tensor) for tensor in tensors]
    assert [segment["is_expandable"] for segment in found] == kinds
    assert {segment["segment_pool_id"] for segment in found} == {DEFAULT_POOL}
    with pytest.raises(torch.OutOfMemoryError):
        empty(48 * MIB)
    assert [tensor[-1].item() for tensor in tensors] == [0, 1, 2, 3]
    tensors.clear()
    for expandable in (True, False):
        change(f"expandable_segments:{expandable},{other}")
        assert segment_of(empty(192 * MIB))["is_expandable"] == expandable


def test_a_new_pool_follows_the_latest_call():
    empty(1)
    change("expandable_segments:False")
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        assert not segment_of(empty(1))["is_expandable"]


@pytest.mark.settings("roundup_power2_divisions:2")
def test_a_snapshot_shows_pytorchs_settings_and_a_call_leaves_the_environments():
    change("max_split_size_mb:64")
    assert size_of_block(70 * MIB) == 96 * MIB
    shown = torch.cuda.memory._snapshot()["allocator_settings"]
    assert (shown["max_split_size"], shown["expandable_segments"]) == (64 * MIB, True)


CUDA, GENERAL = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
SHOW_WHAT_LIBRARIES_SEE = (
    "kept = torch.empty(1, device='cuda'); snapshot = torch.cuda.memory._snapshot();"
    "print(snapshot['segments'][0]['is_expandable'],"
    " snapshot['allocator_settings']['expandable_segments'],"
    f" os.environ.get({CUDA!r}), os.environ.get({GENERAL!r}))"
)


@pytest.mark.parametrize(
    ("variables", "shown"),
    [
        ({}, "True True expandable_segments:True expandable_segments:True"),
        (
            {GENERAL: "max_split_size_mb:64"},
            "True True" + " max_split_size_mb:64,expandable_segments:True" * 2,
        ),
        ({CUDA: "expandable_segments:False"}, "False False expandable_segments:False None"),
        ({"PAGEQUILT_CONF": "expandable_segments:False"}, "False False None None"),
        (
            {"PAGEQUILT_CONF": "expandable_segments:False", GENERAL: "expandable_segments: True"},
            "False False None expandable_segments:False",
        ),
    ],
)
def test_pytorchs_settings_and_variables_say_whether_memory_is_expandable(variables, shown):
    done = run_with(variables, SHOW_WHAT_LIBRARIES_SEE)
    assert done.stdout == shown + "\n", done.stderr


def test_the_variables_say_so_before_cuda_is_initialised():
    assert not torch.cuda.is_initialized()
    assert "expandable_segments:True" in os.environ[CUDA]


@pytest.mark.parametrize("name", [CUDA, GENERAL])
def test_a_variable_that_is_set_after_the_install_still_counts(name):
    del os.environ["PAGEQUILT_CONF"]
    os.environ[name] = "backend:native,per_process_memory_fraction:0.25"
    assert torch.cuda.get_per_process_memory_fraction() == 0.25
    for each in (CUDA, GENERAL):
        assert os.environ[each].endswith("fraction:0.25,expandable_segments:True")


@pytest.mark.parametrize("text", ["expandable_segments:False", "backend:cudaMallocAsync"])
def test_a_child_does_not_take_its_parents_additions_for_the_users_choice(text):
    program = (
        f"import os; os.environ[{GENERAL!r}] = {text!r};"
        "del os.environ['PAGEQUILT_CONF']; import pagequilt, torch; pagequilt.torch.install();"
    )
    shown = subprocess.check_output([sys.executable, "-c", program + SHOW_WHAT_LIBRARIES_SEE])
    assert shown.decode() == f"False False None {text}\n"


@pytest.mark.parametrize("value", ["512MB", "512.0", " 512 "])
def test_a_number_is_read_as_pytorch_reads_it(value):
    program = "torch.empty(1, device='cuda'); print(torch.cuda.memory_stats()['max_split_size'])"
    done = run_with({CUDA: f"max_split_size_mb:{value}"}, program)
    assert done.stdout == f"{512 * MIB}\n", done.stderr
    empty(1)
    change(f"max_split_size_mb:{value}")
    assert torch.cuda.memory_stats()["max_split_size"] == 512 * MIB


@pytest.mark.parametrize(
    "text",
    [
        "backend:native",
        "backend : native, roundup_power2_divisions:2",
        "roundup_power2_divisions:2,backend:native",
    ],
)
def test_a_call_may_name_the_native_backend(text):
    change(text)
    assert size_of_block(70 * MIB) == (96 if "roundup" in text else 70) * MIB
    assert torch.cuda.get_allocator_backend() == "pagequilt"


def test_a_calls_fraction_counts_only_before_cuda_is_initialised():
    change("per_process_memory_fraction:0.5")
    assert torch.cuda.get_per_process_memory_fraction() == 0.5
    change("per_process_memory_fraction:0.25")
    assert torch.cuda.get_per_process_memory_fraction() == 0.5


def test_a_cap_that_pagequilts_variable_hides_is_one_python_warning():
    variables = {"PAGEQUILT_CONF": "slack:2%", CUDA: "per_process_memory_fraction:0.5"}
    done = run_with(variables, "torch.empty(1, device='cuda')")
    (warning,) = (line for line in done.stderr.splitlines() if "per_process_memory" in line)
    assert "UserWarning: pagequilt: " in warning
    assert done.returncode == 0


def test_what_the_install_adds_to_pytorchs_variables_draws_no_warning():
    done = run_with({"PAGEQUILT_CONF": "slack:2%"}, "torch.empty(1, device='cuda')")
    assert (done.returncode, "pagequilt" in done.stderr) == (0, False)
