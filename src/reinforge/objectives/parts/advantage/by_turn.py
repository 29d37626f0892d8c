"""Advantages from what each turn earned. These see the whole batch, without gradients."""

from torch import Tensor

from reinforge.objectives.math import masked
from reinforge.objectives.math.groups import Groups
from reinforge.objectives.math.turns import Turns
from reinforge.objectives.parts.advantage.by_group import group_standardized
from reinforge.objectives.ranges import Share

__all__ = ["discounted_standardized", "gated_standardized", "token_returns", "turn_returns"]


def turn_returns(
    reward: Tensor,
    turn_reward: Tensor,
    token_reward: Tensor,
    turns: Turns,
    *,
    discount: Share = 1.0,
) -> Tensor:
    """A = this turn's reward + `discount` x the next turn's A, with no baseline."""
    return turns.to_go(turns.rewards(reward, turn_reward, token_reward), discount)


def token_returns(
    reward: Tensor,
    turn_reward: Tensor,
    token_reward: Tensor,
    turns: Turns,
    *,
    discount: Share = 1.0,
) -> Tensor:
    """The rewards to come, discounted once for each token of the policy's, with no baseline.

    A turn's reward arrives with its last token.
    """
    at_ends = turns.end * turns.rewards(reward, turn_reward, 0 * token_reward)
    return masked.to_go(at_ends + token_reward, discount)


def discounted_standardized(
    reward: Tensor,
    turn_reward: Tensor,
    token_reward: Tensor,
    turns: Turns,
    group: Groups,
    *,
    discount: Share = 0.8,
    per_turn: bool = False,
) -> Tensor:
    """The sum of discount^k x turn k's reward, standardised in the group. `per_turn` first divides
    it by the number of turns. arXiv:2509.19736
    """
    score = turn_returns(reward, turn_reward, token_reward, turns, discount=discount)[:, :1]
    return group_standardized(score / turns.count if per_turn else score, group)


def gated_standardized(
    reward: Tensor,
    turn_reward: Tensor,
    token_reward: Tensor,
    turns: Turns,
    group: Groups,
    *,
    threshold: float = 0.5,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The outcome, plus the earlier turns' rewards where it reaches `threshold`, standardised in
    the group. The outcome is all that the last turn earned. arXiv:2508.10548
    """
    earned = turns.rewards(reward, turn_reward, token_reward)
    outcome = turns.total(earned * turns.is_last)
    is_open = outcome >= threshold - 1e-9  # the outcome is found by subtraction
    score = turns.total(earned).where(is_open, outcome)
    return group_standardized(score, group), {"gate_open": is_open}
