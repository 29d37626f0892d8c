"""Credit that treats a turn as one action. These see the whole batch, without gradients."""

import math

import torch
from torch import Tensor

from reinforge.objectives.math import masked
from reinforge.objectives.math.groups import Groups, per_spread, spread
from reinforge.objectives.math.turns import Turns
from reinforge.objectives.ranges import Positive, Share

__all__ = ["leave_one_out_by_turn", "share_by_turn_return", "share_by_turn_reward", "whiten_turns"]


def whiten_turns(advantage: Tensor, turns: Turns) -> Tensor:
    """(A - mean) / (std + 1e-6), over the batch's turns, each counted once. arXiv:2604.18401"""
    each = turns.mean(advantage)
    return per_spread(advantage - masked.mean(each, turns.start), spread(each[turns.start]))


def leave_one_out_by_turn(advantage: Tensor, turns: Turns, group: Groups) -> Tensor:
    """A - its mean in the turn of that number, over the group's other episodes that have one."""
    by_turn, reached = turns.table(turns.mean(advantage) * turns.start), turns.table(turns.start)
    others = (group.sum(by_turn) - by_turn) / (group.sum(reached) - reached).clamp(min=1)
    return advantage - turns.at_tokens(others)


def share_by_turn_return(
    advantage: Tensor,
    reward: Tensor,
    turn_reward: Tensor,
    token_reward: Tensor,
    turns: Turns,
    *,
    discount: Share = 0.8,
) -> Tensor:
    """A c / (the mean of c over the episode's tokens with c > 0), where c is the turn's discounted
    return, and at least 0. arXiv:2509.19736
    """
    returns = turns.to_go(turns.rewards(reward, turn_reward, token_reward), discount)
    return _shared(advantage, returns)


def share_by_turn_reward(
    advantage: Tensor,
    reward: Tensor,
    turn_reward: Tensor,
    token_reward: Tensor,
    turns: Turns,
    *,
    curvature: Positive = 2.0,
) -> Tensor:
    """A c / (the mean of c over the episode's tokens), c = 1/2 + (1 - e^(-k r)) / (2 - 2 e^-k).

    r is the turn's reward, clipped to [0, 1], and k the `curvature`. arXiv:2509.19736
    """
    earned = turns.rewards(reward, turn_reward, token_reward).clamp(0, 1)
    mapped = torch.expm1(-curvature * earned) / math.expm1(-curvature)
    return _shared(advantage, turns.mask * (1 + mapped) / 2)


def _shared(advantage: Tensor, share: Tensor) -> Tensor:
    counted = share > 1e-9  # less is rounding
    return torch.where(counted, advantage * share / masked.row_mean(share, counted), 0.0)
