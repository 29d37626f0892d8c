"""Advantages of the segments of a tree, from the rewards of its leaves."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, stdev

import torch
from torch import Tensor

from reinforge.core.records import Episode
from reinforge.objectives.math.groups import SPREAD_FLOOR, Groups
from reinforge.objectives.math.trees import Node, paths_of, trained
from reinforge.objectives.ranges import Share

__all__ = ["backed_up_outcomes", "global_and_local_gain", "sibling_standardized", "value_gain"]


def _on_tokens(paths: list[list[Node]], mask: Tensor, of: Callable[[Node, int], float]) -> Tensor:
    table = torch.zeros(mask.shape, dtype=torch.float64)
    for row, path in enumerate(paths):
        start = 0
        for node in path[1:]:
            table[row, start : start + node.tokens] = of(node, row)
            start += node.tokens
    return table


def _parent(node: Node) -> Node:
    assert node.parent is not None
    return node.parent


def value_gain(reward: Tensor, episodes: Sequence[Episode], group: Groups, mask: Tensor) -> Tensor:
    """A = V(the segment's end) - V(its start). V is the mean reward of the probes from there, or
    with none, the mean V of the children. arXiv:2505.23564
    """
    paths = paths_of(episodes, group, reward)
    gains = _on_tokens(paths, mask, lambda node, _: _exact(node.value - _parent(node).value))
    return gains * trained(episodes)


def global_and_local_gain(
    reward: Tensor, episodes: Sequence[Episode], group: Groups, mask: Tensor
) -> Tensor:
    """A = (V - V(root) + V - V(parent)) / sqrt(n), with V the mean reward of the n leaves under
    the segment. arXiv:2506.11902
    """
    paths = paths_of(episodes, group, reward)

    def gain(node: Node, row: int) -> float:
        total = 2 * node.share - paths[row][0].share - _parent(node).share
        return _exact(total) / math.sqrt(len(node.rows))

    return _on_tokens(paths, mask, gain) * trained(episodes)


def sibling_standardized(
    reward: Tensor, episodes: Sequence[Episode], group: Groups, mask: Tensor
) -> Tensor:
    """A = (V - mean) / (std + 1e-6) among the segments with the same parent, with V the mean
    reward of the leaves under each. arXiv:2512.15274
    """

    def standardized(node: Node, _: int) -> float:
        values = [sibling.share for sibling in _parent(node).children.values()]
        std = stdev(values) if values[1:] else 0.0
        return (node.share - fmean(values)) / (std + SPREAD_FLOOR) if std > SPREAD_FLOOR else 0.0

    return _on_tokens(paths_of(episodes, group, reward), mask, standardized) * trained(episodes)


def backed_up_outcomes(
    reward: Tensor,
    raw_reward: Tensor,
    correct: Tensor,
    episodes: Sequence[Episode],
    group: Groups,
    mask: Tensor,
    *,
    least: Share = 0.1,
) -> Tensor:
    """A = q - the group's mean outcome. A leaf's q is its outcome: +1 or -1, plus any shaping.

    Elsewhere q = tanh(the sum of max(depth / the leaf's depth, least) x outcome), over the right
    leaves under the segment, or over the wrong ones if none is right. arXiv:2509.25454
    """
    outcome = 2 * correct.double() - 1 + reward - raw_reward
    paths, right = paths_of(episodes, group, outcome), correct[:, 0].tolist()

    def backed_up(node: Node) -> Iterator[float]:
        for row in [row for row in node.rows if right[row]] or node.rows:
            yield max(node.depth / paths[row][-1].depth, least) * paths[row][-1].share

    def advantage(node: Node, row: int) -> float:
        score = math.tanh(sum(backed_up(node))) if node.children else node.share
        return _exact(score - paths[row][0].share)

    return _on_tokens(paths, mask, advantage) * trained(episodes)


def _exact(difference: float) -> float:
    """Equal rewards give exactly 0, whatever their means round to, so the episode is skipped."""
    return difference if abs(difference) > 1e-12 else 0.0
