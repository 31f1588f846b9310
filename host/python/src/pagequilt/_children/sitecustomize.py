"""Reaches the Pythons that do not read pagequilt.pth, under `python -m pagequilt`.

Those are another environment's, and all of them if the package is only on PYTHONPATH.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))

sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
if sys.version_info >= (3, 10):  # noqa: UP036 (a job may start any Python)
    sys.path.append(os.path.dirname(os.path.dirname(_HERE)))
    try:
        __import__("_pagequilt_startup")
    finally:
        sys.path.pop()

# Runs the module that this one hides. If there is none, `site` expects this very ImportError.
del sys.modules["sitecustomize"]
__import__("sitecustomize")
