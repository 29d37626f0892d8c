"""Losses that make a reply's probability proportional to a function of its reward.

Each is one value for the whole reply, and reads a head on the prompt, which learns the normaliser.
"""

from torch import Tensor

from reinforge.objectives.frame import bounded_exp
from reinforge.objectives.math import masked
from reinforge.objectives.ranges import Margin, Positive

__all__ = ["anchored_balance", "trajectory_balance"]


def trajectory_balance(
    log_z: Tensor,
    logprob: Tensor,
    ref_logprob: Tensor,
    log_ratio: Tensor,
    advantage: Tensor,
    mask: Tensor,
    *,
    beta: Positive = 15.0,
    margin: Margin = 0.2,
) -> Tensor:
    """w (log Z + the reply's mean of (log p - log p_ref - beta A))^2.

    w is the product of the reply's ratios, clipped at 1 +- `margin` and held fixed.
    arXiv:2509.15207
    """
    weight = bounded_exp(masked.row_sum(log_ratio, mask)).clamp(1 - margin, 1 + margin).detach()
    return weight * (log_z + masked.row_mean(logprob - ref_logprob - beta * advantage, mask)) ** 2


def anchored_balance(
    expected_reward: Tensor,
    logprob: Tensor,
    sampler_logprob: Tensor,
    sampled: Tensor,
    reward: Tensor,
    *,
    beta: Positive = 0.05,
) -> Tensor:
    """(log Z + the reply's sum of log(p / p_sampler) - R / beta)^2, times beta / 2.

    The head gives beta log Z, which tends to the task's mean reward. arXiv:2602.12642
    """
    drift = masked.row_sum(logprob - sampler_logprob, sampled)
    return (expected_reward + beta * drift - reward) ** 2 / (2 * beta)
