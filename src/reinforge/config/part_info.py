"""What a part declares: what it needs of its run, and what the run may assume of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from reinforge.core.records import Task

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class PartInfo:
    """A decorator for parts. A run that lacks what one needs is refused before the weights load.

    Each of `columns`, `models`, `heads` and `objectives` holds names. A name that is also one of
    the part's settings stands for that setting's value, and for nothing where the value is None.
    """

    columns: Sequence[str] = ()
    """Columns that every row of the data must have."""
    models: Sequence[str] = ()
    """Labels that must be in `objective.models`."""
    heads: Sequence[str] = ()
    """Labels that must be in `objective.heads`."""
    objectives: Sequence[str] = ()
    """Names that must be in `objectives`."""
    explorer_settings: Sequence[str] = ()
    """The settings of `strategy.explore` that the part changes."""
    single_replies: bool | Callable[..., bool] = False
    """It cannot work with tools, environments or agents. May be a function of its settings."""
    longest_prompt: Callable[..., Task] | None = None
    """For a part that lengthens prompts: from `(task, max_tokens, **settings)` to the task at its
    longest, so that the memory plan allows for it."""
    synchronous: bool = False
    """It trains on replies of earlier steps, so rollouts cannot also run ahead."""
    sampler: Sequence[str] | Callable[..., Sequence[str]] = ()
    """What not every sampler gives: `entropies`, `score` or `temperature_rule`. May be a function
    of its settings."""
    group_at_least: str | None = None
    """Its setting that holds the smallest group that it can work with."""
    attention: bool = False
    """The signal reads attention weights."""
    off_policy: bool = False
    """It acts only once the policy has moved since the batch was drawn."""
    tokenwise: bool = False
    """Its value at a token depends on no later token, so a tail without weight need not be run."""
    gives_baseline: bool = False
    """The explorer adds a baseline reply to each group."""
    fresh_share: str | None = None
    """Its setting that holds the share of a batch that is newly drawn."""
    warns: Mapping[str, str] = field(default_factory=dict)
    """Its metrics that rise above 0 at one of its limits, each with the sentence to log then."""

    def __call__(self, function: F) -> F:
        function.part_info = self  # type: ignore[attr-defined]
        return function


needs = PartInfo


def info_of(function: Any) -> PartInfo:
    return getattr(function, "part_info", None) or PartInfo()
