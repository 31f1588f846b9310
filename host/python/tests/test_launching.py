"""`python -m pagequilt` and PAGEQUILT_ENABLE, beside a stand-in for CuPy."""

import textwrap
import venv
from pathlib import Path

import pagequilt
import pytest

INSTALLED = Path(pagequilt.__file__).parents[1]
COUNT = "import cupy; print(len(cupy.allocators))"
CUPY = """
    import os, types
    SEEN_AT_IMPORT = os.environ.get("SET_BY_SCRIPT")
    allocators = []
    _default_memory_pool = None
    class Stream: begin_capture = end_capture = None
    stream = types.SimpleNamespace(_BaseStream=Stream)
    cuda = types.SimpleNamespace(set_allocator=allocators.append, stream=stream)
"""


def test_a_script_runs_as_it_would_alone(python):
    script = """
        import os, sys, beside
        os.environ["SET_BY_SCRIPT"] = "first"
        import cupy
        print(__name__, sys.argv, cupy.SEEN_AT_IMPORT, cupy.allocators[0].__module__)
        sys.exit(3)
    """
    files = {"job/main.py": script, "job/beside.py": "", "job/cupy.py": CUPY}
    done = python("-m", "pagequilt", "job/main.py", "--help", files=files)
    assert done.stdout == "__main__ ['job/main.py', '--help'] first pagequilt.cupy\n"
    assert done.returncode == 3


@pytest.mark.parametrize("program", [["job/main.py"], ["job"], ["-m", "job.main"]], ids=" ".join)
def test_a_program_finds_itself_as_it_would_alone_even_at_its_exit(python, program):
    script = """
        import atexit, pickle, sys
        class Model: pass
        print(__file__, __package__, sys.argv, sys.path[0])
        atexit.register(lambda: print(pickle.dumps(Model())))
    """
    alone = python(*program, "x", files={"job/main.py": script, "job/__main__.py": script})
    launched = python("-m", "pagequilt", *program, "x")
    assert "Model" in alone.stdout
    assert (launched.stdout, launched.stderr) == (alone.stdout, "")


def test_a_module_runs_too(python):
    files = {
        "job.py": "import cupy, sys; print(len(cupy.allocators), sys.argv[1:])",
        "cupy.py": CUPY,
    }
    assert python("-m", "pagequilt", "-m", "job", "x", files=files).stdout == "1 ['x']\n"


def test_spawned_children_get_pagequilt_too(python):
    script = """
        import multiprocessing, cupy
        def report(): print(len(cupy.allocators))
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=report).start()
    """
    done = python("-m", "pagequilt", "main.py", files={"main.py": script, "cupy.py": CUPY})
    assert done.stdout == "1\n"


def test_a_spawned_child_can_return_an_object_of_the_scripts_own_class(python):
    script = """
        import multiprocessing
        class Result: pass
        def send(pipe): pipe.send(Result())
        if __name__ == "__main__":
            here, there = multiprocessing.Pipe()
            multiprocessing.get_context("spawn").Process(target=send, args=[there]).start()
            there.close()
            print(isinstance(here.recv(), Result))
    """
    assert python("-m", "pagequilt", "main.py", files={"main.py": script}).stdout == "True\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "usage:"),
        (("-c",), "usage:"),
        (("absent.py",), "no script"),
        (("compare", "job.pickle"), "`pagequilt compare` is a separate program"),
        (("-m", "absent"), "no module"),
    ],
)
def test_a_bad_command_line_is_explained(python, arguments, words):
    done = python("-m", "pagequilt", *arguments)
    assert done.returncode != 0
    assert words in done.stderr


@pytest.fixture
def environment(tmp_path):
    """Makes a virtual environment, with or without the package, and gives options to run it."""

    def make(name, *, installed):
        venv.create(tmp_path / name, symlinks=True)
        (site,) = (tmp_path / name).glob("lib/*/site-packages")
        for entry in ("pagequilt", "_pagequilt_startup.py", "pagequilt.pth") if installed else ():
            (site / entry).symlink_to((INSTALLED / entry).resolve(strict=True))
        (site / "cupy.py").write_text(textwrap.dedent(CUPY))
        return {"executable": tmp_path / name / "bin/python", "PYTHONPATH": None}

    return make


def starting(program, *options, executable="sys.executable", env=None):
    """A program that starts another."""
    command = f"[{executable}, *{[*options, '-c', program]}]"
    return f"import os, subprocess, sys; subprocess.run({command}, env={env}, check=True)"


def test_code_runs_as_it_would_alone(python):
    program = "import sys; print(__name__, sys.argv, repr(sys.path[0]), '__file__' in dir()); 1 / 0"
    alone, launched = python("-c", program, "-x"), python("-m", "pagequilt", "-c", program, "-x")
    assert (launched.returncode, launched.stdout) == (1, alone.stdout)
    assert launched.stderr.splitlines()[-1] == "ZeroDivisionError: division by zero"


