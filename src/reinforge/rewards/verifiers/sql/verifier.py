"""`sql`: a reply's query against a reference query, by the rows that they return."""

import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

from annotated_types import Gt

from reinforge.config.lookup import find
from reinforge.core.errors import UserError
from reinforge.core.records import Task
from reinforge.core.scores import Score, Status
from reinforge.rewards.verifiers import NO_ANSWER, Verifier
from reinforge.rewards.verifiers.cells import BadRow, as_text, cell, cells, reads_row
from reinforge.rewards.verifiers.sql import database as sql_database
from reinforge.rewards.verifiers.sql import query_text
from reinforge.rewards.verifiers.sql.database import Row, Runner
from reinforge.sandbox.sqlite import NoDatabase, QueryError, database_path, schema_of

Execute = str | Callable[..., Any] | None

_SECONDS = 10.0
_MOST_ROWS = 1_000_000
_MOST_ARRANGEMENTS = 1000


@reads_row
def sql(
    completion: str,
    *,
    database: str | None = None,
    execute: Execute = None,
    any_column_order: bool = False,
    allow_empty: bool = False,
    timeout: Annotated[float, Gt(0)] = _SECONDS,
    **row: Any,
) -> Score:
    """1 if the query returns the same rows as the reference query, in order if that one sorts."""
    run, reference = _runner(database, execute, timeout, row), _reference(row)
    query = query_text.query_in(completion)
    wanted = _wanted(run, reference, allow_empty)
    if not query:
        return NO_ANSWER
    try:
        given = run(_one_read(query), len(wanted) + 1)
    except (QueryError, TimeoutError) as error:
        if execute is not None:
            _wanted(run, reference, allow_empty)  # a server that is down is no fault of the reply
        if isinstance(error, TimeoutError):
            return Score(0.0, Status.TIMEOUT, f"timeout: {error}")
        return Score(0.0, detail=f"query error: {error!s:.200}")
    problem = _difference(given, wanted, any_column_order, run, reference)
    return Score(0.0, detail=f"wrong result: {problem}") if problem else Score(1.0)


def _reference(row: Mapping[str, Any]) -> str:
    for value in cells(row, "answer", "query", "sql", "gold_sql", "gold_query"):
        query = query_text.statement(query_text.query_in(as_text(value)))
        if query and query_text.reads(query):
            return query
    raise BadRow("the row has no reference query. Give it one SELECT in `answer`, `query` or `sql`")


def _runner(database: Any, execute: Execute, seconds: float, row: Mapping[str, Any]) -> Runner:
    if execute is not None:
        named = {**row, "database": database} if database else row
        return sql_database.through(_function(execute), named)
    if not database:
        raise BadRow(
            "there is no database. Name a SQLite file with --set reward.sql.database=PATH, where "
            "{db_id} stands for that column, or your own function with reward.sql.execute"
        )
    return sql_database.on_sqlite(str(database), row, seconds)


def _function(execute: str | Callable[..., Any]) -> Callable[..., Any]:
    return _loaded(execute) if isinstance(execute, str) else execute


@functools.cache
def _loaded(name: str) -> Callable[..., Any]:
    return find(name, {}, "reward.sql.execute")


def _wanted(run: Runner, reference: str, allow_empty: bool) -> list[Row]:
    try:
        rows = run(reference, _MOST_ROWS + 1)
    except (QueryError, TimeoutError) as error:
        raise BadRow(f"the reference query failed: {error!s:.200}") from None
    if len(rows) > _MOST_ROWS:
        raise BadRow(f"the reference query returns more than {_MOST_ROWS:,} rows")
    if not rows and not allow_empty:
        raise BadRow(
            "the reference query returns no rows, so any empty result would match. Remove the "
            "row, or --set reward.sql.allow_empty=true"
        )
    return rows


def _one_read(query: str) -> str:
    if (statement := query_text.statement(query)) is None:
        raise QueryError("it is more than one statement")
    if not query_text.reads(statement):
        raise QueryError("it is not a SELECT")
    return statement


def _is_in_order(run: Runner, reference: str, wanted: list[Row], rows: list[Row]) -> bool:
    """Rows may change places only where the reference's ORDER BY leaves them tied."""
    end = query_text.end_of_order(reference)
    if end is None or rows == wanted:
        return True

    def with_ties_broken(way: str) -> list[Row]:
        keys = "".join(f", {column + 1} {way}" for column in range(len(wanted[0])))
        return run(f"{reference[:end]}\n{keys} {reference[end:]}", _MOST_ROWS)

    # Ties broken upwards and downwards give the same first n rows only where a tie ends.
    try:
        up, down = with_ties_broken("ASC"), with_ties_broken("DESC")
    except (QueryError, TimeoutError):
        return False
    return _agreements(up, down) <= _agreements(rows, wanted)


def _agreements(a: list[Row], b: list[Row]) -> set[int]:
    """The lengths at which the two start with the same rows, in any order."""
    surplus: dict[Row, int] = {}
    lengths = set()
    for length, pair in enumerate(zip(a, b, strict=False), 1):
        for row, change in zip(pair, (1, -1), strict=True):
            if count := surplus.pop(row, 0) + change:
                surplus[row] = count
        if not surplus:
            lengths.add(length)
    return lengths


def _difference(given: list[Row], wanted: list[Row], any_order: bool, run: Runner, sql: str) -> str:
    if len(given) != len(wanted):
        return f"{'more' if len(given) > len(wanted) else 'fewer'} rows than {len(wanted)}"
    if given and len(given[0]) != len(wanted[0]):
        return f"{len(given[0])} columns, not {len(wanted[0])}"
    problem, counts = "other values", Counter(wanted)
    for rows in _arrangements(given, wanted) if any_order and given else [given]:
        if Counter(rows) == counts:
            if _is_in_order(run, sql, wanted, rows):
                return ""
            problem = "the right rows in another order"
    return problem


def _arrangements(given: list[Row], wanted: list[Row]) -> Iterator[list[Row]]:
    """The given rows, with their columns in each order that could match."""
    ours, theirs = ([Counter(c) for c in zip(*rows, strict=True)] for rows in (given, wanted))
    fits = [[i for i, column in enumerate(ours) if column == other] for other in theirs]
    for order in itertools.islice(itertools.product(*fits), _MOST_ARRANGEMENTS):
        if len(set(order)) == len(order):
            yield [tuple(row[i] for i in order) for row in given]
    yield given


def _ideal_reply(task: Task) -> str:
    return f"```sql\n{_reference({**task.columns, 'answer': task.answer})}\n```"


def _ready(*, execute: Execute = None, **_: Any) -> None:
    if execute is not None and not inspect.signature(_function(execute)).parameters:
        raise UserError("reward.sql.execute must take the query as its first argument.")


def _columns(row: Mapping[str, Any], *, database: str | None = None, **_: Any) -> dict[str, Any]:
    if not (template := database or as_text(cell(row, "database"))):
        return {}
    try:
        return {"schema": schema_of(database_path(template, row, "reward.sql.database"))}
    except NoDatabase as problem:
        raise UserError(f"{{schema}} cannot be filled: {problem}.") from None


def _seconds(*, timeout: float = _SECONDS, **_: Any) -> float:
    return 6 * timeout + 10  # up to four queries, and time spent waiting for a core


Verifier(
    sql,
    ideal_reply=_ideal_reply,
    ready=_ready,
    columns=_columns,
    seconds=_seconds,
    reads=("query", "sql", "gold_sql", "gold_query", "database"),
    stated_answer=query_text.query_in,
).declare()
