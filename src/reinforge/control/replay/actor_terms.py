"""The policy's losses. The agent takes the mean of what a term returns."""

from typing import Literal

import torch
from torch import Tensor

from reinforge.config.settings.base import Count, Positive
from reinforge.control.replay.critics import Critic
from reinforge.control.replay.inputs import ActionDist

__all__ = [
    "action_distance",
    "advantage_weighted_likelihood",
    "critic_weighted_likelihood",
    "likelihood",
    "soft_value_gain",
    "value_gain",
]

Over = Literal["min", "mean", "first"]


def _valued(critic: Critic, action: Tensor, over: Over) -> Tensor:
    if over == "first":
        return critic(action, slice(1))[0]
    return critic(action).amin(0) if over == "min" else critic(action).mean(0)


def soft_value_gain(
    policy: ActionDist, critic: Critic, temperature: Tensor, *, over: Over = "min"
) -> Tensor:
    """temperature * log pi(b | s) - Q(s, b), with b sampled. `over` combines the critics."""
    action, log_prob = policy.drawn
    return temperature * log_prob - _valued(critic, action, over)


def value_gain(
    policy: ActionDist, critic: Critic, *, over: Over = "first", normalize: bool = False
) -> Tensor:
    """-Q(s, pi(s)). With `normalize`, divided by the minibatch's mean |Q|, held constant."""
    value = _valued(critic, policy.mode, over)
    return -value / value.detach().abs().mean().clamp(min=1e-8) if normalize else -value


def action_distance(
    policy: ActionDist, action: Tensor, *, reduce: Literal["mean", "sum"] = "mean"
) -> Tensor:
    """(pi(s) - a)^2, reduced over the action's elements by `reduce`."""
    squares = (policy.mode - action).square()
    return squares.mean(-1) if reduce == "mean" else squares.sum(-1)


def likelihood(policy: ActionDist, action: Tensor) -> Tensor:
    """-log pi(a | s)"""
    return -policy.log_prob(action)


def advantage_weighted_likelihood(
    policy: ActionDist,
    action: Tensor,
    trailing_q: Tensor,
    value: Tensor,
    *,
    beta: Positive = 3.0,
    most: Positive = 100.0,
) -> Tensor:
    """-min(exp(beta * A), most) * log pi(a | s), with A = min_i Q'_i(s, a) - V(s)."""
    advantage = trailing_q.amin(0) - value.detach()
    return -(beta * advantage).exp().clamp(max=most) * policy.log_prob(action)


def critic_weighted_likelihood(
    policy: ActionDist,
    action: Tensor,
    critic: Critic,
    *,
    form: Literal["exp", "binary"] = "exp",
    baseline: Literal["mean", "max"] = "mean",
    samples: Count = 4,
    beta: Positive = 1.0,
    most: Positive = 20.0,
) -> Tensor:
    """-f * log pi(a | s), with f = min(exp(A / beta), most), or [A > 0] in the binary form.

    A is Q(s, a) less the mean or the best of Q over draws from the policy (arXiv:2006.15134).
    """
    with torch.no_grad():
        values = critic(torch.cat([action[None], policy.repeated(samples).sample()])).amin(0)
        advantage = values[0] - (values[1:].mean(0) if baseline == "mean" else values[1:].amax(0))
        weight = (advantage / beta).exp().clamp(max=most) if form == "exp" else advantage > 0
    return -(weight * policy.log_prob(action))
