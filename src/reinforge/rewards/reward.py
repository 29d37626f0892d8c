"""One reward as configured: its scorer, its weight, and when it applies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from reinforge.config.lookup import find
from reinforge.config.parts import Part, checked
from reinforge.config.schedules import Schedule
from reinforge.config.settings import PartSpec
from reinforge.config.settings.base import Strings
from reinforge.config.slots import SLOTS
from reinforge.core.errors import UserError, suggest
from reinforge.rewards.functions import load_function
from reinforge.rewards.scorer import BuiltInScorer, Scorer
from reinforge.rewards.workers.dispatch import Workers


@dataclass(frozen=True)
class Reward:
    label: str
    part: Part
    scorer: Scorer
    weight: float
    sources: list[str] | None  # of a mix; None is all
    only_if: str | None  # the label of a reward that a reply must pass to get this one

    def applies_to(self, source: str) -> bool:
        return self.sources is None or source in self.sources


def load_reward(
    label: str, key: str, spec: PartSpec, earlier: Mapping[str, str], workers: Workers
) -> Reward:
    """`earlier` holds the label of each reward before this one, by its setting."""
    options = spec.options
    found = find(spec.name, SLOTS["reward"].parts, key)
    scorer: Scorer
    if isinstance(found, type) and issubclass(found, BuiltInScorer):
        part = SLOTS["reward"].load(spec, key)
        for name, value in part.settings.items():
            if isinstance(value, Schedule):
                raise UserError(f"{key}.{name} cannot be a schedule. Give it one value.")
        scorer = found(**part.settings)
        scorer.attach(key, workers)
    else:
        scorer = load_function(key, spec, found, workers)
        part = scorer.part
    only_if = checked(f"{key}.only_if", options.get("only_if"), str | None)
    if only_if is not None:
        # A source of a mix may name one of its own rewards.
        sibling = earlier.get(f"{key.rpartition('.')[0]}.{only_if}", only_if)
        if sibling not in earlier.values():
            raise UserError(
                f"{key}.only_if = {only_if!r}: it must name a reward that comes before this one. "
                f"{suggest(only_if, earlier.values())}"
            )
        only_if = sibling
    sources = checked(f"{key}.sources", options.get("sources"), Strings | None)
    return Reward(label, part, scorer, _weight(key, options.get("weight", 1.0)), sources, only_if)


def _weight(key: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise UserError(
            f"{key}.weight = {value!r}: it must be a plain number, so that the reward means the "
            "same at every step. A shaping part can have a schedule."
        )
    return float(value)
