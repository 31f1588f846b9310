"""The quick checks, and the doctor that runs them."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest
import torch
from pagequilt._checks import CHECKS
from support import KERNELS_RUN, stat


def doctor(*arguments, **variables):
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    return done.returncode, dict(re.findall(r"^(\w+) {2,}(.*)", done.stdout, re.MULTILINE))


def test_the_check_of_contents_makes_pages_move():
    CHECKS["contents"]()
    assert stat("page_moves") > 0


@pytest.mark.uninstalled
def test_the_doctor_names_what_it_found_and_passes_what_works():
    status, report = doctor("-m", "pagequilt", "--doctor")
    assert report["PyTorch"].startswith(torch.__version__)
    assert re.match(r"(CUDA|HIP) \d+\.\d+", report["driver"])
    assert torch.cuda.get_device_name(0) in report["GPUs"]
    assert report["backend"] == "ok"
    # Where kernels do nothing, it has to notice.
    failed = {name: report[name] for name in CHECKS if report[name] != "ok"}
    assert (status, list(failed)) == ((0, []) if KERNELS_RUN else (1, ["training"])), failed


@pytest.mark.uninstalled
def test_the_doctor_goes_on_after_a_check_that_crashes_or_hangs():
    program = """if True:
        import os, sys, threading
        from pagequilt import _checks, _doctor
        _checks.CHECKS.update(crash=os.abort, hang=threading.Event().wait)
        assert _doctor.examine(["requests"]) == 0
        status = _doctor.examine(["crash", "pools"])
        _doctor._SECONDS_A_STEP = 0.1
        _doctor._run_checks(["hang"])
        sys.exit(10 + status)
    """
    status, report = doctor("-c", program)
    assert (status, report["requests"], report["pools"]) == (11, "ok", "ok")
    assert report["crash"] == "FAILED. the process ended: Aborted"
    assert report["hang"] == "FAILED. no answer in 0.1 s"


@pytest.mark.uninstalled
@pytest.mark.needs_gpu("what CuPy's own copy of the runtime needs")
@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="CuPy is not installed")
def test_without_pytorch_the_doctor_passes_cupy():
    program = """if True:
        import sys
        from pagequilt._doctor import examine
        sys.modules["torch"] = None
        sys.exit(examine([]))
    """
    status, report = doctor("-c", program)
    assert (status, report["CuPy"].endswith(": ok")) == (0, True), report
