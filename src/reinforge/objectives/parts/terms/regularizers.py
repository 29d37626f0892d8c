"""Further losses at each token, to be minimised. These see whole episodes, with gradients."""

from typing import Literal

import torch
from torch import Tensor

from reinforge.config.part_info import needs
from reinforge.objectives.frame import MAX_LOG_RATIO, bounded
from reinforge.objectives.math import masked
from reinforge.objectives.ranges import Margin, Positive, Share

__all__ = [
    "absolute_drift",
    "entropy_bonus",
    "hinged_drift",
    "kl",
    "kl_to_flattened_reference",
    "kl_to_old",
    "kl_to_proxy",
    "random_policy_bellman",
    "shifted_bellman",
]

Direction = Literal["reverse", "forward"]


def _k3(log_u: Tensor) -> Tensor:
    log_u = log_u.clamp(max=MAX_LOG_RATIO)
    return log_u.exp() - 1 - log_u


def kl(
    logprob: Tensor,
    ref_logprob: Tensor,
    log_ratio: Tensor,
    *,
    estimator: Literal["k1", "k2", "k3"] = "k3",
    direction: Direction = "reverse",
    weighted: bool = False,
) -> Tensor:
    """A penalty for moving away from the reference model. arXiv:2512.21852

    With u = p_ref / p, the estimators of the reverse KL(p || p_ref) are k1 = -log u, k2 = (log u)^2
    / 2 and k3 = u - 1 - log u. The forward KL is u times the same at 1 / u. `weighted` multiplies
    by p / p_old, which gives k1 and k3 the KL's true gradient at each position.
    """
    log_u = ref_logprob - logprob
    x = log_u if direction == "reverse" else -bounded(log_u)
    value = _k3(x) if estimator == "k3" else -x if estimator == "k1" else x**2 / 2
    if direction == "forward":
        value = (-x).exp() * value
    return value * log_ratio.exp() if weighted else value


def kl_to_old(
    log_ratio: Tensor, *, direction: Direction = "reverse", normalized: bool = False
) -> Tensor:
    """The KL from the old policy, with r = p / p_old: r log r in reverse, and -log r forward.
    Unless `normalized`, these add 1 - r and r - 1. arXiv:2505.17508
    """
    ratio = log_ratio.exp()
    if direction == "reverse":
        return ratio * log_ratio + (0 if normalized else 1 - ratio)
    return -log_ratio + (0 if normalized else ratio - 1)


def kl_to_flattened_reference(
    logprob: Tensor, ref_logprob: Tensor, ref_flattened: Tensor, raw_reward: Tensor
) -> Tensor:
    """v log v - v + 1, with v = q / p: the forward KL from q.

    q is the reference at a reward of 1 or more, and its `flattened` signal at 0 or less; between
    them log q is interpolated. arXiv:2510.03865
    """
    log_v = bounded(torch.lerp(ref_flattened, ref_logprob, raw_reward.clamp(0, 1)) - logprob)
    return log_v.exp() * (log_v - 1) + 1


def kl_to_proxy(logprob: Tensor, old_proxy: Tensor) -> Tensor:
    """v - 1 - log v, with v = q / p and q the old policy's `proxy` signal. arXiv:2510.03222"""
    return _k3(old_proxy - logprob)


@needs(off_policy=True)
def absolute_drift(log_ratio: Tensor) -> Tensor:
    """|log(p / p_old)|: a penalty for moving away from the old policy. arXiv:2505.22617"""
    return log_ratio.abs()


@needs(off_policy=True)
def hinged_drift(log_ratio: Tensor, *, margin: Margin = 0.01) -> Tensor:
    """f(d) - f(clip(d, -margin, margin)), with d = log r and f(d) = e^d - d - 1.

    arXiv:2604.16972
    """
    return _k3(log_ratio) - _k3(log_ratio.clamp(-margin, margin))


def entropy_bonus(entropy: Tensor) -> Tensor:
    """-H: minimising it raises the entropy H of the policy's next-token distribution."""
    return -entropy


def random_policy_bellman(
    advantage: Tensor,
    log_ratio: Tensor,
    mean_logprob: Tensor,
    old_mean_logprob: Tensor,
    mask: Tensor,
    *,
    beta: Positive = 1.0,
) -> Tensor:
    """(beta log r - sg(A + next))^2.

    next is beta x the vocabulary's mean of log p - log p_old at the next token, and 0 at the end.
    arXiv:2509.24981
    """
    values = beta * (mean_logprob - old_mean_logprob).detach() * mask
    return (beta * log_ratio - advantage - masked.following(values)) ** 2


def shifted_bellman(
    reward: Tensor,
    logprob: Tensor,
    ref_logprob: Tensor,
    log_normalizer: Tensor,
    ref_log_normalizer: Tensor,
    position: Tensor,
    length: Tensor,
    mask: Tensor,
    *,
    beta: Positive = 0.1,
    discount: Share = 1.0,
) -> Tensor:
    """(sum over k >= t of discount^(k - t) (R_k - beta log(p / p_ref)_k) - beta (Z - Z_ref))^2.

    R_k is the reward at the last token, and Z the log-normaliser. arXiv:2505.11081
    """
    rewards = reward * (position == length - 1) - beta * (logprob - ref_logprob) * mask
    return (masked.to_go(rewards, discount) - beta * (log_normalizer - ref_log_normalizer)) ** 2
