#!/usr/bin/env python3
"""Shows that the tests can fail: plants each fault of planted-faults.toml, and expects it caught.

Usage: scripts/plant-faults.py [NAME...]    (Python 3.11 or later)

The faults go into a temporary copy of the tree. Each stands behind a switch, so that one build
serves them all and each run turns on just one.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parent.parent
TIME_LIMIT_SECONDS = 300

SWITCH = """
extern crate std;

fn planted(name: &str) -> bool {
    static ON: std::sync::OnceLock<Option<std::string::String>> = std::sync::OnceLock::new();
    ON.get_or_init(|| std::env::var("PLANTED_FAULT").ok()).as_deref() == Some(name)
}
"""


def copy_tree(to: Path) -> None:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (to / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, to / name)


def plant(core: Path, name: str, find: str, put: str) -> None:
    """Replaces the one place that `find` matches, whatever its file and its white space."""
    pattern = re.compile(r"\s*".join(map(re.escape, re.findall(r"\w+|\S", find))))
    places = [
        (path, match) for path in core.rglob("*.rs") for match in pattern.finditer(path.read_text())
    ]
    if len(places) != 1:
        sys.exit(f"{name} does not apply: {len(places)} places match `{find}`")
    path, match = places[0]
    code = put.replace("FOUND", match[0]).replace("PLANTED", f'crate::planted("{name}")')
    path.write_text(match.string[: match.start()] + code + match.string[match.end() :])


def build(tree: Path) -> list[str]:
    """Returns the programs of the random tests, which know nothing of these faults."""
    command = ["cargo", "test", "--quiet", "--no-run", "--message-format=json-render-diagnostics"]
    command += ["--package=pagequilt-model", "--test=seeded", "--test=corpus"]
    command += [f"--target-dir={ROOT / 'target' / 'planted'}"]
    messages = map(json.loads, subprocess.check_output(command, cwd=tree).splitlines())
    programs: list[str] = [it["executable"] for it in messages if it.get("executable")]
    return sorted(programs, reverse=True)


def first_complaint(programs: list[str], fault: str) -> str | None:
    """What the first test to fail says, with the fault turned on."""
    environment = os.environ | {"PLANTED_FAULT": fault, "RUST_BACKTRACE": "0"}
    for program in programs:
        command = ["timeout", str(TIME_LIMIT_SECONDS), program, "--nocapture", "--test-threads=1"]
        with subprocess.Popen(
            command, env=environment, text=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as tests:
            lines = iter(tests.stderr or [])
            if any("panicked at" in line for line in lines):
                complaint = next(lines, "").strip()
                tests.terminate()
                return complaint
            if tests.wait() != 0:
                sys.exit(f"with {fault or 'no fault'}, the tests hung or died: {tests.returncode}")
    return None


def main() -> int:
    faults = tomllib.loads((ROOT / "scripts" / "planted-faults.toml").read_text())
    names = sys.argv[1:] or list(faults)
    if unknown := set(names) - set(faults):
        sys.exit(f"no such fault: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        copy_tree(tree)
        core = tree / "core" / "src"
        for name in names:
            plant(core, name, **faults[name])
        with (core / "lib.rs").open("a") as root:
            root.write(SWITCH)
        programs = build(tree)
        if complaint := first_complaint(programs, ""):
            sys.exit(f"the tests fail with no fault turned on: {complaint}")
        caught = 0
        for name in names:
            complaint = first_complaint(programs, name)
            caught += complaint is not None
            print(f"{name:32} {'NOT CAUGHT' if complaint is None else complaint:.100}", flush=True)
    print(f"{caught} of {len(names)} faults were caught")
    return int(caught < len(names))


if __name__ == "__main__":
    sys.exit(main())
