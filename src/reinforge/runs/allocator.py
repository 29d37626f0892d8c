"""Has glibc keep the memory that tensors free.

By default it maps each large tensor afresh, and the page faults take a fifth of a step's time.
"""

import ctypes
import functools
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # mallopt's names for them


@functools.cache
def keep_freed_memory() -> None:
    chosen = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not chosen:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, -1)
        mallopt(_MMAP_MAX, 0)
