"""Factors on the gain of a tree's tokens."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from reinforge.core.records import Episode
from reinforge.objectives.math.groups import Groups
from reinforge.objectives.math.trees import Node, paths_of, trained


def first_segment(turn: Tensor) -> Tensor:
    """1 up to the reply's first fork, and 0 after it. arXiv:2512.15274"""
    return (turn == 0).double()


def by_branching(episodes: Sequence[Episode], group: Groups) -> Tensor:
    """n x the product of 1 / branches over the forks on the way to the leaf, of n trained ones.

    So a reply weighs the same however often it was forked.
    """

    def branches(node: Node) -> int:
        return max(sum(child.trained for child in node.children.values()), 1)

    reach = [1 / math.prod(map(branches, path)) for path in paths_of(episodes, group, None)]
    counted = trained(episodes)
    return torch.tensor(reach, dtype=torch.float64)[:, None] * counted * group.sum(counted)
