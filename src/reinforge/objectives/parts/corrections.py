"""Factors for tokens that the learner did not draw, as by the mismatch w = p_drawn / p_sampler.

p_drawn is the learner's under the weights that drew the token, so w holds no staleness.
These see whole episodes, and are held fixed.
"""

from typing import Literal

import torch
from torch import Tensor

from reinforge.config.parts import Result
from reinforge.objectives.frame import bounded_exp
from reinforge.objectives.math import masked
from reinforge.objectives.ranges import Margin, Positive, Share

__all__ = ["masked_mismatch", "mixture_weight", "truncated_mismatch"]

Level = Literal["token", "sequence", "geometric"]


def _mismatch(
    drawn_logprob: Tensor, sampler_logprob: Tensor, sampled: Tensor, level: Level
) -> Tensor:
    log_weight = (drawn_logprob - sampler_logprob) * sampled
    if level != "token":
        reduce = masked.row_sum if level == "sequence" else masked.row_mean
        log_weight = reduce(log_weight, sampled)
    return bounded_exp(log_weight)


def truncated_mismatch(
    drawn_logprob: Tensor,
    sampler_logprob: Tensor,
    sampled: Tensor,
    *,
    most: Positive = 2.0,
    level: Level = "token",
) -> Result:
    """min(w, most), where w is the learner's probability of a token over the sampler's.

    By `level`, w is the token's own, or the product or the geometric mean over the reply.
    """
    weight = _mismatch(drawn_logprob, sampler_logprob, sampled, level)
    return Result(weight.clamp(max=most), {"corrected": weight > most})


def masked_mismatch(
    drawn_logprob: Tensor,
    sampler_logprob: Tensor,
    sampled: Tensor,
    *,
    least: Margin = 0.5,
    most: Positive = 2.0,
    level: Level = "token",
) -> Result:
    """w where least <= w <= most, and else 0. w is the learner's probability over the sampler's: by
    `level`, the token's, or the reply's product or geometric mean. arXiv:2510.18855
    """
    weight = _mismatch(drawn_logprob, sampler_logprob, sampled, level)
    inside = (weight >= least) & (weight <= most)
    return Result(weight * inside, {"corrected": ~inside})


def mixture_weight(
    logprob: Tensor,
    old_logprob: Tensor,
    sampled: Tensor,
    *,
    uniform: Share = 1e-5,
    focus: Margin = 0.5,
) -> Tensor:
    """At a demonstration's tokens, 2 p_old / (q + p_old) x (1 - p)^focus, and elsewhere 1.

    A demonstration was not sampled, so q = (p_old + uniform) / 2 is an estimate. arXiv:2508.00222
    """
    old = old_logprob.exp()
    mixture = (old + uniform) / 2 + old
    weight = 2 * old / mixture.clamp(min=1e-300) * (1 - logprob.exp()).clamp(min=0) ** focus
    return torch.where(sampled, 1.0, weight)
