"""Runs each GPU test in a forked process, with a new allocator, where it cannot harm another.

With no GPU, tests/stand-in-runtime/run.sh runs those that are not marked `needs_gpu` on the mock.
"""

import contextlib
import ctypes
import faulthandler
import importlib.util
import inspect
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import pagequilt
import pytest

ON_STAND_IN = "PAGEQUILT_STAND_IN" in os.environ
# Asking the driver here would leave it unusable in forked processes.
HAS_GPU = any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/kfd"))

SECONDS_A_TEST = 500 if ON_STAND_IN else 150
SKIPPED = 77

if not importlib.util.find_spec("torch"):
    collect_ignore_glob = ["test_*.py"]

pytest.register_assert_rewrite("support")


def run_here(item):
    faulthandler.dump_traceback_later(SECONDS_A_TEST, exit=True, file=sys.__stderr__)
    settings = item.get_closest_marker("settings")
    os.environ["PAGEQUILT_CONF"] = settings.args[0] if settings else ""
    # PyTorch's process groups would ask a name server for the name of the loopback address.
    os.environ["RES_OPTIONS"] = "attempts:0"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if not item.get_closest_marker("uninstalled"):
        pagequilt.torch.install()
    item.obj(**{name: item.funcargs[name] for name in inspect.signature(item.obj).parameters})
    if ON_STAND_IN:
        assert ctypes.CDLL("libcuda.so.1").stand_in_judge() == 0, "the mock saw a violation"


def release(version):
    return [int(number) for number in version.split(".")[:2]]


def pytest_runtest_setup(item):
    if not (HAS_GPU or ON_STAND_IN):
        pytest.skip("there is no GPU")
    if ON_STAND_IN and (mark := item.get_closest_marker("needs_gpu")):
        pytest.skip(f"the stand-in lacks {mark.args[0] if mark.args else 'the results of kernels'}")
    if mark := item.get_closest_marker("since"):
        import torch

        if release(torch.__version__) < release(mark.args[0]):
            pytest.skip(f"this came with PyTorch {mark.args[0]}")


def wait_and_end_its_processes(child):
    try:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    with tempfile.TemporaryFile("w+") as failure:
        child = os.fork()
        if child == 0:
            try:
                os.setsid()
                run_here(pyfuncitem)
            except pytest.skip.Exception as reason:
                print(reason, end="", file=failure, flush=True)
                os._exit(SKIPPED)
            except BaseException:
                traceback.print_exc(file=failure)
                failure.flush()
                os._exit(1)
            os._exit(0)
        status = wait_and_end_its_processes(child)
        failure.seek(0)
        if status == SKIPPED:
            pytest.skip(failure.read())
        if status != 0:
            pytest.fail(failure.read() or f"the process ended with {status}", pytrace=False)
    return True
