"""Shows a run's progress on standard error: a live bar on a terminal, else a line per step."""

import logging
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from reinforge.core.credentials import masked
from reinforge.runs.files import Row

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

log = logging.getLogger("reinforge")


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{seconds:02d}s"


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def headline(row: Row, reward: str) -> str:
    """The reward under that key; or where there is none, the loss and any accuracy."""
    if row.get(reward) is not None or row.get("loss") is None or row.get("ungraded"):
        return f"reward {number(row.get(reward))}"
    return "  ".join(f"{name} {number(row[name])}" for name in ("loss", "accuracy") if name in row)


def _step_line(row: Row, steps: int) -> str:
    speed = (row.get("tokens_generated") or row.get("tokens_trained") or 0) / row["seconds"]
    lost = f" ({row['ungraded']:.0%} ungraded)" if row.get("ungraded") else ""
    return f"step {row['step']}/{steps}  {headline(row, 'reward')}{lost}  {speed:.0f} tokens/s"


def _evaluation_line(row: Row) -> str:
    greedy = f", greedy {number(row['greedy_reward'])}" if "greedy_reward" in row else ""
    return f"held out at step {row['step']}: {headline(row, 'mean_reward')}{greedy}"


@dataclass(frozen=True)
class ProgressLabels:
    step: Callable[[Row, int], str] = _step_line  # also given the number of steps
    evaluation: Callable[[Row], str] = _evaluation_line
    pause: float = 0.0  # the least seconds between lines, where there is no bar


class Listener(Protocol):
    """Hears of a run's rows as they are recorded."""

    def started(self, step: int) -> None:
        """The run folder now holds the rows up to `step`, and none beyond."""

    def stepped(self, row: Row) -> None: ...

    def evaluated(self, row: Row) -> None: ...

    def ended(self, failed: bool) -> None: ...


class Progress:
    def __init__(
        self,
        on_step: Callable[[Row], object] | None = None,
        listeners: Sequence[Listener] = (),
        wording: ProgressLabels | None = None,
    ) -> None:
        self._wording, self._quiet_until = wording or ProgressLabels(), 0.0
        self._on_step, self._listeners = on_step, listeners
        self._listening: list[Listener] = []
        self._recent_seconds: deque[float] = deque(maxlen=10)
        self._steps = 0
        self._bar: Bar | None = None

    @contextmanager
    def showing(self, start: int, steps: int) -> Iterator[None]:
        self._steps = steps
        for listener in self._listeners:
            listener.started(start)
            self._listening.append(listener)
        if not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
            yield
            return
        from rich.console import Console  # every command imports this module, and few show a bar
        from rich.progress import BarColumn, TextColumn
        from rich.progress import Progress as Bar

        columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
        with Bar(*columns, console=Console(stderr=True), refresh_per_second=2) as self._bar:
            self._bar.add_task(f"step {start}/{steps}", total=steps, completed=start)
            yield

    def stepped(self, row: Row) -> None:
        self._recent_seconds.append(row["seconds"])
        left = statistics.fmean(self._recent_seconds) * (self._steps - row["step"])
        line = f"{self._wording.step(row, self._steps)}  {duration(left)} left"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=row["step"], description=line)
        elif time.monotonic() >= self._quiet_until or row["step"] == self._steps:
            self._quiet_until = time.monotonic() + self._wording.pause
            log.info("%s", line)
        for listener in self._listening:
            listener.stepped(row)
        if self._on_step:
            self._on_step(row)

    def evaluated(self, row: Row, is_best: bool) -> None:
        best = " (best so far)" if is_best else ""
        log.info("%s%s", self._wording.evaluation(row), best)
        for listener in self._listening:
            listener.evaluated(row)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Let the listeners finish. This may wait, so it comes after the run has saved itself."""
        for listener in self._listening:
            listener.ended(failed=kind is not None and issubclass(kind, Exception))


class _StandardError(logging.Handler):
    """Looks the stream up at each message, as a live bar and notebooks both replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        print(label + printable(masked(record.getMessage())), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that it cannot drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def aligned(table: Sequence[Sequence[str]]) -> str:
    rows = [[" ".join(printable(cell).split()) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def show_messages() -> None:
    """Print the "reinforge" logger's messages, unless the program has set up logging itself."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not log.hasHandlers():
        log.addHandler(_StandardError())
