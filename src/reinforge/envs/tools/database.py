"""Runs the model's read-only queries on the task's SQLite database."""

import functools
import itertools
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reinforge.config.settings.base import Count, Positive
from reinforge.core.errors import UserError, where
from reinforge.core.records import Task
from reinforge.envs.tool_calling.toolbox import Setup, ToolError, ToolTimeout
from reinforge.envs.tools.query_tool import Answer, QueryTool
from reinforge.rewards.workers.threads import Threads
from reinforge.sandbox import sqlite

_THREADS = 64  # so that a few endless queries hold up no others
_LONGEST_VALUE = 2**20  # bytes. Queries run in this process, with no limit on its memory
_LONGEST_CELL = 2000  # characters shown: enough for a table's definition


@dataclass(kw_only=True)
class Sql(QueryTool):
    database: str | None = None  # `{name}` stands for that column. Default: the column `database`
    rows: Count = 20
    timeout: Positive = 10.0

    name = "sql"
    description = (
        "Run one read-only SQLite query and see its rows. SELECT sql FROM sqlite_master lists "
        "the tables."
    )

    def __post_init__(self) -> None:
        self._threads = Threads(_THREADS)
        self._readable: set[Path] = set()

    def check(self, task: Task) -> None:
        self._path(task)

    def close(self) -> None:
        self._threads.close(wait=False)

    def _for_episode(self, setup: Setup) -> Answer:
        path = self._path(setup.task)

        async def answer(query: str) -> str:
            unwanted = threading.Event()
            try:
                return await self._threads.run(lambda _: self._table(path, query, unwanted))
            finally:
                unwanted.set()

        return answer

    def _path(self, task: Task) -> Path:
        if not (template := self.database or task.columns.get("database")):
            raise UserError(
                f"{where(task)}: the sql tool has no database. Name a SQLite file with --set "
                "tool.sql.database=PATH, where {db_id} stands for that column."
            )
        try:
            path = sqlite.database_path(str(template), task.columns, "tool.sql.database")
            if path not in self._readable:
                sqlite.schema_of(path)
                self._readable.add(path)
        except sqlite.NoDatabase as problem:
            raise UserError(f"{where(task)}: {problem}.") from None
        return path

    def _table(self, path: Path, query: str, stop: threading.Event) -> str:
        run = functools.partial(sqlite.results, path, query, self.timeout, _LONGEST_VALUE, stop)
        try:
            with run() as cursor:
                if cursor.description is None:
                    raise ToolError("That is not a query. Write one SELECT.")
                lines = [" | ".join(column[0] for column in cursor.description)]
                lines += (
                    " | ".join(map(_cell, row)) for row in itertools.islice(cursor, self.rows)
                )
                if cursor.fetchone() is not None:
                    lines.append(f"(more rows follow these {self.rows})")
        except (sqlite.QueryError, TimeoutError) as error:
            kind = ToolTimeout if isinstance(error, TimeoutError) else ToolError
            raise kind(f"The query failed: {error}") from None
        return "\n".join(lines if len(lines) > 1 else [*lines, "(no rows)"])


def _cell(value: Any) -> str:
    if isinstance(value, bytes):
        return f"({len(value)} bytes)"
    text = "NULL" if value is None else str(value)
    shown = " ".join(text[:_LONGEST_CELL].splitlines()) + "..." * (len(text) > _LONGEST_CELL)
    return shown.encode(errors="replace").decode()


sql = Sql
__all__ = ["sql"]
