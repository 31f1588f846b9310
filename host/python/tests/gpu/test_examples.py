"""The examples, at a small size, and the manual's. Claims about time are for a benchmark."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import KERNELS_RUN

EXAMPLES = Path(__file__).parents[2] / "examples"


def claims_that_hold(example, options):
    command = [sys.executable, EXAMPLES / example, *options.split()]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
    print(output)
    return "\n".join(line for line in output.splitlines() if line.startswith("ok "))


@pytest.mark.uninstalled
@pytest.mark.parametrize("variant", ["", "--dedicated-cache --rest 0.01"])
def test_serving_and_training_take_turns(variant):
    options = f"--rounds 3 --cache-share 0.02 --trainer-share 0.01 --no-peer {variant}"
    held = claims_that_hold("take_turns.py", options)
    for claim in ("nothing grows on the device", "99% of the regions", "1.03 of the peak"):
        assert claim in held
    assert "the outputs equal" in held or not KERNELS_RUN


@pytest.mark.uninstalled
def test_a_growing_cache_decodes_like_one_that_concatenates():
    held = claims_that_hold("growing_cache.py", "--steps 4 --layers 2")
    assert "it holds less" in held
    assert "the tokens are the same" in held or not KERNELS_RUN


@pytest.mark.uninstalled
def test_the_manuals_programs_run():
    page = (EXAMPLES.parents[2] / "docs/sleep.md").read_text()
    programs = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(programs) == 2
    for program in programs:
        subprocess.run([sys.executable, "-c", program], check=True)
