"""Installing and compiling, beside a stand-in for PyTorch that holds only what is read."""

import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

CUDA_HEADERS = {
    "nvidia/cu13/include/cuda_runtime_api.h": "",
    "nvidia/cu13/include/crt/host_defines.h": "",
}
# Its output holds its arguments. It is slow enough for other ranks to arrive meanwhile.
COMPILER = """
    import pathlib, sys, time
    print(file=open("compilations", "a"))
    time.sleep(0.3)
    pathlib.Path(sys.argv[-1]).write_text(" ".join(sys.argv))
"""
COMPILE = "import torch, pagequilt._compile as c; print(c.backend_path(torch), end='')"


def torch(release="2.11.0", cuda="13.0", hip=None, initialised=False):
    return f"""
        from types import SimpleNamespace
        __version__ = {release!r}
        version = SimpleNamespace(cuda={cuda!r}, hip={hip!r}, git_version="0")
        cuda = SimpleNamespace(is_initialized=lambda: {initialised})
        compiled_with_cxx11_abi = lambda: True
    """


def test_importing_imports_neither_library(python):
    done = python("-c", "import pagequilt, sys; print({'torch', 'cupy'} & set(sys.modules))")
    assert done.stdout == "set()\n"


def test_importing_everything_hides_neither_library(python):
    done = python("-c", "torch = cupy = 1; from pagequilt import *; print(torch, cupy)")
    assert done.stdout == "1 1\n"


@pytest.mark.parametrize(
    ("source", "variables", "words"),
    [
        ("raise ImportError('absent')", {}, "needs PyTorch"),
        (torch(release="2.1.0"), {}, "knows PyTorch 2.10 to 2.16, not 2.1.0"),
        (torch(cuda=None), {}, "CUDA build"),
        (torch(initialised=True), {}, "too late"),
        (torch(), {"CXX": "no-such-compiler"}, "no C++ compiler 'no-such-compiler'"),
        (torch(), {"CXX": "false"}, "did not compile"),
        (torch(), {"PAGEQUILT_CACHE_DIR": "torch/__init__.py"}, "Set PAGEQUILT_CACHE_DIR"),
    ],
)
def test_what_stops_an_install_is_named(python, source, variables, words):
    files = {"torch/__init__.py": source} | CUDA_HEADERS
    done = python("-c", "import pagequilt; pagequilt.torch.install()", files=files, **variables)
    assert done.returncode == 1
    assert words in done.stderr.partition("pagequilt.Error: ")[2]


@pytest.fixture
def compile_backend(python):
    python("-V", files={"torch/__init__.py": torch(), "cxx.py": COMPILER} | CUDA_HEADERS)
    return lambda **options: python("-c", COMPILE, CXX=f"{sys.executable} cxx.py", **options)


@pytest.fixture
def homeless(tmp_path):
    """Variables under which the home folder cannot be written, even by root."""
    (tmp_path / "tmp").mkdir()
    unset = dict.fromkeys(["PAGEQUILT_CACHE_DIR", "XDG_CACHE_HOME"])
    return unset | {"HOME": tmp_path / "cxx.py", "TMPDIR": tmp_path / "tmp"}


@pytest.mark.parametrize(("release", "standard"), [("2.13.1", 17), ("2.14.0a0+git1", 20)])
def test_the_release_chooses_the_standard(compile_backend, release, standard):
    done = compile_backend(files={"torch/__init__.py": torch(release)})
    assert f"-std=c++{standard} " in Path(done.stdout).read_text()


@pytest.mark.parametrize("root", ["_rocm_sdk_core", "chosen", "triton/backends/amd"])
def test_a_rocm_build_gets_hips_headers_and_library(compile_backend, tmp_path, root):
    if root.startswith("triton") and Path("/opt/rocm").exists():
        pytest.skip("this machine's ROCm comes first")
    source = torch(cuda=None, hip="7.1.25424-4179531dcd")
    files = {"torch/__init__.py": source, f"{root}/include/hip/hip_runtime_api.h": ""}
    command = Path(compile_backend(files=files, ROCM_PATH=tmp_path / "chosen").stdout).read_text()
    for part in (f"{root}/include ", "-DUSE_ROCM ", "-DROCM_VERSION=70100 ", "lib/libc10_hip.so "):
        assert part in command
    assert "libc10_cuda" not in command


@pytest.mark.parametrize("has_home", [True, False])
def test_ranks_that_start_together_compile_once(compile_backend, homeless, tmp_path, has_home):
    variables = homeless | ({"HOME": tmp_path} if has_home else {})
    with ThreadPoolExecutor(4) as ranks:
        (path,) = set(ranks.map(lambda _: compile_backend(**variables).stdout, range(4)))
    expected = ".cache/pagequilt" if has_home else f"tmp/pagequilt-{os.geteuid()}"
    assert Path(path).parent == tmp_path / expected
    assert (tmp_path / "compilations").read_text() == "\n"


def test_a_cached_backend_needs_no_compiler_and_no_writing(python, compile_backend):
    path = Path(compile_backend().stdout)
    path.with_suffix(".lock").unlink()
    assert python("-c", COMPILE, CXX="no-such-compiler").stdout == str(path)
    assert list(path.parent.iterdir()) == [path]


def test_other_flags_make_another_backend(compile_backend):
    plain, flagged = compile_backend(), compile_backend(PAGEQUILT_CXXFLAGS="-DCHOSEN")
    assert ["-DCHOSEN" in Path(each.stdout).read_text() for each in (plain, flagged)] == [0, 1]


@pytest.mark.parametrize("flaw", ["open to all", "a link"])
def test_no_code_is_taken_from_a_folder_that_others_could_write(compile_backend, homeless, flaw):
    folder = Path(compile_backend(**homeless).stdout).parent
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    if flaw == "a link":
        folder.symlink_to(folder.rename(folder.with_name("elsewhere")))
    else:
        folder.chmod(0o777)
    assert "not this user's alone" in compile_backend(**homeless).stderr


@pytest.mark.parametrize("enabled", [None, "1"])
@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("raise ImportError('absent')", ["PyTorch   FAILED. ImportError: absent"]),
        (torch(release="2.1.0"), ["PyTorch   2.1.0 for CUDA 13.0", "backend   FAILED. Error: "]),
    ],
)
def test_the_doctor_says_what_is_missing(python, source, lines, enabled):
    files, variables = {"torch/__init__.py": source}, {"PAGEQUILT_ENABLE": enabled, "CXX": "absent"}
    done = python("-m", "pagequilt", "--doctor", files=files, **variables)
    assert (done.returncode, done.stderr) == (1, "")
    for line in [*lines, "compiler  FAILED. ", "pagequilt does not work here."]:
        assert f"\n{line}" in done.stdout


@pytest.mark.parametrize(
    ("hidden", "checks", "words"),
    [
        (["torch"], [], "CuPy      FAILED. ImportError: broken\npagequilt does not work here."),
        (["torch"], ["pools"], "the named checks need PyTorch"),
        (["torch", "cupy"], [], "nothing was checked"),
    ],
)
def test_without_pytorch_the_doctor_turns_to_cupy(python, hidden, checks, words):
    program = f"""if True:
        import sys
        from pagequilt._doctor import examine
        sys.modules.update(dict.fromkeys({hidden}))
        sys.exit(examine({checks}))
    """
    done = python("-c", program, files={"cupy.py": "raise ImportError('broken')"})
    assert done.returncode == 1
    assert words in done.stdout + done.stderr
