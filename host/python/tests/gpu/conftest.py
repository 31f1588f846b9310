"""Runs each GPU test in a forked process, with a new allocator, where it cannot harm another."""

import faulthandler
import importlib.util
import inspect
import os
import sys
import tempfile
import traceback
from pathlib import Path

import pagequilt
import pytest

SECONDS_A_TEST = 150

# Asking the driver here would leave it unusable in forked processes.
HAS_GPU = Path("/dev/nvidiactl").exists() or "PAGEQUILT_STAND_IN" in os.environ

if not importlib.util.find_spec("torch"):
    collect_ignore_glob = ["test_*.py"]

pytest.register_assert_rewrite("support")


def run_here(item):
    faulthandler.dump_traceback_later(SECONDS_A_TEST, exit=True, file=sys.__stderr__)
    settings = item.get_closest_marker("settings")
    os.environ["PAGEQUILT_CONF"] = settings.args[0] if settings else ""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if not item.get_closest_marker("uninstalled"):
        pagequilt.torch.install()
    item.obj(**{name: item.funcargs[name] for name in inspect.signature(item.obj).parameters})


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not HAS_GPU:
        pytest.skip("there is no NVIDIA GPU")
    with tempfile.TemporaryFile("w+") as failure:
        child = os.fork()
        if child == 0:
            try:
                run_here(pyfuncitem)
            except BaseException:
                traceback.print_exc(file=failure)
                failure.flush()
                os._exit(1)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        failure.seek(0)
        if status != 0:
            pytest.fail(failure.read() or f"the process ended with {status}", pytrace=False)
    return True
