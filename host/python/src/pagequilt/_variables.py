"""PyTorch's environment variables, which libraries read to learn whether memory is expandable.

A child process inherits what is written here, and could take it for the user's choice. So what each
variable held before goes along in one more, from which a child with pagequilt restores them.
"""

from __future__ import annotations

import json
import os
import re

_CUDA, _HIP, _GENERAL = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
_REWRITTEN = "PAGEQUILT_REWRITTEN"
_EXPANDABLE = re.compile(r"\bexpandable_segments\s*:\s*(\w+)\s*,?")


def in_force() -> str:
    """The text of the first variable that is set, which is the one that counts."""
    return next((os.environ[name] for name in (_CUDA, _HIP, _GENERAL) if name in os.environ), "")


def say_expandable(expandable: bool) -> None:
    """Adds `expandable_segments:True`, or corrects it. Every other key stays as it is."""
    fallback, rewritten = in_force(), {}
    for name in (_CUDA, _HIP, _GENERAL):
        before = os.environ.get(name)
        if before is None and (name == _HIP or not expandable):
            continue
        text = fallback if before is None else before
        if not expandable and "True" not in _EXPANDABLE.findall(text):
            continue
        others = _EXPANDABLE.sub("", text).strip(", \t\n")
        after = f"{others},expandable_segments:{expandable}".lstrip(",")
        if after != before:
            os.environ[name] = after
            rewritten[name] = before, after
    if rewritten:
        os.environ[_REWRITTEN] = json.dumps(rewritten)


def restore() -> None:
    """Undoes `say_expandable`, here or in a parent, for each variable that is as it left it."""
    for name, (before, after) in json.loads(os.environ.pop(_REWRITTEN, "") or "{}").items():
        if os.environ.get(name) != after:
            continue
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
