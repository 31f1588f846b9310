"""Runs Python in a folder of its own."""

import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def python(tmp_path):
    """Takes arguments, files to write first, and variables. One that is None is unset."""

    def run(*arguments, files=None, executable=sys.executable, **variables):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        merged = os.environ | {"PAGEQUILT_CACHE_DIR": tmp_path / "cache"} | variables
        environment = {name: str(value) for name, value in merged.items() if value is not None}
        return subprocess.run(
            [executable, *arguments],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )

    return run
