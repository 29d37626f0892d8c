"""The parts that a test in objectives/parts is marked as checking.

That folder's conftest.py fails a marked test that does not run its parts.
"""

import importlib
from pathlib import Path


def _marks(test):
    """With those of its cases."""
    for mark in getattr(test, "pytestmark", ()):
        yield mark
        for row in mark.args[1] if mark.name == "parametrize" else ():
            yield from getattr(row, "marks", ())


def marked_parts():
    files = (Path(__file__).parents[1] / "objectives/parts").glob("test_*.py")
    modules = [importlib.import_module(f"objectives.parts.{file.stem}") for file in files]
    tests = [test for m in modules for name, test in vars(m).items() if name.startswith("test_")]
    marks = [mark for test in tests for mark in _marks(test) if mark.name == "checks_parts"]
    return {name for mark in marks for name in mark.args}
