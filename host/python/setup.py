"""Builds the C library with cargo, and puts it in a wheel that serves every Python 3."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist

HERE = Path(__file__).resolve().parent
# A source archive holds the Rust workspace, and in the repository it is the other way round.
IN_ARCHIVE = "rust"
WORKSPACE = HERE / IN_ARCHIVE if (HERE / IN_ARCHIVE).is_dir() else HERE.parents[1]
CRATE = WORKSPACE / "host/c"
LIBRARY = "pagequilt/libpagequilt.so.0"
# manylinux's oldest release that Rust supports.
OLDEST_GLIBC = 17


def cargo(*arguments: str) -> bytes:
    if not CRATE.is_dir():
        raise SystemExit("pagequilt is built in its repository, or from its source archive")
    if not shutil.which("cargo"):
        raise SystemExit("building pagequilt needs Rust's cargo on the PATH")
    return subprocess.check_output(["cargo", *arguments], cwd=CRATE)


METADATA = json.loads(cargo("metadata", "--no-deps", "--format-version=1"))
LICENCES = list(WORKSPACE.glob("LICENSE-*"))


class BuildWithLibrary(build_py):
    def run(self) -> None:
        package = Path(self.build_lib) / "pagequilt"
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        profile = os.environ.get("PAGEQUILT_PROFILE", "release")
        cargo("build", "--profile", profile)
        built = Path(METADATA["target_directory"]) / ("debug" if profile == "dev" else profile)
        shutil.copy(built / "libpagequilt_c.so", package.parent / LIBRARY)
        shutil.copy(HERE / "src/pagequilt.pth", package.parent)
        for file in (CRATE / "include/pagequilt.h", *LICENCES):
            shutil.copy(file, package)


class ArchiveWithWorkspace(sdist):
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        copy = Path(base_dir) / IN_ARCHIVE
        unwanted = shutil.ignore_patterns("target", "__pycache__")
        # Every member, since cargo reads each one's manifest whichever it builds.
        for member in METADATA["packages"]:
            folder = Path(member["manifest_path"]).parent
            place = copy / folder.relative_to(WORKSPACE)
            shutil.copytree(folder, place, ignore=unwanted, dirs_exist_ok=True)
        for file in (WORKSPACE / "Cargo.toml", WORKSPACE / "Cargo.lock", *LICENCES):
            shutil.copy(file, copy)


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class ManylinuxWheel(bdist_wheel):
    """The library links only the C runtime, so its newest glibc symbol decides the tag."""

    def get_tag(self) -> tuple[str, str, str]:
        platform = super().get_tag()[2]
        library = Path(self.get_finalized_command("build_py").build_lib) / LIBRARY
        if minors := re.findall(rb"\0GLIBC_2\.(\d+)", library.read_bytes()):
            newest = max(OLDEST_GLIBC, *map(int, minors))
            platform = re.sub("^linux", f"manylinux_2_{newest}", platform)
        return "py3", "none", platform


setup(
    version=next(each["version"] for each in METADATA["packages"] if each["name"] == "pagequilt-c"),
    distclass=PlatformDistribution,
    cmdclass={
        "build_py": BuildWithLibrary,
        "sdist": ArchiveWithWorkspace,
        "bdist_wheel": ManylinuxWheel,
    },
)
