"""Keeps the garbage collector away from the objects that importing torch makes.

They live as long as the process. Walking them, during the import and again at exit, takes a second.
"""

import contextlib
import gc
import sys
from collections.abc import Iterator

_is_command = False


def mark_as_command() -> None:
    """For a command. A library must not decide which of its caller's objects are never freed."""
    global _is_command
    _is_command = True


@contextlib.contextmanager
def importing_torch() -> Iterator[None]:
    """Load no user's code before or in this: a file that it left open would not be flushed."""
    if not _is_command or "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
