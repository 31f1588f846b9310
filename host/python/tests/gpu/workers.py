"""Calls functions in forked processes, each on the allocator that it is given.

The caller must not have used CUDA, nor installed pagequilt.
"""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import sys
import traceback
from collections import deque
from dataclasses import dataclass
from multiprocessing.connection import wait

import pagequilt
import pytest
from support import KERNELS_RUN

# In the place of pagequilt's settings: PyTorch's own allocator.
PYTORCH = None
SECONDS_A_CALL = 60


@dataclass
class Failure:
    """The result of a call that raised, hung or crashed."""

    reason: str


@dataclass
class Worker:
    settings: str | None
    function: object
    # It is called with each in turn.
    arguments: list


def serve(worker, arguments, pipe):
    if worker.settings is not PYTORCH:
        os.environ["PAGEQUILT_CONF"] = worker.settings
        pagequilt.torch.install()
    # A call that hangs prints its stacks and ends the process, even if it holds Python's lock.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, file=sys.__stderr__, chain=True)
    for argument in arguments:
        signal.alarm(SECONDS_A_CALL)
        try:
            result = worker.function(argument)
            if not KERNELS_RUN:
                assert ctypes.CDLL("libcuda.so.1").stand_in_judge() == 0, "the mock saw a violation"
            pipe.send(result)
        except Exception:
            pipe.send(Failure(traceback.format_exc()))
            # The device may be lost, and then destructors abort.
            os._exit(1)
    os._exit(0)


class Child:
    def __init__(self, worker, arguments, results):
        self.worker, self.left, self.results = worker, deque(arguments), results
        self.pipe, other_end = multiprocessing.Pipe(duplex=False)
        fork = multiprocessing.get_context("fork")
        self.process = fork.Process(target=serve, args=(worker, arguments, other_end), daemon=True)
        self.process.start()
        other_end.close()

    def receive(self):
        try:
            result = self.pipe.recv()
        except EOFError:
            self.process.join()
            result = Failure(f"the process ended with {self.process.exitcode}")
        self.results[self.left.popleft()] = result
        return result


def run(workers, *, survive=False):
    """Runs the workers side by side, and gives a dictionary for each, from argument to result.

    A failure fails the test, unless it is to `survive`: then it is that call's result, and a new
    process takes the remaining arguments.
    """
    results = [{} for _ in workers]
    pairs = zip(workers, results, strict=True)
    children = [Child(worker, worker.arguments, into) for worker, into in pairs if worker.arguments]
    while children:
        ready = wait([child.pipe for child in children])
        for child in [child for child in children if child.pipe in ready]:
            argument = child.left[0]
            result = child.receive()
            failed = isinstance(result, Failure)
            if failed:
                print(f"{argument}: {result.reason}", file=sys.stderr, flush=True)
            if failed and not survive:
                for other in children:
                    other.process.kill()
                allocator = (
                    "PyTorch's allocator" if child.worker.settings is PYTORCH else "pagequilt"
                )
                pytest.fail(f"{argument} on {allocator}: {result.reason}")
            if failed or not child.left:
                children.remove(child)
            if failed and child.left:
                children.append(Child(child.worker, list(child.left), child.results))
    return results
