"""A part for `strategy.explore`: Monte Carlo tree search for right replies."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Annotated, Any

from pydantic import Field

from reinforge.config.part_info import needs
from reinforge.config.parts import Result
from reinforge.core.concurrency import gather
from reinforge.core.records import Episode, Group, Segment, Task
from reinforge.objectives.ranges import Count, PositiveShare
from reinforge.strategies.explore.forks import extend
from reinforge.strategies.explore.guided import passes
from reinforge.strategies.explore.independent import independent_replies
from reinforge.strategies.rollouts import Rollouts

__all__ = ["search_the_frontier"]


@dataclass(eq=False)
class _Node:
    segment: Segment
    parent: _Node | None = None
    depth: int = 0
    score: float = 0.0
    visits: int = 1
    ends: list[Episode] = field(default_factory=list)  # children that ended, and are not yet used

    def back_up(self, outcome: float, depth: int, least: float) -> None:
        """Once a right reply has passed through a node, wrong ones no longer count there."""
        gain = max(self.depth / depth, least) * outcome
        self.score = self.score + gain if self.score * gain >= 0 else max(self.score, gain)
        self.visits += 1
        if self.parent:
            self.parent.back_up(outcome, depth, least)


@needs(
    single_replies=True,
    warns={"search_capped": "reached its `max_expansions` before it had found a whole group."},
)
async def search_the_frontier(
    task: Task,
    replies: int,
    rollouts: Rollouts,
    solutions: Mapping[str, Any],
    *,
    width: Annotated[int, Field(gt=1)] = 8,
    depth: Annotated[int, Field(gt=1, le=512)] = 8,
    max_expansions: Count = 64,
    quality: float = 0.4,
    doubt: float = 0.4,
    deepening: float = 0.01,
    least: PositiveShare = 0.1,
    pass_mark: float = 1.0,
) -> Result:
    """Search until `replies` are found. A node gets `width` children, each of rollout.max_tokens /
    `depth` tokens. Of those that end, a right one is kept, or else the most confident wrong one.

    The search then goes on from the unexpanded node with the largest
    quality tanh(the parent's mean score) + doubt (mean -log p) + deepening sqrt(its depth / depth).
    A task in `solutions`, the memory of a `cache_solutions` part with that label, gets independent
    replies instead. No descent begins after `max_expansions`. arXiv:2509.25454
    """
    if task.id in solutions:
        return Result(await independent_replies(task, max(replies - 1, 1), rollouts))
    tokens = math.ceil(rollouts.sampling.max_tokens / depth)
    node, frontier = _Node(rollouts.prompt(task)), list[_Node]()
    found, spare, expansions = list[Episode](), list[_Node](), 0

    def rank(end: Episode) -> tuple[bool, bool, float]:
        return not passes(end, pass_mark), end.reward is None, _doubt(*end.turns)

    def keep_one(parent: _Node) -> None:
        best = min(parent.ends, key=rank)
        parent.ends.remove(best)
        found.append(best)
        if best.reward is not None:
            parent.back_up(1.0 if passes(best, pass_mark) else -1.0, parent.depth + 1, least)

    def priority(node: _Node) -> float:
        assert node.parent is not None
        promise = quality * math.tanh(node.parent.score / node.parent.visits)
        return promise + doubt * _doubt(node.segment) + deepening * math.sqrt(node.depth / depth)

    while True:
        keyed, expansions = rollouts.under(expansions), expansions + 1
        grown = await gather(extend(keyed, node.segment, key, tokens) for key in range(width))
        children = [_Node(s, node, node.depth + 1) for s, finish in grown if finish is None]
        if len(children) == width:
            node, *others = children  # UCT is a tie between nodes that are all new
            frontier += others
            continue
        ends = await rollouts.grade(rollouts.read(task, s, end) for s, end in grown if end)
        node.ends, frontier = list(ends.episodes), frontier + children
        keep_one(node)
        spare.append(node)
        if len(found) == replies or not frontier or expansions >= max_expansions:
            break
        frontier.remove(node := max(frontier, key=priority))
    capped = len(found) < replies and bool(frontier)
    # Replies so short that the tree ran out: those that ended and were passed over fill the group.
    while len(found) < replies and (spare := [node for node in spare if node.ends]):
        keep_one(max(spare, key=lambda node: len(node.ends)))
    return Result(Group(tuple(found)), {"search_expansions": expansions, "search_capped": capped})


def _doubt(*segments: Segment) -> float:
    """The mean of -log p, which estimates the entropy."""
    return -fmean(logprob for s in segments if s.draw for logprob in s.draw.logprobs)
