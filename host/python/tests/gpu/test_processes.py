"""Tensors sent through torch.multiprocessing, and `python -m pagequilt`."""

import os
import resource
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pagequilt
import pytest
import torch
from support import MIB, capture, empty, keep_busy, segment_of, set_limit

EITHER_RECEIVER = pytest.mark.parametrize("installed", [False, True])
ACROSS_PROCESSES = pytest.mark.needs_gpu("memory that processes share")


def start(target, installed):
    context = torch.multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    child = context.Process(target=target, args=(other_end, installed), daemon=True)
    child.start()
    other_end.close()
    return pipe, child


def send(tensor):
    """What torch.multiprocessing would pickle."""
    return tensor.untyped_storage()._share_cuda_()


def receive_here(sent):
    """The driver refuses to open this process's own event, so it is left out."""
    storage = torch.UntypedStorage._new_shared_cuda(*sent[:-1], False)
    return torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage)


def filled(size, mark):
    return empty(size).copy_(torch.full((size,), mark, dtype=torch.uint8))


def marks_in(tensor):
    on_the_host = tensor.cpu()
    return {on_the_host.min().item(), on_the_host.max().item()}


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def end_of_handle(sent):
    """The last page's descriptor, the socket's name, the secret and the newest offer."""
    return struct.unpack("=i3Q", sent[1].removesuffix(b"pagequilt 1.")[-28:])


def double_and_answer(pipe, installed):
    if installed:
        pagequilt.torch.install()
    received = pipe.recv()
    received.mul_(2)
    answer = received + 1
    torch.cuda.synchronize()
    pipe.send(answer)
    pipe.recv()
    del received
    pipe.send("dropped")


@ACROSS_PROCESSES
@EITHER_RECEIVER
def test_a_tensor_is_shared_both_ways_and_lives_until_both_drop_it(installed):
    pipe, child = start(double_and_answer, installed)
    tensor = empty(5 * MIB).fill_(3)
    pipe.send(tensor[100:])
    assert pipe.recv().unique().tolist() == [7]
    assert (tensor[:100].unique().tolist(), tensor[100:].unique().tolist()) == ([3], [6])
    del tensor
    assert torch.cuda.memory_allocated() == 5 * MIB
    pipe.send("drop")
    assert pipe.recv() == "dropped"
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() == 0
    child.join()


def add_one_to_each(pipe, installed):
    if installed:
        pagequilt.torch.install()
    kept = []
    while (received := pipe.recv()) is not None:
        kept.append(received)
        for tensor in received:
            tensor.add_(1)
        torch.cuda.synchronize()
        pipe.send("added")


class Receiver:
    """Another process, which adds one to all that it is sent."""

    def __init__(self, installed):
        self.pipe, self.child = start(add_one_to_each, installed)

    def __enter__(self):
        return self

    def add_one(self, *tensors):
        addresses = [tensor.data_ptr() for tensor in tensors]
        self.pipe.send(tensors)
        assert self.pipe.recv() == "added"
        assert [tensor.data_ptr() for tensor in tensors] == addresses

    def __exit__(self, failure, *_):
        if failure is None:
            self.pipe.send(None)
            self.child.join()
            assert self.child.exitcode == 0


@ACROSS_PROCESSES
@EITHER_RECEIVER
def test_a_graph_sees_what_a_receiver_writes_and_its_output_can_be_sent(installed):
    with Receiver(installed) as receiver:
        source = filled(5 * MIB, 1)
        graph, result = capture(lambda: source * 2)
        receiver.add_one(source)
        graph.replay()
        assert marks_in(result) == {4}
        receiver.add_one(result)
        assert marks_in(result) == {5}


@ACROSS_PROCESSES
def test_a_cupy_view_sees_what_a_receiver_writes():
    cupy = pytest.importorskip("cupy")
    with Receiver(installed=False) as receiver:
        tensor = filled(5 * MIB, 1)
        view = cupy.from_dlpack(tensor)
        receiver.add_one(tensor)
        _other = filled(5 * MIB, 9)
        assert set(view.get()[::4096].tolist()) == {2}


