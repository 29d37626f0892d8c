"""`editor`: one text, held in memory, that the policy changes call by call. arXiv:2507.05065"""

import inspect
import re
from dataclasses import KW_ONLY, dataclass

from reinforge.config.settings.base import Positive
from reinforge.core.errors import ReinforgeError, UserError, suggest, where
from reinforge.core.records import Task
from reinforge.envs.tool_calling.toolbox import ToolError
from reinforge.envs.tools.interpreter import required
from reinforge.rewards.verifiers.cells import BadRow
from reinforge.rewards.verifiers.code.suite import read_suite
from reinforge.rewards.verifiers.code.verifier import code
from reinforge.sandbox import Isolation

_LONGEST = 1_000_000  # characters
_WHOLE = 40  # lines: of a longer text, an edit shows only its surroundings
_AROUND = 5


@dataclass
class Editor:
    """Lets the model view and edit one file. Rewards grade the final text as the completion."""

    task: Task
    _: KW_ONLY
    column: str | None = None  # the text to start from. Default: `file`, or else none
    tests: bool = False  # after each edit, run the row's tests as the `code` reward does
    timeout: Positive = 10.0  # of the tests
    sandbox: Isolation = "bubblewrap"

    def __post_init__(self) -> None:
        if self.tests:
            required(self.sandbox, "tool.editor.sandbox")
        elif (self.timeout, self.sandbox) != (Editor.timeout, Editor.sandbox):
            raise UserError("tool.editor.timeout and .sandbox need --set tool.editor.tests=true.")
        self._lines = _lines(str(self.task.columns.get(self.column or "file") or ""))

    def view(self, first: int = 1, last: int | None = None) -> str:
        """Show the file's lines, with their numbers."""
        last = len(self._lines) if last is None else min(last, len(self._lines))
        if self._lines:
            self._within(first, last)
        return self._shown(first, last)

    def replace(self, old: str, new: str) -> str:
        """Replace a text that occurs exactly once in the file."""
        text = "".join(f"{line}\n" for line in self._lines)
        start = text.find(old)
        if not old or start < 0:
            raise ToolError("The file does not hold that text. Copy it exactly, without numbers.")
        if text.find(old, start + 1) >= 0:
            raise ToolError("That text occurs more than once. Give more of what surrounds it.")
        lines = _lines(text.replace(old, new))
        return self._edited(lines, text.count("\n", 0, start) + 1, new.count("\n") + 1)

    def rewrite(self, line: int, text: str) -> str:
        """Put the text in place of one line."""
        self._within(line, line)
        return self._spliced(line - 1, line, _lines(text) or [""])

    def insert(self, after: int, text: str) -> str:
        """Add lines after the line with this number. 0 is the top of the file."""
        if after:
            self._within(after, after)
        return self._spliced(after, after, _lines(text) or [""])

    def delete(self, first: int, last: int | None = None) -> str:
        """Delete one line, or the lines from first to last."""
        last = first if last is None else last
        self._within(first, last)
        return self._spliced(first - 1, last, [])

    def completion(self) -> str:
        return "\n".join(self._lines)

    def check(self, task: Task) -> None:
        if self.column is not None and self.column not in task.columns:
            hint = suggest(self.column, task.columns)
            raise UserError(
                f"tool.editor.column: {where(task)} has no column {self.column!r}. {hint}"
            )
        if self.tests:
            try:
                read_suite(_row(task), False)
            except BadRow as problem:
                raise UserError(f"tool.editor.tests: {where(task)}: {problem}.") from None

    def _within(self, first: int, last: int) -> None:
        if not 1 <= first <= last <= len(self._lines):
            raise ToolError(f"There is no such line. The file has {len(self._lines)}.")

    def _spliced(self, start: int, end: int, new: list[str]) -> str:
        return self._edited([*self._lines[:start], *new, *self._lines[end:]], start + 1, len(new))

    def _edited(self, lines: list[str], first: int, count: int) -> str:
        if sum(map(len, lines)) + len(lines) > _LONGEST:
            raise ToolError(f"The file would have more than {_LONGEST:,} characters.")
        self._lines = lines
        near = max(first - _AROUND, 1), min(first + count - 1 + _AROUND, len(lines))
        shown = self._shown(*near) if len(lines) > _WHOLE else self._shown(1, len(lines))
        return f"{shown}\n{self._tested()}" if self.tests else shown

    def _shown(self, first: int, last: int) -> str:
        if not self._lines:
            return "The file is empty."
        numbered = [f"{n}| {self._lines[n - 1]}" for n in range(first, last + 1)]
        rest = [] if len(numbered) == len(self._lines) else [f"({len(self._lines)} lines in all)"]
        return "\n".join(numbered + rest)

    def _tested(self) -> str:
        settings = {"timeout": self.timeout, "sandbox": self.sandbox}
        score = code(self.completion(), **_row(self.task) | settings)
        if score.value is None:
            raise ReinforgeError(f"the editor could not run the tests: {score.detail}")
        return "All tests pass." if score.value == 1 else f"Tests fail: {score.detail or 'no code'}"


def _row(task: Task) -> dict[str, object]:
    """Without the columns that would be taken for the verifier's own arguments."""
    reserved = inspect.signature(code).parameters
    row = {**task.columns, "answer": task.answer}
    return {name: value for name, value in row.items() if name not in reserved}


def _lines(text: str) -> list[str]:
    """Unlike `splitlines`, which also breaks at a form feed or a line separator."""
    return re.split(r"\r?\n", re.sub(r"\r?\n\Z", "", text)) if text else []


editor = Editor
__all__ = ["editor"]
