"""What a release promises to keep: released/surface.txt. Everything else is private.

A line may be added to that file, and never removed. `make docs` adds the new ones.
"""

import runpy
from pathlib import Path

RELEASED = Path(__file__).with_name("released")


def test_the_public_surface_is_the_recorded_one():
    now = set(runpy.run_path(str(RELEASED / "surface.py"))["surface"]())
    promised = set((RELEASED / "surface.txt").read_text().splitlines())
    assert sorted(promised - now) == [], "a released name is gone"
    assert sorted(now - promised) == [], "these would be public for ever: if meant, make docs"
