"""Tasks from data: one source, or the several of a mix."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from reinforge.config.settings.data import DataSettings, SourceSettings
from reinforge.core.errors import UserError
from reinforge.core.records import Task
from reinforge.data.cells import cell_at, is_within
from reinforge.data.columns import Columns, choose_columns, names_in
from reinforge.data.holdout import split_holdout
from reinforge.data.identity import digest, fingerprint
from reinforge.data.images import choose_image_column
from reinforge.data.prompts import build_prompt, is_empty
from reinforge.data.sources import name_of, read_rows
from reinforge.data.template import placeholders

__all__ = [
    "Columns",
    "Offers",
    "OpenSource",
    "fingerprint",
    "iter_tasks",
    "load_tasks",
    "open_sources",
    "split_holdout",
]

# From a source's name and a row, values beyond the row's own for the template, such as `schema`.
Offers = Callable[[str, Mapping[str, Any]], Mapping[str, Any]]

ROWS_FOR_NAMES = 1000  # rows of JSON may leave a column out
T = TypeVar("T", bound=Task)
log = logging.getLogger("reinforge")


@dataclass(frozen=True)
class OpenSource:
    name: str  # in a mix; else ""
    settings: SourceSettings
    columns: Columns
    tasks: Iterator[Task]


def open_sources(
    settings: DataSettings, *, need_prompt: bool = True, offers: Offers | None = None
) -> Iterator[OpenSource]:
    """Each source, with its columns settled and its tasks still to be read."""
    for name, source in settings.sources().items():
        with naming_source(name):
            rows = read_rows(source)
            head = list(itertools.islice(rows, ROWS_FOR_NAMES))
            columns, task_of = open_rows(name, source, [r for _, r in head], need_prompt, offers)
        tasks = itertools.starmap(task_of, itertools.chain(head, rows))
        yield OpenSource(name, source, columns, tasks)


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


def iter_tasks(
    settings: DataSettings, *, need_prompt: bool = True, offers: Offers | None = None
) -> Iterator[Task]:
    """The tasks in the data's order. Nothing is kept, so equal rows have equal ids.

    Without `need_prompt`, a row that has none gets an empty one.
    """
    for source in open_sources(settings, need_prompt=need_prompt, offers=offers):
        yield from source.tasks


def load_tasks(
    settings: DataSettings, *, need_prompt: bool = True, offers: Offers | None = None
) -> list[Task]:
    """All the tasks, each with an id of its own."""
    return with_own_ids(iter_tasks(settings, need_prompt=need_prompt, offers=offers))


def with_own_ids(tasks: Iterable[T]) -> list[T]:
    """Equal rows are numbered."""
    numbered, seen = [], Counter[str]()
    for task in tasks:
        seen[task.id] = count = seen.get(task.id, 0) + 1
        numbered.append(task if count == 1 else replace(task, id=f"{task.id}-{count}"))
    return numbered


def open_rows(
    name: str,
    settings: SourceSettings,
    cells: Sequence[Mapping[str, Any]],
    need_prompt: bool,
    offers: Offers | None,
) -> tuple[Columns, Callable[[str, Mapping[str, Any]], Task]]:
    """From a source's first rows: its columns, and the way from an origin and a row to a task."""
    shown = name_of(settings.source)
    if not cells:
        raise UserError(f"There are no rows in {shown}. Add at least one, with a prompt.")
    names = [*names_in(cells), "prompt"]
    if all(is_within(used, names) for used in placeholders(settings.template or "", names)):
        offers = None  # they may be costly, and are not wanted
    offered = list(offers(name, cells[0])) if offers else []
    columns = choose_columns(cells, settings, shown, offered, need_prompt)
    columns = replace(columns, image=choose_image_column(cells, settings, shown))
    if (layout := columns.layout) and layout.template and need_prompt and not settings.template:
        log.info(
            "%s is laid out as %s, where %r alone may be too little to answer from. To give the "
            "model more: --set 'data.%stemplate=\"%s\"'",
            shown,
            layout.name,
            layout.prompt,
            f"mix.{name}." if name else "",
            layout.template,
        )

    def task_of(origin: str, row: Mapping[str, Any]) -> Task:
        prompt: Any = ""
        answer = None
        if need_prompt or settings.template or not is_empty(cell_at(row, columns.prompt or "")):
            values = {**offers(name, row), **row} if offers else row
            prompt, answer = build_prompt(values, columns, settings, origin)
        if columns.answer is not None:
            answer = cell_at(row, columns.answer)
        own = row.get("data_source")  # verl's files name each row's source
        source = name or (own if isinstance(own, str) else "")
        return Task(digest([prompt, answer, row, source]), prompt, answer, row, origin, source)

    return columns, task_of
