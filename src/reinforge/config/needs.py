"""What a part needs of its run. A run that lacks it is refused before the weights load."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from reinforge.config.parts import Part
from reinforge.config.schedules import Schedule
from reinforge.core.records import Task

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Needs:
    columns: Sequence[str] = ()
    models: Sequence[str] = ()
    heads: Sequence[str] = ()
    objectives: Sequence[str] = ()
    explorer_settings: Sequence[str] = ()
    single_replies: bool | Callable[..., bool] = False
    longest_prompt: Callable[..., Task] | None = None
    synchronous: bool = False
    sampler: Sequence[str] | Callable[..., Sequence[str]] = ()


def needs(
    *,
    columns: Sequence[str] = (),
    models: Sequence[str] = (),
    heads: Sequence[str] = (),
    objectives: Sequence[str] = (),
    explorer_settings: Sequence[str] = (),
    single_replies: bool | Callable[..., bool] = False,
    longest_prompt: Callable[..., Task] | None = None,
    synchronous: bool = False,
    sampler: Sequence[str] | Callable[..., Sequence[str]] = (),
) -> Callable[[F], F]:
    """Marks a part.

    Each of `columns`, `models`, `heads` and `objectives` is a name, or else a setting of the part
    that holds the name; where that setting is None, nothing is needed. `explorer_settings` are
    those of `strategy.explore` that the part steers. `single_replies` rules out tools, environments
    and agents; it may be a function of the settings. A part that lengthens prompts gives
    `longest_prompt(task, max_tokens, **settings)`, the task at its longest, so that the context and
    the memory plan allow for it. A part that trains on replies of earlier steps is `synchronous`.
    `sampler` names what not every sampler gives: each token's `entropies`, `score`, or a
    `temperature_rule`; it too may be a function of the settings.
    """
    named = columns, models, heads, objectives, explorer_settings
    own = Needs(*named, single_replies, longest_prompt, synchronous, sampler)

    def mark(function: F) -> F:
        function.needs = own  # type: ignore[attr-defined]
        return function

    return mark


def needs_of(part: Part) -> Needs:
    return getattr(part.function, "needs", Needs())


def names(part: Part, needed: Sequence[str]) -> dict[str, str | None]:
    """Each name that the part needs, with the setting that holds it, if one does."""
    found = {part.settings.get(name, name): name for name in needed}
    return {
        name: f"{part.key}.{setting}" if setting in part.settings else None
        for name, setting in found.items()
        if name is not None
    }


def greatest_settings(part: Part) -> dict[str, Any]:
    """Its settings, with each schedule at its greatest."""
    return {
        key: max(map(value.at, value.steps)) if isinstance(value, Schedule) else value
        for key, value in part.settings.items()
    }
