"""Which method is better than which, if the runs can tell."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reinforge.analysis import statistics
from reinforge.analysis.statistics import ENOUGH_SEEDS, LEVEL, Estimate, Scores


@dataclass(frozen=True)
class Pair:
    first: str
    second: str
    difference: Estimate  # first less second; its interval holds for all pairs at once
    improvement: Estimate  # the probability that a run of the first beats one of the second

    @property
    def better(self) -> str | None:
        return {1: self.first, -1: self.second}.get(self.difference.sign)

    def as_json(self) -> dict[str, Any]:
        names = {"first": self.first, "second": self.second, "better": self.better}
        chance = self.improvement.as_json("probability_of_improvement")
        return names | self.difference.as_json("difference") | chance


def has_few_seeds(methods: Mapping[str, Scores]) -> bool:
    return min(map(statistics.fewest_runs, methods.values())) < ENOUGH_SEEDS


def judge_pairs(methods: Mapping[str, Scores]) -> list[Pair]:
    """Every pair, in order. Bonferroni's correction keeps many pairs from yielding a chance win."""
    names = list(itertools.combinations(methods, 2))
    level, few, pairs = 1 - (1 - LEVEL) / max(len(names), 1), has_few_seeds(methods), []
    for first, second in names:
        both = methods[first], methods[second]
        if few:
            difference = statistics.t_interval(*both, level=level)
        else:
            (difference,) = statistics.bootstrap(_iqm_difference, *both, level=level)
        pairs.append(Pair(first, second, difference, statistics.improvement_interval(*both)))
    return pairs


def verdict(names: Sequence[str], pairs: Sequence[Pair]) -> str:
    """The pairs in plain sentences. `names` are in order, the highest score first."""
    if not pairs:
        return f"There is only one method, {names[0]}, so there is nothing to compare it with."
    sentences = []
    for name in names:
        if beaten := [p.second if p.first == name else p.first for p in pairs if p.better == name]:
            sentences.append(f"{name} is better than {_joined(beaten)}.")
    undecided = [pair for pair in pairs if pair.better is None]
    if not sentences:
        sentences.append(f"We cannot tell with these seeds which of {_joined(names)} is better.")
    elif undecided:
        rest = "any other pair"
        if len(undecided) == 1:
            rest = f"{undecided[0].first} and {undecided[0].second}"
        sentences.append(f"Between {rest}, we cannot tell with these seeds.")
    return " ".join(sentences)


def _iqm_difference(first: Scores, second: Scores) -> Any:
    return statistics.iqm(first) - statistics.iqm(second)


def _joined(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
