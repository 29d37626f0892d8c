"""What the grader knows of a built-in reward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reinforge.core.records import Task
from reinforge.core.scores import Score, Status

NO_ANSWER = Score(0.0, Status.NO_ANSWER)


def _no_reference(task: Task) -> None:
    return None


@dataclass(frozen=True)
class Verifier:
    """A function reads its row before the reply, so an empty reply shows whether a row is sound."""

    function: Callable[..., Score]
    # Takes the same arguments, in bounded time. None leaves the verdict to `function`, in a worker.
    quick: Callable[..., Score | None] | None = None
    # A reply that must get full marks. None: the task has no reference to check.
    ideal_reply: Callable[[Task], str | None] = _no_reference
    preload: str | None = None  # what `function` imports when it is called
    ready: Callable[..., None] | None = None  # (**settings): raises UserError before any work
    columns: Callable[..., dict[str, Any]] | None = None  # (row, **settings): for the template
    seconds: Callable[..., float] | None = None  # (**arguments): the deadline that a call needs
    reads: tuple[str, ...] = ()  # the columns that `function` looks for in its `**row`
    lenient: bool = False  # a reference that fails does not show that no reply could pass
    # A reply's answer, in a form that can be passed back as `answer`: replies are compared by it.
    stated_answer: Callable[[str], str | None] | None = None
