"""Learning a reward from comparisons."""

from typing import Any

from pydantic import model_validator

from reinforge.config.settings.base import Count, PartSpec, Positive, Table
from reinforge.core.errors import UserError


class PreferenceSettings(Table):
    teacher: PartSpec | None = None
    """Says which of two segments is better: `higher_return`, `ranked_factors` or your own.
    Default: `higher_return`, unless there is a file."""
    file: str | None = None
    """A CSV or JSONL file of comparisons that were made beforehand."""
    data: str | None = None
    """The data set whose episodes that file names. Default: `data.source`."""
    segment_steps: Count = 25
    """The length of a segment."""
    every: Count = 2000
    """Steps between rounds of comparing and fitting."""
    per_round: Count = 20
    """Pairs that the teacher is shown in a round."""
    budget: Count = 1000
    """Pairs that it is shown in all."""
    candidates: Count = 10
    """Pairs drawn for each that is shown. Those on which the ensemble disagrees most are chosen."""
    members: Count = 3
    """Networks in the ensemble."""
    hidden: list[Count] = [64, 64]
    """The widths of their hidden layers."""
    lr: Positive = 1e-3
    """Their learning rate."""
    updates: Count = 50
    """Their updates for each `per_round` new comparisons."""

    @model_validator(mode="before")
    @classmethod
    def _has_a_source(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("file"):
            return given
        if given.get("data"):
            raise UserError("preferences.data is what preferences.file refers to. Set that too.")
        return given | {"teacher": given.get("teacher") or {"name": "higher_return"}}