@ACROSS_PROCESSES
@EITHER_RECEIVER
def test_sending_takes_no_memory_under_a_cap(installed):
    with Receiver(installed) as receiver:
        set_limit(3 << 30)
        tensor = empty(2 << 30).fill_(1)
        reserved = torch.cuda.memory_reserved()
        receiver.add_one(tensor)
        assert torch.cuda.max_memory_reserved() == reserved
        assert (tensor.min().item(), tensor.max().item()) == (2, 2)


@ACROSS_PROCESSES
@EITHER_RECEIVER
def test_tensors_of_plain_segments_and_of_any_pool_can_be_sent(installed):
    with Receiver(installed) as receiver:
        pools, tensors = [pagequilt.torch.shareable_pool(), torch.cuda.MemPool()], []
        for pool in pools:
            with torch.cuda.use_mem_pool(pool):
                tensors += [filled(size, 1) for size in (100, 200, 3 * MIB)]
        assert [segment_of(tensors[at])["is_expandable"] for at in (0, 3)] == [False, True]
        receiver.add_one(*tensors)
        assert [marks_in(tensor) for tensor in tensors] == [{2}] * 6


@ACROSS_PROCESSES
def test_a_receiver_holds_more_tensors_than_pytorchs_way_has_addresses_for():
    with Receiver(installed=True) as receiver:
        tensors = [empty(2 * MIB).fill_(mark % 200) for mark in range(1800)]
        receiver.add_one(*tensors)
        assert [tensor[-1].item() for tensor in tensors] == [m % 200 + 1 for m in range(1800)]


@pytest.mark.parametrize("size", [100, MIB, 5 * MIB + 1, 70 * MIB])
def test_a_received_tensor_is_the_senders_memory(size):
    _before, tensor = empty(size // 3), filled(size, 7)
    address = tensor.data_ptr()
    received = receive_here(send(tensor))
    assert tensor.data_ptr() == address != received.data_ptr()
    assert marks_in(received) == {7}
    received.copy_(torch.full((size,), 8, dtype=torch.uint8))
    assert marks_in(tensor) == {8}


def test_sending_waits_for_no_stream():
    tensor, busy = filled(64 * MIB, 1), torch.cuda.Stream()
    send(filled(1, 1))
    with torch.cuda.stream(busy):
        for _ in range(8):
            keep_busy()
    send(tensor)
    assert not busy.query()


def test_a_tensor_can_be_sent_during_another_threads_capture():
    def with_a_sender():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(send, tensor).result(), tensor.clone()

    tensor = filled(5 * MIB, 1)
    graph, (sent, result) = capture(with_a_sender, capture_error_mode="thread_local")
    graph.replay()
    assert (marks_in(receive_here(sent)), marks_in(result)) == ({1}, {1})


def test_a_page_takes_one_descriptor_until_its_last_sent_tensor_is_freed():
    def send_and_drop(tensors):
        return {sent[1] for sent in map(send, tensors) if receive_here(sent) is not None}

    # PyTorch and the driver open descriptors of their own at the first.
    send_and_drop([first := empty(3 * MIB)])
    before = open_descriptors()
    small = [empty(512) for _ in range(300)]
    assert len(send_and_drop(small)) == 1
    assert open_descriptors() == before + 1
    del small[1:]
    assert open_descriptors() == before + 1
    small.clear()
    assert open_descriptors() == before
    assert torch.cuda.memory_allocated() == first.numel()


def test_a_handle_is_not_repeated_for_other_memory_and_a_stale_one_is_refused():
    sent = []
    for _ in range(2):
        tensor = empty(2 * MIB)
        sent.append(send(tensor))
        receive_here(sent[-1])
        del tensor
        torch.cuda.empty_cache()
    assert sent[0][1] != sent[1][1]
    send(_newer := empty(2 * MIB))
    with pytest.raises(RuntimeError, match="has freed it"):
        receive_here(sent[0])


@pytest.mark.settings("large_page_size:2MiB")
def test_more_pages_can_be_sent_than_the_soft_limit_on_descriptors():
    tensor = empty(600 * MIB)
    tensor[-1:].copy_(torch.tensor([5]))
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_descriptors() + 50, hard))
    assert marks_in(receive_here(send(tensor))[-1:]) == {5}


