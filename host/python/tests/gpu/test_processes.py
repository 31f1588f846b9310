"""Tensors sent through torch.multiprocessing, and `python -m pagequilt`."""

import subprocess
import sys

import pagequilt
import pytest
import torch
from support import MIB, capture, empty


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


@pytest.mark.parametrize("installed", [False, True])
def test_a_tensor_is_shared_both_ways_and_lives_until_both_drop_it(installed):
    context = torch.multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    child = context.Process(target=double_and_answer, args=(other_end, installed), daemon=True)
    child.start()
    other_end.close()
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


def test_only_a_tensor_outside_a_shareable_pool_moves_and_only_once():
    def moves(tensor):
        before = tensor.data_ptr()
        tensor.untyped_storage()._share_cuda_()
        return tensor.data_ptr() != before

    ordinary = empty(MIB)
    with torch.cuda.use_mem_pool(pagequilt.torch.shareable_pool()):
        prepared = empty(MIB)
    assert [moves(ordinary), moves(ordinary), moves(prepared)] == [True, False, False]


def test_a_graphs_result_is_not_moved_from_under_it():
    _graph, result = capture(lambda: empty(MIB).fill_(1))
    with pytest.raises(pagequilt.Error, match="Send a clone"):
        result.untyped_storage()._share_cuda_()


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
