import re
import runpy
from pathlib import Path

import pytest

import reinforge

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_generated_tables_are_current_and_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    assert runpy.run_path(str(ROOT / "docs/generate.py"))["regenerated"](text) == text, "make docs"
    prose = re.sub(r"```.*?```|`.*?`", "", text, flags=re.S)
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


def test_every_public_name_resolves():
    for name in reinforge.__all__:
        assert getattr(reinforge, name).__name__ == {"needs": "PartInfo"}.get(name, name)
