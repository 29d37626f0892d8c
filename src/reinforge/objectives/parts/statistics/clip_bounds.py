"""Statistics that give each token its own clipping range, as [episodes, tokens, 2].

Give one the label `bounds`, and `clip_to_bounds` reads it.
"""

import torch
from torch import Tensor

from reinforge.config.part_info import needs
from reinforge.objectives.frame import bounded_exp
from reinforge.objectives.ranges import Margin, Positive

__all__ = [
    "bounds_by_entropy_class",
    "bounds_by_entropy_level",
    "bounds_by_position",
    "bounds_by_probability",
    "bounds_by_second_moment",
]


def _pair(lower: Tensor, upper: Tensor) -> Tensor:
    return torch.stack([lower, upper], dim=-1)


def bounds_by_entropy_class(
    low_entropy: Tensor, *, low_entropy_margin: Margin = 0.2, high_entropy_margin: Margin = 0.5
) -> Tensor:
    """1 +- the margin of the token's class, by the statistic `low_entropy`. arXiv:2507.15778"""
    margin = torch.full(low_entropy.shape, high_entropy_margin, dtype=torch.float64)
    margin = margin.masked_fill(low_entropy != 0, low_entropy_margin)
    return _pair(1 - margin, 1 + margin)


def bounds_by_entropy_level(level: Tensor, *, low: Margin = 0.2, high: Margin = 0.2) -> Tensor:
    """1 - low (1 - min(h, 0)) and 1 + high (1 + max(h, 0)), with h the statistic `level`."""
    return _pair(1 - low * (1 - level.clamp(max=0)), 1 + high * (1 + level.clamp(min=0)))


def bounds_by_probability(
    old_logprob: Tensor, *, low: Margin = 0.16, high: Margin = 0.2, most: Positive = 10.0
) -> Tensor:
    """(1 + sqrt(max(1 - 4 low / p_old, 0))) / 2 and min((1 + sqrt(1 + 4 high / p_old)) / 2, most).

    arXiv:2509.02333
    """
    inverse = bounded_exp(-old_logprob)
    lower = (1 + (1 - 4 * low * inverse).clamp(min=0).sqrt()) / 2
    return _pair(lower, ((1 + (1 + 4 * high * inverse).sqrt()) / 2).clamp(max=most))


def bounds_by_position(
    position: Tensor, *, low: Margin = 0.025, high: Margin = 0.05, power: Margin = 0.5
) -> Tensor:
    """exp(-low t^power) and exp(high t^power), with t from 1. arXiv:2605.07331"""
    growth = (position + 1) ** power
    return _pair((-low * growth).exp(), bounded_exp(high * growth))


@needs(off_policy=True)
def bounds_by_second_moment(
    advantage: Tensor, log_ratio: Tensor, selected: Tensor, *, budget: Positive = 0.04
) -> Tensor:
    """exp(-+tau), where tau solves mean min(d^2, tau^2) = budget; no bounds if mean d^2 is less.

    d = log r, and the means are over tokens where A and d have the same sign. arXiv:2510.01161
    """
    squares = (log_ratio[selected & (advantage * log_ratio > 0)] ** 2).sort().values
    tau = torch.full_like(log_ratio, torch.inf)
    if squares.sum() > budget * len(squares):
        # If the i smallest stay whole, the others share what is left of the budget equally.
        left = budget * len(squares) - (squares.cumsum(0) - squares)
        levels = left / torch.arange(len(squares), 0, -1)
        tau.fill_(levels.max().sqrt())
    return _pair((-tau).exp(), tau.exp())
