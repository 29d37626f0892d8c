"""`patch`: how like the reference's change a reply's change is."""

import difflib
import itertools
import re
from collections.abc import Mapping
from typing import Any

from reinforge.core.cells import structured
from reinforge.core.scores import Score, Status
from reinforge.rewards.verifiers import Verifier
from reinforge.rewards.verifiers.cells import BadRow, as_text, cell, cells, reads_row
from reinforge.rewards.verifiers.replies import untagged

__all__ = ["patch"]

_HUNK = re.compile(r"@@ -\d+(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@")
_EDIT = re.compile(r"(.*?)\n=======\n(?:(.*?)\n)?>>>>>>> REPLACE", re.DOTALL)
# Matching takes quadratic time, and a change this much longer than another could earn under 0.1.
_LONGEST_RATIO = 20


class _Malformed(Exception):
    pass


@reads_row
def patch(completion: str, *, malformed: float = -1.0, **row: Any) -> Score:
    """The mean over changed files of difflib's ratio between the two diffs. arXiv:2502.18449

    A file that only one of the diffs changes counts 0.
    """
    wanted = _hunks(_reference(row))
    reply = untagged(completion, "solution").replace("\r\n", "\n")
    try:
        given = _edited(reply, row) if "<<<<<<< SEARCH" in reply else _hunks(reply)
    except _Malformed as problem:
        return Score(malformed, detail=f"malformed: {problem}")
    if not given:
        return Score(malformed, Status.NO_ANSWER)
    paths = sorted({*wanted, *given})
    return Score(sum(_ratio(given.get(p, ""), wanted.get(p, "")) for p in paths) / len(paths))


def _ratio(given: str, wanted: str) -> float:
    if given == wanted or len(given) > _LONGEST_RATIO * len(wanted):
        return float(given == wanted)
    return difflib.SequenceMatcher(None, given, wanted, autojunk=False).ratio()


def _reference(row: Mapping[str, Any]) -> str:
    for text in map(as_text, cells(row, "answer", "patch", "diff")):
        if _hunks(text):
            return text
    raise BadRow("the row has no reference. Give it a unified diff in `answer` or `patch`")


def _hunks(text: str) -> dict[str, str]:
    """Each file's hunks in a unified diff. Text around the diff is passed over."""
    files: dict[str, list[str]] = {}
    lines = text.replace("\r\n", "\n").split("\n")
    path, is_open = "", False
    for line, following, third in zip(lines, [*lines[1:], ""], [*lines[2:], "", ""], strict=False):
        if line.startswith("--- ") and following.startswith("+++ ") and third.startswith("@@"):
            names = [name[4:].partition("\t")[0].strip() for name in (following, line)]
            path, is_open = re.sub("^[ab]/", "", names[names[0] == "/dev/null"]), False
        elif path and line.startswith("@@"):
            heading, is_open = _HUNK.match(line), True
            files.setdefault(path, []).append(heading[0] if heading else "@@")
        elif is_open and line[:1] in ("", " ", "+", "-"):
            files[path].append(line or " ")  # editors strip a blank context line
        elif not line.startswith("\\"):
            is_open = False
    changed = {path: kept for path, kept in files.items() if any(k[0] in "+-" for k in kept)}
    return {path: "\n".join(kept).rstrip() for path, kept in changed.items()}


def _edited(reply: str, row: Mapping[str, Any]) -> dict[str, str]:
    """The hunks that search-and-replace blocks make in the row's files."""
    before = structured(cell(row, "files", "code_context"))
    if not isinstance(before, Mapping):
        raise _Malformed("the row has no `files` to search in, so it takes a unified diff")
    before = {path: text.replace("\r\n", "\n") for path, text in before.items() if text is not None}
    after, pieces = dict(before), reply.split("<<<<<<< SEARCH\n")
    for earlier, block in itertools.pairwise(pieces):
        headings = [line for line in earlier.split("\n") if line.strip() and "```" not in line]
        path = headings[-1].removeprefix("### ").strip() if headings else ""
        if (edit := _EDIT.match(block)) is None or path not in after:
            raise _Malformed("an edit needs a known path above it, ======= and >>>>>>> REPLACE")
        # From the start of a line, so that indentation must match.
        old, new = "\n" + edit[1], "" if edit[2] is None else "\n" + edit[2]
        text = "\n" + after[path]
        if old == new or old not in text:
            raise _Malformed(f"an edit changes nothing in {path:.100}")
        after[path] = text.replace(old, new)[1:]
    lines: list[str] = []
    for path in before:
        sides = before[path].splitlines(), after[path].splitlines()
        lines += difflib.unified_diff(*sides, f"a/{path}", f"b/{path}", lineterm="")
    return _hunks("\n".join(lines))


Verifier(
    patch,
    ideal_reply=lambda task: _reference({**task.columns, "answer": task.answer}),
    seconds=lambda **_: 60.0,
    reads=("patch", "diff", "files", "code_context"),
).declare()
