"""Learning a reward from comparisons."""

from typing import Any

from pydantic import model_validator

from reinforge.config.settings.base import Count, PartSpec, Positive, Table
from reinforge.core.errors import UserError


class PreferenceSettings(Table):
    teacher: PartSpec | None = None
    """The part that says which of two segments of episodes is better: `higher_return`,
    `ranked_factors` or your own. Default: `higher_return`, unless `file` is set."""
    file: str | None = None
    """A CSV or JSONL file of comparisons that were made beforehand."""
    data: str | None = None
    """The data set whose episodes that file names. Default: `data.source`."""
    segment_steps: Count = 25
    """The number of environment steps in a segment."""
    every: Count = 2000
    """Steps between rounds. Each round compares pairs of segments and trains the reward model."""
    per_round: Count = 20
    """Pairs that the teacher is shown in a round."""
    budget: Count = 1000
    """The most pairs that the teacher is shown in the whole run."""
    candidates: Count = 10
    """Pairs to sample for each one shown. Those on which the networks disagree most are chosen."""
    members: Count = 3
    """The number of networks in the reward model's ensemble."""
    hidden: list[Count] = [64, 64]
    """The widths of the reward model's hidden layers."""
    lr: Positive = 1e-3
    """The reward model's learning rate."""
    updates: Count = 50
    """The reward model's updates for each `per_round` new comparisons."""

    @model_validator(mode="before")
    @classmethod
    def _has_a_source(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("file"):
            return given
        if given.get("data"):
            raise UserError("preferences.data is what preferences.file refers to. Set that too.")
        return given | {"teacher": given.get("teacher") or {"name": "higher_return"}}
