"""A GPU memory allocator that moves idle pages before it creates new ones.

`pagequilt.torch.install()` and `pagequilt.cupy.install()` put it under those libraries. Importing
this package needs neither of them, nor a GPU.
"""

from pagequilt import cupy, torch
from pagequilt._allocator import Allocator, Stream
from pagequilt._library import Error, OutOfMemoryError, library

__version__: str = library.pagequilt_version().decode()
__all__ = ["Allocator", "Error", "OutOfMemoryError", "Stream", "cupy", "torch"]
