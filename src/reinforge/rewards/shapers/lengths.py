"""Shapers that read how long a reply is."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from reinforge.core.records import Episode
from reinforge.rewards.shapers import Share, Weight

__all__ = ["cosine_length", "inverse_length_penalty", "length_in_group", "overlong_penalty"]


def overlong_penalty(
    reward: np.ndarray,
    episodes: Sequence[Episode],
    max_tokens: int,
    *,
    buffer: Annotated[float, Field(gt=0, le=1)] = 0.2,
    weight: Weight = 1.0,
) -> np.ndarray:
    """reward - weight * clip((length - (max_tokens - B)) / B, 0, 1), where B = buffer * max_tokens.

    DAPO's soft overlong punishment, arXiv:2503.14476. Of several turns, the one that came
    nearest to its own limit counts.
    """
    length = np.array([_nearest_to_limit(episode, max_tokens) for episode in episodes])
    span = buffer * max_tokens
    return reward - weight * np.clip((length - (max_tokens - span)) / span, 0, 1)


def cosine_length(
    reward: np.ndarray,
    outcome: np.ndarray,
    length: np.ndarray,
    truncated: np.ndarray,
    max_tokens: int,
    *,
    right: tuple[float, float] = (2.0, 1.0),
    wrong: tuple[float, float] = (-10.0, 0.0),
    cut_off: float = -10.0,
) -> np.ndarray:
    """Replaces c with long + (short - long) (1 + cos(pi length / max_tokens)) / 2. arXiv:2502.03373

    (short, long) is `right` or `wrong`, and a reply that the limit cut off gets `cut_off`.
    """
    shortness = (1 + np.cos(np.pi * np.minimum(length / max_tokens, 1))) / 2
    if_right, if_wrong = (long + (short - long) * shortness for short, long in (right, wrong))
    scaled = outcome * if_right + (1 - outcome) * if_wrong
    return reward - outcome + np.where(truncated, cut_off, scaled)


def inverse_length_penalty(
    reward: np.ndarray,
    length: np.ndarray,
    max_tokens: int,
    *,
    share: Share = 0.2,
    scale: Weight = 0.125,
) -> np.ndarray:
    """(1 - share) reward - share * scale * max_tokens / length. arXiv:2502.06773"""
    return (1 - share) * reward - share * scale * max_tokens / np.maximum(length, 1)


def length_in_group(
    reward: np.ndarray,
    outcome: np.ndarray,
    length: np.ndarray,
    *,
    right: Weight = 0.05,
    wrong: Weight = 0.05,
) -> np.ndarray:
    """reward + exp(-right z) - 1 if right, else reward + 1 - exp(-wrong z). arXiv:2505.10832

    z is the length, standardised among the group's right or its wrong replies.
    """
    for kind, sign, rate in ((outcome >= 1, 1, right), (outcome < 1, -1, wrong)):
        if kind.sum() > 1:
            z = (length[kind] - length[kind].mean()) / max(length[kind].std(ddof=1), 1e-6)
            reward[kind] += sign * np.expm1(-rate * z)
    return reward


def _nearest_to_limit(episode: Episode, max_tokens: int) -> float:
    """The length that is as near to `max_tokens` as any of the turns came to its own limit."""
    turns = episode.turns if episode.exchanges else ()
    shares = (len(turn.ids) / turn.draw.sampling.max_tokens for turn in turns if turn.draw)
    return max(episode.whole_length, max(shares, default=0) * max_tokens)
