"""Shapers of the rewards on single tokens."""

from collections.abc import Sequence

import numpy as np

from reinforge.config.settings.base import Count
from reinforge.core.records import Episode
from reinforge.rewards.shapers import Weight, warn_once

__all__ = ["clip_and_delta", "repetition_penalty"]


def repetition_penalty(
    token_reward: list[np.ndarray],
    episodes: Sequence[Episode],
    *,
    ngram: Count = 40,
    penalty: Weight = 0.05,
) -> list[np.ndarray]:
    """-penalty on each token of an n-gram that the reply has already written. arXiv:2502.03373"""
    for rewards, episode in zip(token_reward, episodes, strict=True):
        ids = tuple(token for turn in episode.turns for token in turn.ids)
        seen, repeated = set(), np.zeros(len(ids), dtype=bool)
        for start in range(len(ids) - ngram + 1):
            if (gram := ids[start : start + ngram]) in seen:
                repeated[start : start + ngram] = True
            seen.add(gram)
        rewards -= penalty * repeated
    return token_reward


def clip_and_delta(
    token_reward: list[np.ndarray],
    placed: list[np.ndarray],
    *,
    threshold: float | None = None,
    weight: Weight = 1.0,
) -> list[np.ndarray]:
    """Bounds what steps can earn, so that adding steps does not pay. arXiv:2410.15115

    With q_k = min(score of step k - threshold, 0), step k of K gets weight * (q_k - q_{k+1}); step
    K - 1 gets weight * q_{K-1}, and step K nothing. The default threshold is the group's mean.
    """
    scores = [rewards[mask] for rewards, mask in zip(token_reward, placed, strict=True)]
    if not any(map(len, scores)):
        warn_once(
            "clip_and_delta met a group with no scores on its steps, and left it as it was. Such "
            "scores come from reward_model with `steps` set, or from a reward that places them."
        )
        return token_reward
    level = np.concatenate(scores).mean() if threshold is None else threshold
    for rewards, mask, steps in zip(token_reward, placed, scores, strict=True):
        clipped = np.minimum(steps - level, 0)
        clipped[-1:] = 0
        rewards[mask] = weight * (clipped - np.append(clipped[1:], 0)[: len(clipped)])
    return token_reward
