"""Verifiers: the built-in rewards that check a reply with a program.

To add one, write a module here that lists its function in `__all__` and declares a `Verifier`.
Every module here is imported when a command starts, so import slow libraries inside functions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reinforge.core.records import Task
from reinforge.core.scores import Score, Status

NO_ANSWER = Score(0.0, Status.NO_ANSWER)


@dataclass(frozen=True)
class Verifier:
    """A function reads its row before the reply, so an empty reply shows whether a row is valid."""

    function: Callable[..., Score]
    # Takes the same arguments, in bounded time. None leaves the verdict to `function`, in a worker.
    quick: Callable[..., Score | None] | None = None
    # A reply that must get full marks. Without a reference, it returns None or raises `BadRow`.
    ideal_reply: Callable[[Task], str | None] = lambda task: None
    preload: str | None = None  # what `function` imports when it is called
    ready: Callable[..., None] | None = None  # (**settings): raises UserError before any work
    columns: Callable[..., dict[str, Any]] | None = None  # (row, **settings): for the template
    seconds: Callable[..., float] | None = None  # (**arguments): the deadline that a call needs
    reads: tuple[str, ...] = ()  # the columns that `function` looks for in its `**row`
    lenient: bool = False  # a reference that fails does not show that no reply could pass
    # A reply's answer, in a form that can be passed back as `answer`: replies are compared by it.
    stated_answer: Callable[[str], str | None] | None = None

    def declare(self) -> None:
        vars(self.function)["verifier"] = self


def verifier_of(function: Any) -> Verifier | None:
    """None for a user's function, even if `functools.wraps` gave it a verifier's attributes."""
    found = getattr(function, "verifier", None)
    return found if isinstance(found, Verifier) and found.function is function else None
