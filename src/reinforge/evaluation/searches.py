"""Parts for `eval.search`: from a task to one reply, guided by a scorer."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from reinforge.config.part_info import needs
from reinforge.config.parts import Result
from reinforge.config.settings.base import Count
from reinforge.core.concurrency import gather
from reinforge.core.errors import UserError
from reinforge.core.records import Episode, Finish, Segment, Task
from reinforge.strategies.explore.forks import extend
from reinforge.strategies.rollouts import Rollouts

__all__ = ["beam", "best_of_n", "tree", "weighted_vote"]

# Of replies, finished or not. One that could not be scored gets -inf.
Scoring = Callable[[Sequence[Episode]], Awaitable[list[float]]]
Share = Annotated[float, Field(gt=0, le=1)]


async def best_of_n(task: Task, rollouts: Rollouts, score: Scoring, *, n: Count = 8) -> Episode:
    """Samples `n` independent replies, and returns the one with the best score."""
    replies = await _replies(task, rollouts, n)
    scores = await score(replies)
    return replies[scores.index(max(scores))]


async def weighted_vote(
    task: Task,
    rollouts: Rollouts,
    score: Scoring,
    ballot: Callable[[Episode], str],
    *,
    n: Count = 8,
    temperature: Annotated[float, Field(gt=0)] | None = None,
) -> Episode:
    """Each of `n` replies votes for its answer with its score, or with exp(score / temperature).

    The result is the best-scored reply with the winning answer. arXiv:2206.02336
    """
    replies = await _replies(task, rollouts, n)
    scores = await score(replies)
    votes: dict[str, float] = {}
    for reply, value in zip(replies, scores, strict=True):
        if value == -math.inf or not (answer := ballot(reply)):
            continue
        if temperature is None and value < 0:
            raise UserError(
                f"eval.scorer gave {value:g}, and a vote cannot weigh less than 0. "
                "Set eval.search.temperature=1 to vote with exp(score)."
            )
        weight = value if temperature is None else math.exp((value - max(scores)) / temperature)
        votes[answer] = votes.get(answer, 0.0) + weight
    ranks = [(votes.get(ballot(r), -1.0), value) for r, value in zip(replies, scores, strict=True)]
    return replies[ranks.index(max(ranks))]


async def _replies(task: Task, rollouts: Rollouts, n: int) -> list[Episode]:
    prompt = rollouts.prompt(task)
    return await gather(rollouts.episode(task, prompt, key) for key in range(n))


@dataclass(eq=False)
class _Node:
    segment: Segment
    reply: Episode | None = None  # where it ends one
    score: float = 0.0
    children: list[_Node] = field(default_factory=list)
    total: float = 0.0  # of the scores of this node and those under it
    visits: int = 1

    def __post_init__(self) -> None:
        self.total = self.score

    @property
    def is_open(self) -> bool:
        """Whether some reply under it is unfinished."""
        return any(c.is_open for c in self.children) if self.children else self.reply is None

    def walk(self) -> Iterator[_Node]:
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass(frozen=True)
class _Stepper:
    task: Task
    rollouts: Rollouts
    score: Scoring
    step: float
    separator: str

    async def children(self, tips: Sequence[Segment], key: int) -> list[_Node]:
        """One more step after each tip, scored. Steps that came out the same are kept once."""
        keyed = self.rollouts.under(key)
        size = math.ceil(self.step * keyed.sampling.max_tokens)
        grown = await gather(extend(keyed, t, i, size, self.separator) for i, t in enumerate(tips))
        grown = list({segment.path_ids: (segment, end) for segment, end in grown}.values())
        replies = [keyed.read(self.task, segment, end or Finish.LENGTH) for segment, end in grown]
        scored = zip(grown, replies, await self.score(replies), strict=True)
        return [_Node(tip, reply if end else None, value) for (tip, end), reply, value in scored]


def _best_reply(nodes: Sequence[_Node]) -> Episode:
    best = max((node for node in nodes if node.reply), key=lambda node: node.score)
    assert best.reply is not None
    return best.reply


@needs(single_replies=True)
async def beam(
    task: Task,
    rollouts: Rollouts,
    score: Scoring,
    *,
    width: Count = 4,
    branches: Count = 4,
    step: Share = 0.125,
    separator: str = "",
) -> Episode:
    """Each of `width` unfinished replies goes on in `branches` ways, and the best scored stay.

    A step is `step` x rollout.max_tokens tokens, or ends at `separator`. A reply that ends keeps
    its place in the beam, and the result is the best of all that ended. arXiv:2408.03314
    """
    stepper = _Stepper(task, rollouts, score, step, separator)
    tips = [rollouts.prompt(task)] * width
    ended: list[_Node] = []
    for key in range(rollouts.sampling.max_tokens):  # every step adds a token
        nodes = await stepper.children(tips * branches, key)
        ended += [node for node in nodes if node.reply]
        kept = sorted(nodes, key=lambda node: -node.score)[:width]
        if not (tips := [node.segment for node in kept if not node.reply]):
            break
        width -= len(kept) - len(tips)
    return _best_reply(ended)


@needs(single_replies=True)
async def tree(
    task: Task,
    rollouts: Rollouts,
    score: Scoring,
    *,
    expansions: Count = 32,
    branches: Count = 4,
    exploration: Annotated[float, Field(ge=0)] = 0.25,
    step: Share = 0.125,
    separator: str = "",
) -> Result:
    """Monte Carlo tree search, with the scorer in place of rollouts. Steps are as in `beam`.

    It descends by the largest mean score + exploration sqrt(log(the parent's visits) / visits), and
    gives that node `branches` children. If the best scored leaf is unfinished after `expansions`,
    it is followed greedily to its end, and that is counted. arXiv:2501.11223
    """
    stepper, root = _Stepper(task, rollouts, score, step, separator), _Node(rollouts.prompt(task))

    def bound(parent: _Node, child: _Node) -> float:
        bonus = exploration * math.sqrt(math.log(parent.visits) / child.visits)
        return child.total / child.visits + bonus

    for key in range(expansions):
        if not root.is_open:
            break
        path = [root]
        while (node := path[-1]).children:
            choices = {child: bound(node, child) for child in node.children if child.is_open}
            path.append(max(choices, key=choices.__getitem__))
        node.children = await stepper.children([node.segment] * branches, key)
        scores = [child.score for child in node.children if child.score > -math.inf]
        for above in path:
            above.total, above.visits = above.total + sum(scores), above.visits + len(scores)
    leaves, key = [node for node in root.walk() if not node.children], expansions
    best = max(leaves, key=lambda node: (node.score, node.reply is not None))
    capped = best.reply is None
    while best.reply is None:
        nodes, key = await stepper.children([best.segment] * branches, key), key + 1
        best, leaves = max(nodes, key=lambda node: node.score), leaves + nodes
    return Result(_best_reply(leaves), {"search_capped": capped})
