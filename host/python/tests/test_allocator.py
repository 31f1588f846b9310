"""The package on the mock."""

import pagequilt
import pytest

MIB = 1 << 20


@pytest.fixture
def allocator():
    with pagequilt.Allocator("mock", "limit:64MiB") as opened:
        yield opened


def test_a_block_keeps_its_contents_and_trimming_gives_it_back(allocator):
    stream = allocator.create_stream()
    block = allocator.allocate(20 * MIB, stream)
    allocator.write(block + MIB, b"a\0b", stream)
    assert allocator.read(block + MIB, 3, stream) == b"a\0b"
    assert allocator.stats()["requested_bytes.all.current"] == 20 * MIB
    allocator.free(block)
    assert allocator.trim() >= 20 * MIB
    assert allocator.stats()["reserved_bytes.all.current"] == 0


def test_running_out_is_a_memory_error_that_says_why(allocator):
    stream = allocator.create_stream()
    allocator.allocate(32 * MIB, stream)
    with pytest.raises(MemoryError, match=r"32\.00 MiB is live"):
        allocator.allocate(48 * MIB, stream)
    allocator.set_limit(128 * MIB)
    assert allocator.allocate(48 * MIB, stream)


def test_a_block_used_on_another_stream_is_pending_after_its_free(allocator):
    block = allocator.allocate(MIB, allocator.create_stream())
    allocator.record_stream(block, allocator.adopt_stream(0))
    allocator.free(block)
    assert allocator.stats()["pending_bytes"] == MIB


def test_misuse_is_an_error(allocator):
    stream = allocator.create_stream()
    block = allocator.allocate(1, stream)
    allocator.free(block, stream)
    with pytest.raises(pagequilt.Error, match="already free"):
        allocator.free(block)
    for size in (-1, 2**64):
        with pytest.raises(ValueError, match="size"):
            allocator.allocate(size, stream)
    allocator.abandon_stream(stream)
    with pytest.raises(pagequilt.Error, match="retired"):
        allocator.allocate(1, stream)
    with pytest.raises(pagequilt.Error, match="slack"):
        pagequilt.Allocator("mock", "slak:1%")


def test_a_closed_allocator_refuses_calls():
    allocator = pagequilt.Allocator("mock")
    allocator.close()
    with pytest.raises(pagequilt.Error, match="closed"):
        allocator.create_stream()
