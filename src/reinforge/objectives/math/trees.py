"""The tree of a group whose episodes share segments. A node is a segment; the root is the prompt.

Episodes that share nothing are a tree of one level, so the parts that read it take any group.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from reinforge.core.records import Episode, Role, Segment
from reinforge.objectives.math.groups import Groups


@dataclass(eq=False)
class Node:
    parent: Node | None = None
    tokens: int = 0
    depth: int = 0
    children: dict[Segment, Node] = field(default_factory=dict)
    rows: list[int] = field(default_factory=list)  # the episodes that hold it
    rewards: list[float] = field(default_factory=list)  # theirs
    trained: bool = False  # some episode that holds it is trained on

    @cached_property
    def share(self) -> float:
        """The mean reward of the leaves under it."""
        return fmean(self.rewards)

    @cached_property
    def value(self) -> float:
        """A leaf's reward; else the mean of its probes, if it has any; else of its children."""
        children = list(self.children.values())
        counted = [child for child in children if not child.trained] or children
        return fmean(child.value for child in counted) if children else self.share


def paths_of(episodes: Sequence[Episode], group: Groups, reward: Tensor | None) -> list[list[Node]]:
    """Each episode's nodes, from the root."""
    roots = [Node() for _ in range(group.count)]
    rewards = [0.0] * len(episodes) if reward is None else reward[:, 0].tolist()
    paths = []
    for row, (episode, index) in enumerate(zip(episodes, group.index.tolist(), strict=True)):
        path = [roots[index]]
        for turn in episode.turns:
            new = Node(path[-1], len(turn.ids), len(path))
            path.append(path[-1].children.setdefault(turn, new))
        for node in path:
            node.rows.append(row)
            node.rewards.append(rewards[row])
            node.trained |= episode.role is not Role.BASELINE
        paths.append(path)
    return paths


def trained(episodes: Sequence[Episode]) -> Tensor:
    return torch.tensor([episode.role is not Role.BASELINE for episode in episodes])[:, None]
