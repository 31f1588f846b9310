"""The released Python names, keys, options and JSON fields are a subset of today's.

They are read from the released files, and asked of the installed package and of `pagequilt`.
"""

import ast
import inspect
import json
import re
import subprocess

import pagequilt
import pytest


def command(*arguments):
    return subprocess.run(["pagequilt", *arguments], capture_output=True, text=True, check=False)


def definitions(body):
    named = (each for each in body if isinstance(each, ast.FunctionDef | ast.ClassDef))
    return [each for each in named if re.fullmatch(r"[^_].*|__\w+__", each.name)]


def assert_takes_the_same_calls(old, function):
    """Parameters keep their names, places and defaults, and any new one is optional."""
    new = inspect.signature(function).parameters
    named = [
        each for each in new.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    positional = [each.arg for each in old.args.args]
    optional = positional[len(positional) - len(old.args.defaults) :]
    keywords = zip(old.args.kwonlyargs, old.args.kw_defaults, strict=True)
    keywords = {each.arg: default for each, default in keywords}
    required = {*positional, *(name for name in keywords if not keywords[name])} - {*optional}
    assert list(new)[: len(positional)] == positional, old.name
    assert set(keywords) <= set(new), old.name
    assert {each.name for each in named if each.default is each.empty} <= required


@pytest.mark.parametrize(
    ("file", "module"),
    [("_allocator.py", pagequilt), ("torch.py", pagequilt.torch), ("cupy.py", pagequilt.cupy)],
)
def test_python_functions_and_methods(released, file, module):
    source = (released / "host/python/src/pagequilt" / file).read_text()
    found = definitions(ast.parse(source).body)
    assert found
    for old in found:
        new = getattr(module, old.name)
        if isinstance(old, ast.FunctionDef):
            assert_takes_the_same_calls(old, new)
        else:
            for method in definitions(old.body):
                assert_takes_the_same_calls(method, getattr(new, method.name))


@pytest.mark.parametrize(
    ("file", "module"),
    [("__init__.py", pagequilt), ("torch.py", pagequilt.torch), ("cupy.py", pagequilt.cupy)],
)
def test_python_exports(released, file, module):
    source = (released / "host/python/src/pagequilt" / file).read_text()
    names = ast.literal_eval(re.search(r"__all__ = (.*)", source)[1])
    assert set(names) <= set(module.__all__) & set(dir(module))


def test_keys_of_the_config_string(released):
    def is_known(key):
        return (
            "unknown key" not in command("doctor", "--device", "mock", "--conf", f"{key}:1").stderr
        )

    source = (released / "core/src/config/keys.rs").read_text()
    keys = re.findall(r'^    \w+ "(\w+)\*?"', source, re.MULTILINE)
    assert len(keys) == 25
    assert [key for key in [*keys, "never_a_key"] if not is_known(key)] == ["never_a_key"]


def test_options_of_the_command(released):
    source = (released / "host/cli/src/args.rs").read_text()
    structs = dict(re.findall(r"struct (\w+) \{(.*?)\n\}", source, re.DOTALL))
    for name, parts in [("replay", "Replay Job"), ("compare", "Job"), ("doctor", "Doctor")]:
        text = "".join(structs[part] for part in [*parts.split(), "Conf"])
        fields = re.findall(r"#\[arg\(long.*\n\s*pub\(crate\) (\w+)", text)
        today = re.findall(r"^\s+--([\w-]+)", command(name, "--help").stdout, re.MULTILINE)
        assert fields
        assert {field.replace("_", "-") for field in fields} <= set(today), name


def test_json_fields(released):
    snapshot = released / "host/files/tests/data/v1/snapshot.pickle"
    replay = json.loads(command("replay", snapshot, "--device", "mock", "--json").stdout)
    compare = json.loads(command("compare", snapshot, "--json").stdout)
    pytorch = replay["pytorch"]
    # In the order of the released test's lists.
    objects = [replay, pytorch, pytorch["final_state"], compare, compare["rows"][0]]
    source = (released / "host/cli/tests/json.rs").read_text()
    for fields, today in zip(
        re.findall(r'^ {8}"([\w\s]+)",', source, re.MULTILINE), objects, strict=True
    ):
        assert set(fields.split()) <= set(today)