@pytest.mark.settings("large_page_size:2MiB")
def test_the_descriptors_of_sent_tensors_leave_room_to_receive_one():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard < 4096:
        pytest.skip("the hard limit on descriptors is too low")
    tensor = empty(2200 * MIB)
    tensor[-1:].copy_(torch.tensor([5]))
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    assert marks_in(receive_here(send(tensor))[-1:]) == {5}


def test_a_descriptor_is_given_only_for_the_secret_and_only_if_it_is_a_pages():
    page, name, secret, newest = end_of_handle(send(_tensor := empty(MIB)))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as asker:
        asker.settimeout(60)
        asker.bind("")
        asker.connect(f"\0pagequilt-{name}")
        for shown, wanted in [(secret ^ 1, page), (secret, asker.fileno()), (secret, page)]:
            asker.send(struct.pack("=3Qq", name, shown, newest, wanted))
        # The first request gets no answer at all.
        assert [len(socket.recv_fds(asker, 1, 1)[1]) for _ in range(2)] == [0, 1]


def test_a_forked_child_does_not_hold_the_pages_of_a_sent_tensor():
    sent = send(tensor := filled(MIB, 4))
    link = f"/proc/self/fd/{end_of_handle(sent)[0]}"
    if (child := os.fork()) == 0:
        del tensor
        os._exit(os.path.lexists(link))
    assert os.waitpid(child, 0)[1] == 0
    assert os.path.lexists(link)
    assert marks_in(receive_here(sent)) == {4}


@pytest.mark.settings("large_page_size:2MiB")
def test_at_the_hard_limit_on_descriptors_sending_fails_and_leaves_none_open():
    large, small = empty(600 * MIB), filled(MIB, 3)
    send(first := empty(3 * MIB))
    before = open_descriptors()
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 50, before + 50))
    with pytest.raises(RuntimeError, match="ulimit"):
        send(large)
    assert open_descriptors() == before
    assert marks_in(receive_here(send(small))) == {3}
    assert first.is_shared()


@pytest.mark.settings("exportable:False")
def test_pages_that_cannot_be_exported_are_refused_by_the_settings_name():
    tensor = empty(MIB)
    address = tensor.data_ptr()
    with pytest.raises(RuntimeError, match=r"exportable.*shareable_pool"):
        send(tensor)
    assert tensor.data_ptr() == address


def test_a_forked_child_drops_its_parents_tensors_and_pools():
    torch.cuda.memory._record_memory_history(context=None)
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensor = filled(MIB, 4)
    if (child := os.fork()) == 0:
        del tensor, pool
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert marks_in(tensor) == {4}


def test_an_unchanged_script_and_its_children_run_on_pagequilt(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os\n"
        "os.environ['PYTORCH_ALLOC_CONF'] = 'backend:native'\n"
        "import torch\n"
        "def report(_):\n"
        "    global kept\n"
        "    kept = torch.empty(9, device='cuda')\n"
        "    print(torch.cuda.get_allocator_backend(), torch.cuda.memory_allocated())\n"
        "if __name__ == '__main__':\n"
        "    report(0)\n"
        "    torch.multiprocessing.spawn(report)\n"
    )
    output = subprocess.check_output([sys.executable, "-m", "pagequilt", tmp_path / "script.py"])
    assert output == b"pagequilt 512\n" * 2
