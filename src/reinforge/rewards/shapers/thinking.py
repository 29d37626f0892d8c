"""Shapers that read whether a reply thought, and how sure it was."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from reinforge.config.parts import Result
from reinforge.core.records import Episode
from reinforge.rewards.shapers import Share, Weight

__all__ = ["confidence_weighted", "think_or_not"]


def think_or_not(
    reward: np.ndarray,
    outcome: np.ndarray,
    episodes: Sequence[Episode],
    batch: Sequence[Episode],
    *,
    target: Share = 0.5,
    slope: Weight = 2.0,
) -> Result:
    """Replaces c with c if it thought, else 3c - 1; less a push back to `target`. arXiv:2505.10832

    The push is clip(slope * (the batch's share in the reply's mode - that mode's target), 0, 1).
    """
    thought = np.array([_thought(episode) for episode in episodes])
    share = fmean(map(_thought, batch))
    excess = np.where(thought, share - target, target - share)
    value = np.where(thought, outcome, 3 * outcome - 1) - np.clip(slope * excess, 0, 1)
    return Result(reward - outcome + value, {"thinking": share})


def confidence_weighted(
    reward: np.ndarray, outcome: np.ndarray, episodes: Sequence[Episode], *, clip: Share = 0.2
) -> Result:
    """Replaces c with (2c - 1) max(s, 1 - clip), s = exp(mean log-probability). arXiv:2509.17730"""
    confidence = np.array([_confidence(episode) for episode in episodes])
    value = (2 * outcome - 1) * np.maximum(confidence, 1 - clip)
    return Result(reward - outcome + value, {"confidence": confidence.mean()})


def _thought(episode: Episode) -> bool:
    return bool(episode.reasoning.strip(" \t\n.\u2026"))  # an ellipsis is no thought


def _confidence(episode: Episode) -> float:
    logprobs = [value for turn in episode.turns if turn.draw for value in turn.draw.logprobs]
    return float(np.exp(fmean(logprobs))) if logprobs else 1.0
