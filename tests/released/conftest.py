import os
from pathlib import Path

import pytest


@pytest.fixture
def released():
    """The folder that export.sh printed."""
    return Path(os.environ["RELEASED"])
