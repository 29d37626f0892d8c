"""Reading a row's cells, which data sets name and encode in many ways."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from reinforge.core.cells import is_empty, listed
from reinforge.core.column_names import plain_name
from reinforge.core.scores import Score, Status


class BadRow(Exception):
    """No reply could be graded against this row. The message says how to fix it."""


def reads_row(function: Callable[..., Score]) -> Callable[..., Score]:
    """Turns a `BadRow` into a grader's error, which is never a wrong answer."""

    @functools.wraps(function)
    def verifier(*arguments: Any, **named: Any) -> Score:
        try:
            return function(*arguments, **named)
        except BadRow as problem:
            return Score(None, Status.ERROR, str(problem))

    return verifier


def cells(row: Mapping[str, Any], *names: str) -> list[Any]:
    """The filled cells with these names, in the order of the names."""
    named = [(plain_name(key), value) for key, value in row.items()]
    found = (value for name in map(plain_name, names) for key, value in named if key == name)
    return [value for value in map(listed, found) if not is_empty(value) and value != []]


def cell(row: Mapping[str, Any], *names: str) -> Any:
    return next(iter(cells(row, *names)), None)


def as_text(value: Any) -> str:
    """A cell as text. Lists, tables and missing values have none."""
    if isinstance(value, float) and not math.isfinite(value):
        return ""
    return str(value) if isinstance(value, str | numbers.Real | Decimal) else ""
