"""Which of a tree's tokens to train on."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from reinforge.core.records import Episode, Role, Segment
from reinforge.objectives.ranges import PositiveShare


def each_segment_once(episodes: Sequence[Episode], mask: Tensor) -> Tensor:
    """A shared segment counts in the first trained episode that holds it, and in no other."""
    kept, seen = torch.zeros_like(mask), set[Segment]()
    for row, episode in enumerate(episodes):
        start = 0
        for turn in episode.turns if episode.role is not Role.BASELINE else ():
            kept[row, start : start + len(turn.ids)] = turn not in seen
            seen.add(turn)
            start += len(turn.ids)
    return kept


def unsure_tokens(sampler_logprob: Tensor, *, below: PositiveShare = 0.9) -> Tensor:
    """The tokens that were drawn with p < `below`. arXiv:2505.23564"""
    return sampler_logprob < math.log(below)
