"""CuPy's arrays."""

import importlib.util

import pagequilt
import pytest
from support import MIB

pytestmark = [
    pytest.mark.uninstalled,
    pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="CuPy is not installed"),
]


def installed():
    import cupy

    pagequilt.cupy.install()
    return cupy, pagequilt.cupy.allocator()


def test_arrays_come_from_pagequilt_and_go_back():
    cupy, allocator = installed()
    array = cupy.arange(MIB, dtype=cupy.int64)
    assert allocator.stats()["requested_bytes.all.current"] == 8 * MIB
    assert int((array * 2).sum()) == MIB * (MIB - 1)
    assert cupy.empty(0).size == cupy.get_default_memory_pool().total_bytes() == 0
    del array
    allocator.trim()
    assert allocator.stats()["reserved_bytes.all.current"] == 0


@pytest.mark.settings("limit:64MiB")
def test_running_out_collects_cycles_and_then_raises_cupys_error():
    cupy, _ = installed()
    cycle = [cupy.empty(48 * MIB, cupy.uint8)]
    cycle.append(cycle)
    del cycle
    kept = cupy.empty(48 * MIB, cupy.uint8)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty_like(kept)


@pytest.mark.settings("limit:256MiB")
def test_memory_passes_between_streams_that_come_and_go():
    cupy, allocator = installed()
    for mark in range(50):
        with cupy.cuda.Stream(non_blocking=True):
            array = cupy.full(16 * MIB, mark, cupy.int32)
            assert int(array.min()) == int(array.max()) == mark
    del array
    allocator.trim()
    assert allocator.stats()["reserved_bytes.all.current"] == 0
