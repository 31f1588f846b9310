"""Pinned buffers, on the mock or on the device that PAGEQUILT_TEST_DEVICE names."""

import copy
import io
import os
import weakref

import pagequilt
import pytest

MIB = 1 << 20


@pytest.fixture
def allocator():
    with pagequilt.Allocator(os.environ.get("PAGEQUILT_TEST_DEVICE", "mock")) as opened:
        yield opened


@pytest.mark.parametrize("backing", ["", "expandable_segments:False"])
def test_a_file_is_staged_through_less_memory_than_it_has(allocator, backing):
    pinned = pagequilt.PinnedAllocator(allocator, f"limit:4MiB,{backing}")
    contents, stream = os.urandom(9 * MIB), allocator.create_stream()
    file, weights = io.BytesIO(contents), allocator.allocate(len(contents), stream)
    for start in range(0, len(contents), 2 * MIB):
        chunk = pinned.allocate(2 * MIB)
        chunk.copy_to(weights + start, stream, size=file.readinto(chunk.view()))
    tail = pinned.allocate(100)
    tail.copy_from(weights + len(contents) - 90, stream, offset=10)
    assert tail.view()[10:] == contents[-90:]
    assert allocator.read(weights, len(contents), stream) == contents
    del chunk, tail
    assert pinned.trim() == 4 * MIB == pinned.stats()["reserved_bytes.all.peak"]


def test_a_view_keeps_its_buffer_and_that_its_allocator(allocator):
    pinned = pagequilt.PinnedAllocator(allocator)
    view = pinned.allocate(MIB).view()[4:7]
    assert pinned.stats()["allocated_bytes.all.current"] == MIB
    alive = weakref.ref(pinned)
    del pinned
    allocator.close()
    view[:] = b"abc"
    assert alive()
    assert view == b"abc"
    del view
    assert not alive()


def test_bad_calls_are_named(allocator):
    pinned, stream = pagequilt.PinnedAllocator(allocator), allocator.create_stream()
    pinned.set_limit(2 * MIB)
    assert pinned.allocate(0).view() == b""
    buffer, address = pinned.allocate(8), allocator.allocate(8, stream)
    with pytest.raises(pagequilt.OutOfMemoryError, match="limit of 2"):
        pinned.allocate(2 * MIB)
    with pytest.raises(pagequilt.Error, match="do not fit"):
        buffer.copy_to(address, stream, offset=9)
    with pytest.raises(ValueError, match="offset"):
        buffer.copy_from(address, stream, offset=-1)
    with pytest.raises(pagequilt.Error, match="stream"):
        buffer.record_use(0)
    with pytest.raises(pagequilt.Error, match="limit"):
        pagequilt.PinnedAllocator(allocator, "limt:1GiB")


def test_no_copy_of_the_allocator_can_outlive_its_memory(allocator):
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(pagequilt.PinnedAllocator(allocator))
