"""Builds the C library with cargo, and puts it in a wheel that serves every Python 3."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

CRATE = Path(__file__).resolve().parents[1] / "c"


def cargo(*arguments: str) -> bytes:
    if not CRATE.is_dir():
        raise SystemExit("pagequilt's wheel is built in its repository, not from a source archive")
    if not shutil.which("cargo"):
        raise SystemExit("building pagequilt needs Rust's cargo on the PATH")
    return subprocess.check_output(["cargo", *arguments], cwd=CRATE)


METADATA = json.loads(cargo("metadata", "--no-deps", "--format-version=1"))


class BuildWithLibrary(build_py):
    def run(self) -> None:
        package = Path(self.build_lib) / "pagequilt"
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        profile = os.environ.get("PAGEQUILT_PROFILE", "release")
        cargo("build", "--profile", profile)
        built = Path(METADATA["target_directory"]) / ("debug" if profile == "dev" else profile)
        shutil.copy(built / "libpagequilt_c.so", package / "libpagequilt.so.0")
        shutil.copy(CRATE / "include/pagequilt.h", package)
        for licence in Path(METADATA["workspace_root"]).glob("LICENSE-*"):
            shutil.copy(licence, package)


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    version=next(each["version"] for each in METADATA["packages"] if each["name"] == "pagequilt-c"),
    distclass=PlatformDistribution,
    cmdclass={"build_py": BuildWithLibrary, "bdist_wheel": AnyPythonWheel},
)