@pytest.mark.parametrize("installed", [True, False], ids=["installed", "on PYTHONPATH"])
def test_the_launcher_reaches_a_childs_child_through_a_shell(python, environment, installed):
    options = environment("job", installed=installed) | (
        {} if installed else {"PYTHONPATH": INSTALLED}
    )
    shell = f"import os, sys; os.system(sys.executable + ' -c \"{COUNT}\"')"
    done = python("-m", "pagequilt", "-c", f"{starting(shell)}; {COUNT}", **options)
    assert (done.stdout, done.stderr) == ("1\n1\n", "")


@pytest.mark.parametrize(
    "program",
    [starting(COUNT, "-I"), starting(COUNT, env="os.environ | {'PYTHONPATH': 'other'}")],
    ids=["isolated", "with a path of its own"],
)
def test_the_launcher_reaches_a_child_that_ignores_its_path(python, environment, program):
    done = python("-m", "pagequilt", "-c", program, **environment("job", installed=True))
    assert done.stdout == "1\n"


def test_the_launcher_reaches_another_environments_python(python, environment):
    other = repr(str(environment("other", installed=False)["executable"]))
    program = starting(COUNT, executable=other)
    done = python("-m", "pagequilt", "-c", program, **environment("job", installed=True))
    assert (done.stdout, done.stderr) == ("1\n", "")


def test_a_child_keeps_its_path_and_its_sitecustomize(python, environment):
    options = environment("job", installed=True) | {"PYTHONPATH": "mine"}
    program = starting("import sys, sitecustomize; print(sys.path, sitecustomize.__file__)")
    files = {"mine/sitecustomize.py": "import sys; print('customised', file=sys.stderr)"}
    alone = python("-c", program, files=files, **options)
    launched = python("-m", "pagequilt", "-c", program, **options)
    assert alone.stderr == "customised\n" * 2
    assert (launched.stdout, launched.stderr) == (alone.stdout, alone.stderr)


def test_a_child_starts_with_the_users_own_settings_for_pytorch(python):
    show = "import os; print(os.environ['PYTORCH_ALLOC_CONF'], flush=True)"
    rewrite = "from pagequilt._variables import say_expandable; say_expandable(True)"
    program = f"{rewrite}; {show}; {starting(show)}"
    done = python("-m", "pagequilt", "-c", program, PYTORCH_ALLOC_CONF="max_split_size_mb:40")
    assert done.stdout == "max_split_size_mb:40,expandable_segments:True\nmax_split_size_mb:40\n"


def test_a_child_can_be_left_out(python, environment):
    program = starting(COUNT, env="os.environ | {'PAGEQUILT_ENABLE': '0'}")
    done = python("-m", "pagequilt", "-c", program, **environment("job", installed=True))
    assert (done.stdout, done.stderr) == ("0\n", "")


@pytest.mark.parametrize("value", ["0", "1"])
def test_the_launcher_installs_once_whatever_the_variable(python, environment, value):
    options = environment("job", installed=True)
    assert python("-m", "pagequilt", "-c", COUNT, PAGEQUILT_ENABLE=value, **options).stdout == "1\n"


@pytest.mark.parametrize(
    ("value", "count"), [("1", 1), ("True", 1), ("0", 0), ("off", 0), ("", 0), (None, 0)]
)
def test_the_variable_reaches_an_unchanged_command(python, environment, value, count):
    program = f"{starting(COUNT)}; {COUNT}"
    done = python("-c", program, PAGEQUILT_ENABLE=value, **environment("job", installed=True))
    assert (done.stdout, done.stderr) == (f"{count}\n" * 2, "")


def test_a_value_that_is_neither_on_nor_off_is_named(python, environment):
    done = python("-c", COUNT, PAGEQUILT_ENABLE="slack:0", **environment("job", installed=True))
    assert done.stdout == "0\n"
    assert done.stderr == "pagequilt is off: PAGEQUILT_ENABLE is 'slack:0', and not 1 or 0\n"


def test_with_the_variable_unset_the_package_changes_nothing(python, environment):
    program = "import os, sys; print(list(sys.modules), len(sys.meta_path), dict(os.environ))"
    without = python("-c", program, **environment("without", installed=False))
    beside = python("-c", program, **environment("beside", installed=True))
    assert "'site'" in without.stdout
    assert (beside.stdout, beside.stderr) == (without.stdout, "")


def test_a_program_that_uses_neither_library_never_loads_the_package(python, environment):
    program = "import sys; print([name for name in sys.modules if 'pagequilt' in name])"
    done = python("-c", program, PAGEQUILT_ENABLE="1", **environment("job", installed=True))
    assert done.stdout == "['_pagequilt_startup']\n"
