"""The tests that are marked `gpu`."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

from .site import ROOT
from .stages import Context, Failed


def files_with_gpu_tests(tests: Path) -> list[Path]:
    """The other files are not even imported, since they need packages that are not packed."""
    texts = {file: file.read_text() for file in sorted(tests.rglob("*.py"))}
    helpers = [
        file.stem
        for file, text in texts.items()
        if "mark.gpu" in text and not file.name.startswith(("test_", "conftest"))
    ]
    imports = [rf"^(import|from) .*\b{name}\b" for name in helpers]
    marked = "|".join([r"mark\.gpu", *imports])
    return [
        file
        for file, text in texts.items()
        if file.name.startswith("test_") and re.search(marked, text, re.M)
    ]


class _Tally:
    """Records each result as it comes, since the time may run out."""

    def __init__(self, context: Context) -> None:
        self._context, self._counts, self._failures = context, Counter[str](), list[str]()

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self._note(report)

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._note(report)

    def _note(self, report: Any) -> None:
        self._counts[report.outcome] += 1
        if report.failed:
            self._failures.append(report.nodeid)
            print(f"\n{report.nodeid}\n{report.longreprtext}")
            self._context.record(first_failures=self._failures[:5])
        self._context.record(**self._counts)


def run(context: Context) -> None:
    # Other plugins on the machine may import packages that do not suit the packed ones.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    workers = 0 if context.tiny else 4
    options = ["-m", "gpu", "-q", "--tb=short", "--continue-on-collection-errors"]
    options += ["-p", "no:cacheprovider", "-p", "xdist.plugin", f"--numprocesses={workers}"]
    files = map(str, files_with_gpu_tests(ROOT / "tests"))
    if code := pytest.main([*options, *files], plugins=[_Tally(context)]):
        raise Failed(f"pytest ended with {int(code)}.")
