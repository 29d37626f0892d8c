"""The critics' losses. The agent takes the mean of what a term returns.

They are summed over members, so that each learns as it would alone.
"""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Generator, Tensor
from torch.nn import functional

from reinforge.config.settings.base import Count, Positive
from reinforge.control.replay.critics import Critic
from reinforge.control.replay.inputs import ActionDist

__all__ = ["expectile_error", "huber_error", "logsumexp_gap", "squared_error"]


def squared_error(q: Tensor, target: Tensor) -> Tensor:
    """(Q(s, a) - target)^2"""
    return (q - target).square().sum(0)


def huber_error(q: Tensor, target: Tensor, *, delta: Positive = 1.0) -> Tensor:
    """Half the squared error within `delta` of the target, and linear beyond."""
    return functional.huber_loss(q, target.expand_as(q), reduction="none", delta=delta).sum(0)


def expectile_error(
    value: Tensor, trailing_q: Tensor, *, expectile: Annotated[float, Field(gt=0, lt=1)] = 0.7
) -> Tensor:
    """|expectile - [u < 0]| * u^2, with u = min_i Q'_i(s, a) - V(s) (arXiv:2110.06169)."""
    excess = trailing_q.amin(0) - value
    return torch.where(excess < 0, 1 - expectile, expectile) * excess.square()


def logsumexp_gap(
    q: Tensor,
    critic: Critic,
    every_action: Tensor | None,
    policy: ActionDist,
    next_policy: ActionDist,
    action: Tensor,
    generator: Generator,
    *,
    samples: Count = 10,
) -> Tensor:
    """log sum_b exp Q(s, b) - Q(s, a), which lowers the values of actions that the data lacks.

    Continuous actions take `samples` each from the uniform distribution and from the policy at s
    and s', weighted by the inverse of their densities (arXiv:2006.04779, appendix F).
    """
    if every_action is not None:
        return (critic(every_action).logsumexp(1) - q).sum(0)
    uniform = action.new_empty(samples, *action.shape).uniform_(-1, 1, generator=generator)
    draws = [
        (uniform, uniform.new_full(uniform.shape[:2], -action.shape[1] * math.log(2))),
        policy.repeated(samples).drawn,
        next_policy.repeated(samples).drawn,
    ]
    actions, log_densities = (torch.cat(pieces) for pieces in zip(*draws, strict=True))
    return ((critic(actions) - log_densities).logsumexp(1) - q).sum(0)
