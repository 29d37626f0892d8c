"""Running a query: on a SQLite file that cannot be changed, or by the user's own function."""

import asyncio
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any

from reinforge.rewards.verifiers.cells import BadRow
from reinforge.sandbox import sqlite

Row = tuple[Any, ...]
# Takes a query and the most rows to fetch. Raises QueryError or TimeoutError.
Runner = Callable[[str, int], list[Row]]

_DIGITS = 10  # sums of floats differ beyond this with the order of their terms


def on_sqlite(template: str, row: Mapping[str, Any], seconds: float) -> Runner:
    try:
        path = sqlite.database_path(template, row, "reward.sql.database")
    except sqlite.NoDatabase as problem:
        raise BadRow(str(problem)) from None

    def run(query: str, most: int) -> list[Row]:
        with sqlite.results(path, query, seconds) as rows:
            return _comparable(rows, most)

    return run


def through(execute: Callable[..., Any], row: Mapping[str, Any]) -> Runner:
    """`execute` takes the query first, and then any of the row's columns that it names."""
    first, *others = inspect.signature(execute).parameters.values()
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in others)
    wanted = set(row) - {first.name} if takes_all else {parameter.name for parameter in others}
    columns = {name: value for name, value in row.items() if name in wanted}

    def run(query: str, most: int) -> list[Row]:
        try:
            rows = execute(query, **columns)
            rows = asyncio.run(rows) if inspect.iscoroutine(rows) else rows
            if hasattr(rows, "itertuples"):  # iterating a data frame gives its column names
                rows = rows.itertuples(index=False)
            return _comparable(rows, most)
        except TimeoutError:
            raise
        except Exception as error:
            raise sqlite.QueryError(f"{type(error).__name__}: {error}") from None

    return run


def _comparable(rows: Iterable[Any], most: int) -> list[Row]:
    def cells(row: Any) -> Iterable[Any]:
        if isinstance(row, Mapping):
            return row.values()
        return row if isinstance(row, Iterable) and not isinstance(row, str | bytes) else (row,)

    return [tuple(map(_value, cells(row))) for row in itertools.islice(rows, most)]


def _value(value: Any) -> Any:
    if isinstance(value, float | Decimal):
        if value != value:
            return None
        return value if float(value).is_integer() else float(f"{value:.{_DIGITS}g}")
    return repr(value) if isinstance(value, list | dict | set) else value
