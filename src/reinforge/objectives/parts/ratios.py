"""Importance ratios. These see whole episodes, with gradients.

A ratio made of several tokens is held fixed, and carries the gradient of its own token alone, as
in sg(s) p / sg(p). Summed over a reply that gives the gradient of s itself, up to the aggregate,
and it stays right when tokens have different advantages.
"""

import torch
from torch import Tensor

from reinforge.config.part_info import needs
from reinforge.objectives.frame import bounded_exp
from reinforge.objectives.math import masked
from reinforge.objectives.math.turns import Turns
from reinforge.objectives.ranges import Positive

__all__ = [
    "gated_ratio",
    "min_prefix_ratio",
    "prefix_ratio",
    "sampler_ratio",
    "sequence_mean_ratio",
    "sequence_ratio",
    "token_ratio",
    "turn_mean_ratio",
]


def _through_own_token(log_weight: Tensor, log_ratio: Tensor) -> Tensor:
    return bounded_exp(log_weight.detach()) * (log_ratio - log_ratio.detach()).exp()


@needs(tokenwise=True)
def token_ratio(log_ratio: Tensor) -> Tensor:
    """r = p / p_old: each token's probability now, over that at the start of the step."""
    return log_ratio.exp()


@needs(tokenwise=True)
def sampler_ratio(logprob: Tensor, sampler_logprob: Tensor, sampled: Tensor) -> Tensor:
    """p / the probability with which the sampler drew the token. For a given token, p / sg(p)."""
    return bounded_exp(logprob - sampler_logprob.where(sampled, logprob.detach()))


@needs(off_policy=True)
def sequence_mean_ratio(log_ratio: Tensor, mask: Tensor) -> Tensor:
    """The geometric mean of the reply's token ratios. arXiv:2507.18071"""
    return _through_own_token(masked.row_mean(log_ratio, mask), log_ratio)


@needs(off_policy=True)
def turn_mean_ratio(log_ratio: Tensor, turns: Turns) -> Tensor:
    """The geometric mean of the turn's token ratios. arXiv:2604.18401"""
    return _through_own_token(turns.mean(log_ratio), log_ratio)


@needs(off_policy=True)
def sequence_ratio(log_ratio: Tensor, mask: Tensor) -> Tensor:
    """The product of the reply's token ratios: the exact importance weight."""
    return _through_own_token(masked.row_sum(log_ratio, mask), log_ratio)


@needs(off_policy=True)
def prefix_ratio(log_ratio: Tensor) -> Tensor:
    """The product of the token ratios up to this token, at most e^10. arXiv:2605.07331"""
    return _through_own_token(log_ratio.cumsum(1).clamp(max=10), log_ratio)


@needs(off_policy=True)
def min_prefix_ratio(log_ratio: Tensor) -> Tensor:
    """r x the least ratio of the earlier tokens, which is 1 at the first. arXiv:2601.22718"""
    least = torch.nn.functional.pad(log_ratio.cummin(1).values[:, :-1], (1, 0))
    return _through_own_token(least + log_ratio, log_ratio)


@needs(off_policy=True)
def gated_ratio(
    log_ratio: Tensor,
    mask: Tensor,
    length: Tensor,
    *,
    up: Positive = 0.2,
    down: Positive = 0.15,
    residual: Positive = 0.04,
) -> Tensor:
    """exp(gate(S+, up) - gate(S-, down)) x exp(clip(d - l S_same) - clip(-l S_other)).

    d = log r and l = sign d; S+ and S- are the reply's means of max(d, 0) and max(-d, 0); the
    clips are at +-`residual`. gate(S, B) is S up to B, and falls to 0 at (1 + 1/T) B. The gradient
    flows through S+ and S-. With nothing gated or clipped, this is r. arXiv:2603.08239
    """
    rises = log_ratio >= 0  # one side takes 0, so that the gradient on-policy is that of r
    above, below = (masked.row_mean(x, mask) for x in (log_ratio * rises, -log_ratio * ~rises))

    def gate(size: Tensor, budget: float) -> Tensor:
        falling = ((length + 1) * budget - length * size).clamp(min=0)
        return torch.where(size <= budget, size, falling)

    same, other = torch.where(rises, above, -below), torch.where(rises, -below, above)
    fiber = (log_ratio - same).clamp(-residual, residual) - other.clamp(-residual, residual)
    return (gate(above, up) - gate(below, down) + fiber).exp()
