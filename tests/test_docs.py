import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import reinforge
import reinforge.control
from reinforge.config.slots import SLOTS

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(DOCS / "generate.py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_generated_tables_are_current_and_links_lead_somewhere(page, generator):
    text = page.read_text("utf-8")
    assert generator["regenerated"](text) == text, "make docs"
    prose = re.sub(r"```.*?```|`.*?`", "", text, flags=re.S)
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


def test_every_slot_has_its_section():
    page = (DOCS / "reference/parts.md").read_text("utf-8")
    assert set(re.findall(r"<!-- generated: parts (\S+) -->", page)) == set(SLOTS)


def test_every_released_command_and_flag_is_in_the_reference():
    page = (DOCS / "reference/commands.md").read_text("utf-8")
    sections = dict(re.findall(r"## `(.*?)`\n(.*?)(?=\n## |\Z)", page, flags=re.S))
    surface = (ROOT / "tests/released/surface.txt").read_text()
    flags = re.findall(r"(?m)^command (reinforge \w.*) (--\S+)$", surface)
    assert ("reinforge control train", "--env") in flags
    for command, flag in flags:
        assert re.search(rf"{flag}[ `]", sections[command]), (command, flag)


def test_a_formula_is_not_read_as_markdown(generator):
    assert generator["prose"]("a * b_t * `c * _d` <e>") == r"a \* b_t \* `c * _d` \<e>"


@pytest.mark.slow
def test_the_site_builds_with_no_warning_and_describes_every_public_name(tmp_path):
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", DOCS, tmp_path]
    subprocess.run(command, check=True)
    page = (tmp_path / "reference/python.html").read_text("utf-8")
    for package in (reinforge, reinforge.control):
        for name in package.__all__:
            assert f'id="{package.__name__}.{name}"' in page
    assert 'id="reinforge.needs.columns"' in page
    assert "on_step" in (tmp_path / "searchindex.js").read_text("utf-8")


def test_every_public_name_resolves():
    for name in reinforge.__all__:
        assert getattr(reinforge, name).__name__ == {"needs": "PartInfo"}.get(name, name)
