"""A reward learned from comparisons of segments, which stands in for the environment's."""

from reinforge.control.preferences.reward_learner import learned_reward
from reinforge.control.preferences.segments import Segments

__all__ = ["Segments", "learned_reward"]
