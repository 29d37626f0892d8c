"""From a reply's advantage to each token's. These see the whole batch, without gradients."""

import torch
from torch import Tensor

from reinforge.objectives.math import masked
from reinforge.objectives.math.groups import SPREAD_FLOOR, Groups, per_spread, spread
from reinforge.objectives.parts.advantage.by_group import group_standardized
from reinforge.objectives.ranges import Margin, Share

__all__ = [
    "add_token_rewards",
    "entropy_in_flat_groups",
    "favour_late_tokens",
    "favour_low_perplexity",
    "negative_only",
    "positive_only",
    "reward_to_go",
    "scale_by_probability",
    "whiten",
]


def whiten(advantage: Tensor, mask: Tensor) -> Tensor:
    """(A - mean) / (std + 1e-6), over all tokens of the batch. arXiv:2501.03262"""
    return per_spread(advantage - masked.mean(advantage, mask), spread(advantage[mask]))


def positive_only(advantage: Tensor) -> Tensor:
    """max(A, 0): train only on replies that are better than expected. arXiv:2606.16154"""
    return advantage.clamp(min=0)


def negative_only(advantage: Tensor) -> Tensor:
    """min(A, 0): train only on replies that are worse than expected. arXiv:2510.04028"""
    return advantage.clamp(max=0)


def add_token_rewards(advantage: Tensor, token_reward: Tensor, *, weight: float = 1.0) -> Tensor:
    """A + weight x this token's own reward."""
    return advantage + weight * token_reward


def reward_to_go(
    advantage: Tensor, token_reward: Tensor, *, weight: float = 1.0, discount: Share = 1.0
) -> Tensor:
    """A + weight x the discounted sum of this and later tokens' rewards."""
    return advantage + weight * masked.to_go(token_reward, discount)


def scale_by_probability(advantage: Tensor, old_logprob: Tensor, *, mix: Share = 0.3) -> Tensor:
    """(mix p_old + 1 - mix) A. arXiv:2505.12929"""
    return (mix * old_logprob.exp() + 1 - mix) * advantage


def entropy_in_flat_groups(
    advantage: Tensor,
    reward: Tensor,
    entropy: Tensor,
    mask: Tensor,
    group: Groups,
    *,
    scale: Margin = 0.1,
) -> Tensor:
    """Where a group's rewards are equal: scale H if R > 0, else -scale (the reply's max H - H).

    arXiv:2509.21880
    """
    shaped = torch.where(reward > 0, entropy, entropy - masked.row_max(entropy, mask))
    return torch.where(group.std(reward) > SPREAD_FLOOR, advantage, scale * shaped)


def favour_low_perplexity(
    advantage: Tensor, old_logprob: Tensor, mask: Tensor, group: Groups, *, strength: float = 0.01
) -> Tensor:
    """A (1 - strength z); z is the log-perplexity, standardised in the group. arXiv:2508.02260"""
    log_perplexity = -masked.row_mean(old_logprob, mask)
    z = group_standardized(log_perplexity, group)
    return advantage * (1 - strength * z)


def favour_late_tokens(
    advantage: Tensor, position: Tensor, length: Tensor, *, bonus: float = 0.1, slope: float = 15.0
) -> Tensor:
    """A + sign(A) bonus sigmoid(slope (t / T - 1/2)), with t from 1. arXiv:2508.02260"""
    late = torch.sigmoid(slope * ((position + 1) / length - 0.5))
    return advantage + advantage.sign() * bonus * late
