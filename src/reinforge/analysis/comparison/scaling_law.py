"""The sigmoid of score against compute, from ScaleRL. arXiv:2510.13786

score(x) = start + (ceiling - start) / (1 + (midpoint / x) ** steepness)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reinforge.analysis.statistics import Estimate, t_quantile

_FEWEST_POINTS = 8
_WIDEST = 0.25  # the ceiling's margin of error, as a share of the gain that it promises
_LOG_LIMIT = 12.0  # keeps the midpoint finite where the data never bend

Curve = tuple[Sequence[float], Sequence[float]]  # one run's compute and scores


@dataclass(frozen=True)
class Fit:
    """The parameters, or else why there are none."""

    start: Estimate | None = None
    ceiling: Estimate | None = None
    midpoint: Estimate | None = None  # the compute at which half the gain is made
    steepness: Estimate | None = None
    declined: str | None = None

    def as_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"declined": self.declined}
        for name, estimate in vars(self).items():
            if isinstance(estimate, Estimate):
                found |= estimate.as_json(name)
        return found


def fit_sigmoid(runs: Sequence[Curve]) -> Fit:
    """Least squares over all runs' points.

    Each interval is the wider of two: one from the residuals, and one from leaving out a run at a
    time, which sees that a run's points are not independent.
    """
    if (points := min(len(set(x)) for x, _ in runs)) < _FEWEST_POINTS:
        return Fit(
            declined=f"a fit needs {_FEWEST_POINTS} evaluations in each run, and one has {points}"
        )
    reach = max(max(x) for x, _ in runs)
    curves = [np.array([np.divide(x, reach), y]) for x, y in runs]
    x, y = pooled = np.concatenate(curves, axis=1)
    guesses = ([y[x.argmin()], y[x.argmax()], log_midpoint, 0.5] for log_midpoint in (-3, -1, 1))
    best = min((_least_squares(pooled, guess) for guess in guesses), key=lambda fit: fit.cost)
    if np.linalg.matrix_rank(best.jac) < len(best.x):
        return Fit(declined="the scores do not trace a curve")
    freedom = len(x) - len(best.x)
    inverse = np.linalg.pinv(best.jac, rcond=0)
    margins = t_quantile(freedom) * np.sqrt(2 * best.cost / freedom * (inverse**2).sum(axis=1))
    if (count := len(curves)) > 1:
        without = (np.concatenate(curves[:i] + curves[i + 1 :], axis=1) for i in range(count))
        spread = np.std([_least_squares(rest, best.x).x for rest in without], axis=0)
        margins = np.maximum(margins, t_quantile(count - 1) * math.sqrt(count - 1) * spread)
    start, ceiling, log_midpoint, _ = best.x
    if ceiling <= start:
        return Fit(declined="the score does not rise")
    if log_midpoint + margins[2] > 0 or margins[1] > _WIDEST * (ceiling - start):
        return Fit(declined="the data do not fix the ceiling; train for longer or add seeds")
    rows = best.x[:, None] + margins[:, None] * [0, -1, 1]
    rows[2:] = np.exp(np.minimum(rows[2:], _LOG_LIMIT)) * [[reach], [1]]
    return Fit(*(Estimate(*row) for row in rows.tolist()))  # type: ignore[arg-type]


def _least_squares(points: np.ndarray, guess: Sequence[float]) -> Any:
    from scipy.optimize import least_squares  # slow to import
    from scipy.special import expit

    x, y = points
    log_x = np.log(np.where(x > 0, x, 1))

    def residuals(parameters: np.ndarray) -> np.ndarray:
        start, ceiling, log_midpoint, log_steepness = parameters
        share = np.where(x > 0, expit(np.exp(log_steepness) * (log_x - log_midpoint)), 0)
        return start + (ceiling - start) * share - y

    limits = np.array([np.inf, np.inf, _LOG_LIMIT, 4])
    return least_squares(residuals, guess, bounds=(-limits, limits), x_scale="jac")
