"""One call of a reward function, and its outcome as scores. Workers import this: keep it light."""

import asyncio
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from reinforge.config.code_bundle import SourceFile
from reinforge.core.scores import Place, Score, Status
from reinforge.core.tracebacks import locate

LOGGERS = ("log_metric", "log_extra")  # callbacks that TRL offers to reward functions
STOPPED = Score(None, Status.ERROR, "grading was stopped")


@dataclass(frozen=True)
class Address:
    """Where a worker finds a function."""

    module: str  # a module's name, or the path of a file
    attribute: str
    # A file's text when the run began, so that editing it cannot change a replaced worker.
    source: SourceFile | None = None
    preload: str | None = None  # a slow module to import before any deadline runs
    pickled: bytes | None = field(default=None, repr=False)  # of one that cannot be imported


@dataclass(frozen=True)
class Call:
    arguments: Mapping[str, Any]
    seconds: float
    batch: int | None = None  # how many values the function returns in a list; None: a bare one
    loggers: tuple[str, ...] = ()  # those of LOGGERS that it takes

    def all_get(self, score: Score) -> list[Score]:
        return [score] * (self.batch or 1)


def failure(detail: str) -> Score:
    return Score(None, Status.ERROR, detail)


def unsendable(error: BaseException) -> Score:
    return failure(f"its inputs cannot be pickled: {error}; set grading.in_process=true")


def unreadable(error: BaseException) -> Score:
    return failure(f"a worker cannot read its inputs: {error}; set grading.in_process=true")


def timed_out(seconds: float) -> Score:
    return Score(None, Status.TIMEOUT, f"it took more than {seconds:g} s (grading.timeout)")


def perform(function: Callable[..., Any], call: Call, runner: asyncio.Runner) -> list[Score]:
    """A score for each reply. Never raises. `runner` outlives the call, as async clients may."""
    notes = _BatchLog(call.batch or 1)
    try:
        value = function(**call.arguments, **{name: getattr(notes, name) for name in call.loggers})
        if inspect.isawaitable(value):
            value = runner.get_loop().run_until_complete(value)
        if call.batch is None:
            return [as_score(value)]
        if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
            return call.all_get(failure(f"it returned {value!r:.80}; return a list of scores"))
        if len(values := list(value)) != call.batch:
            return call.all_get(failure(f"it gave {len(values)} scores for {call.batch} replies"))
        # In a batch, as in TRL, NaN stands for None.
        scores = [as_score(None if _is_nan(value) else value) for value in values]
        return [_noted(score, row) for score, row in zip(scores, notes.rows, strict=True)]
    except BaseException as error:  # sys.exit() in a reward is that reward's failure too
        code = getattr(inspect.unwrap(function), "__code__", None)
        return call.all_get(failure(locate(error, code.co_filename if code else None)))


def as_score(value: Any) -> Score:
    """What a function returned for one reply, checked."""
    if value is None:
        return Score(None, Status.NOT_APPLICABLE, "it returned None")
    if isinstance(value, Score):
        return _checked(value) if value.place is None else _gathered([value])
    if isinstance(value, Mapping):
        if "score" not in value:
            return failure(f"it returned {value!r:.80}; a dict needs its reward under 'score'")
        return _noted(as_score(value["score"]), {k: v for k, v in value.items() if k != "score"})
    if isinstance(value, list | tuple) and all(isinstance(item, Score) for item in value):
        return _gathered(value)
    if (number := _number(value)) is None:
        return failure(f"it returned {value!r:.80}; return a number, a bool, None or a Score")
    if not math.isfinite(number):
        return failure(f"it returned {number}; return a finite number, or None for no score")
    return Score(number)


class _BatchLog:
    """What a batched function logs, by reply."""

    def __init__(self, replies: int) -> None:
        self.rows: list[dict[str, Any]] = [{} for _ in range(replies)]

    def log_metric(self, name: str, value: float) -> None:
        self.log_extra(name, [value] * len(self.rows))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        for row, value in zip(self.rows, values, strict=False):
            row[column] = value


def _checked(score: Score) -> Score:
    status, detail = Status(score.status), str(score.detail)
    if replace(score, status=status).failed or status is Status.NOT_APPLICABLE:
        return Score(None, status, detail)
    if (number := as_score(score.value)).value is None:
        return replace(number, detail=detail) if detail and not number.failed else number
    placed = []
    for part in score.placed:
        if not isinstance(part.place, Place):
            return failure(f"a placed score has the place {part.place!r:.60}; give it a Place")
        if (checked := _checked(replace(part, place=None, placed=()))).failed:
            return checked
        if checked.value is not None:
            placed.append(replace(checked, place=part.place))
    return _noted(Score(number.value, status, detail, placed=tuple(placed)), score.components)


def _gathered(scores: Iterable[Score]) -> Score:
    """One score from several: at most one for the reply, and any number with a place."""
    whole = [score for score in scores if score.place is None] or [Score(0.0)]
    if len(whole) > 1:
        return failure("it returned several scores with no place; add them up, or place them")
    placed = (score for score in scores if score.place is not None)
    return _checked(replace(whole[0], placed=(*whole[0].placed, *placed)))


def _noted(score: Score, notes: Mapping[str, Any]) -> Score:
    """Numbers become components, and anything else goes into the detail."""
    if not notes:
        return score
    components, details = dict(score.components), [score.detail] if score.detail else []
    for name, note in notes.items():
        if (number := _number(note)) is not None and math.isfinite(number):
            components[str(name)] = number
        else:
            details.append(f"{name}: {note!s:.200}")
    return replace(score, detail="; ".join(details), components=components)


def _number(value: Any) -> float | None:
    if getattr(value, "shape", None) == () and hasattr(value, "item"):  # numpy and torch scalars
        value = value.item()
    if not isinstance(value, numbers.Number) or isinstance(value, complex):
        return None
    return float(value)  # type: ignore[arg-type]


def _is_nan(value: Any) -> bool:
    return (number := _number(value)) is not None and math.isnan(number)
