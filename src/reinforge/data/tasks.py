"""Tasks from data: one source, or the several of a mix."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

from reinforge.config.settings.data import DataSettings, SourceSettings
from reinforge.core.errors import UserError
from reinforge.core.records import Task
from reinforge.data.columns import Columns
from reinforge.data.conversation import Conversation, Row
from reinforge.data.identity import digest
from reinforge.data.reader import ROWS_FOR_NAMES, Offers, RowReader
from reinforge.data.sources import read_rows

Unshown = dict[str, list[str]]  # by a source's name, the columns that the model is not shown
T = TypeVar("T", bound=Task)


@dataclass(frozen=True)
class OpenSource:
    name: str  # in a mix; else ""
    settings: SourceSettings
    reader: RowReader
    tasks: Iterator[Task]

    @property
    def columns(self) -> Columns:
        return self.reader.columns


def open_sources(
    settings: DataSettings, *, need_prompt: bool = True, offers: Offers | None = None
) -> Iterator[OpenSource]:
    """Each source, with its tasks still to be read. Without `need_prompt`, prompts may be empty."""
    for name, source in settings.sources().items():
        with naming_source(name):
            rows = read_rows(source)
            head = list(itertools.islice(rows, ROWS_FOR_NAMES))
            reader = RowReader(name, source, head, None, need_prompt, offers)
        yield OpenSource(name, source, reader, _tasks(name, reader, itertools.chain(head, rows)))


def _tasks(name: str, reader: RowReader, rows: Iterable[tuple[str, Row]]) -> Iterator[Task]:
    return (task_of(reader(origin, row), origin, name) for origin, row in rows)


def task_of(row: Conversation, origin: str, name: str) -> Task:
    named = row.columns.get("data_source")  # verl's files name each row's source
    source = name or (named if isinstance(named, str) else "")
    key = digest([row.prompt, row.answer, row.columns, source])
    return Task(key, row.prompt, row.answer, row.columns, origin, source, row.template_args)


@contextmanager
def naming_source(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if not name:
            raise
        raise UserError(
            f"data.mix.{name}: {error} (For this source, data.KEY is data.mix.{name}.KEY.)"
        ) from error


def load_tasks(
    settings: DataSettings,
    *,
    need_prompt: bool = True,
    offers: Offers | None = None,
    unshown: Unshown | None = None,
) -> list[Task]:
    """All the tasks, each with a unique id. `unshown` is filled in."""
    tasks: list[Task] = []
    for source in open_sources(settings, need_prompt=need_prompt, offers=offers):
        tasks += source.tasks
        if unshown is not None:
            unshown[source.name] = source.reader.unshown
    return with_unique_ids(tasks)


def with_unique_ids(tasks: Iterable[T]) -> list[T]:
    """Equal rows are numbered."""
    numbered, seen = [], Counter[str]()
    for task in tasks:
        seen[task.id] = count = seen.get(task.id, 0) + 1
        numbered.append(task if count == 1 else replace(task, id=f"{task.id}-{count}"))
    return numbered
