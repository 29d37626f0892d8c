"""Keeps the garbage collector away from the objects that importing torch makes.

They live as long as the process. Walking them, during the import and again at exit, takes a second.
"""

import contextlib
import gc
import sys
from collections.abc import Iterator

_owns_process = False


def own_process() -> None:
    """For a command. A library must not decide which of its caller's objects are never freed."""
    global _owns_process
    _owns_process = True


@contextlib.contextmanager
def importing_torch() -> Iterator[None]:
    """Load no user's code before or in this: a file that it left open would not be flushed."""
    if not _owns_process or "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
