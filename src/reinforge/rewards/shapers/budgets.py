"""Shapers that take a length budget from the group itself."""

import numpy as np

from reinforge.rewards.shapers import Share

__all__ = ["within_median_length"]


def within_median_length(
    reward: np.ndarray, outcome: np.ndarray, length: np.ndarray, *, floor: Share = 0.8
) -> np.ndarray:
    """Replaces c with c min(cos(pi length / 2b) + floor, 1), and 0 above a length of b.

    b is the median length of the group's replies with c > 0. arXiv:2606.01934
    """
    if not (right := outcome > 0).any():
        return reward
    budget = max(np.median(length[right]), 1)
    brevity = np.minimum(np.cos(np.pi * length / (2 * budget)) + floor, 1) * (length <= budget)
    return np.where(right, reward - outcome + outcome * brevity, reward)
