"""Learning curves and performance profiles of methods, with bands."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reinforge.analysis import statistics
from reinforge.analysis.comparison.run_scores import RunScore
from reinforge.analysis.statistics import Estimate, Scores

_POINTS = 50
_RESAMPLES = 2000


@dataclass(frozen=True)
class Band:
    x: list[float]
    y: list[float]
    low: list[float] | None
    high: list[float] | None


def score_at(run: RunScore, axis: str, spent: float | np.ndarray) -> np.ndarray:
    """The run's score when it had spent so much, on a straight line between its evaluations."""
    return np.asarray(np.interp(spent, run.spent[axis], run.history))


def learning_curve(tasks: Sequence[Sequence[RunScore]], axis: str, few_seeds: bool) -> Band:
    """One method, as far as all its runs went: the mean with few seeds, and otherwise the IQM."""
    spent = [run.spent[axis] for runs in tasks for run in runs]
    start, end = max(row[0] for row in spent), min(row[-1] for row in spent)
    x = np.unique(np.concatenate(spent))
    x = x[(start <= x) & (x <= end)]
    if len(x) > _POINTS:
        x = np.linspace(start, end, _POINTS)
    if not len(x):
        return Band([], [], None, None)
    scores = [np.stack([score_at(run, axis, x) for run in runs], axis=-1) for runs in tasks]
    if few_seeds:
        return _band(x, [statistics.t_interval(point) for point in zip(*scores, strict=True)])
    return _band(x, statistics.bootstrap(statistics.iqm, scores, resamples=_RESAMPLES))


def profile(scores: Scores, thresholds: np.ndarray) -> Band:
    def shares(drawn: Scores) -> np.ndarray:
        return statistics.share_above(drawn, thresholds)

    if 1 < statistics.fewest_runs(scores) < statistics.ENOUGH_SEEDS:
        points = [statistics.share_interval(float(share), scores) for share in shares(scores)]
        return _band(thresholds, points)
    return _band(thresholds, statistics.bootstrap(shares, scores, resamples=_RESAMPLES))


def thresholds_for(scores: Sequence[float]) -> np.ndarray:
    """From just below the lowest score, which every run is above, to the highest."""
    low, high = min(scores), max(scores)
    return np.linspace(low - ((high - low) or 1) / _POINTS, high, _POINTS + 2)


def _band(x: np.ndarray, points: Sequence[Estimate]) -> Band:
    ends = [point.interval for point in points if point.interval]
    low, high = ([end[side] for end in ends] or None for side in (0, 1))
    return Band(x.astype(float).tolist(), [point.value for point in points], low, high)
