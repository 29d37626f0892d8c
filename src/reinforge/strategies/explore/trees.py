"""Parts for `strategy.explore` that fork replies. `replies` is how many leave the prompt.

Each leaf is an episode, and episodes hold the very segments that they share.
"""

import math
from typing import Annotated, Literal

from pydantic import Field

from reinforge.config.part_info import needs
from reinforge.config.parts import Result
from reinforge.core.concurrency import gather
from reinforge.core.records import Episode, Group, Role, Segment, Task
from reinforge.objectives.ranges import Count, PositiveShare
from reinforge.strategies.explore.forks import Branch, episodes_of, extend, fork, sprout
from reinforge.strategies.rollouts import Rollouts

__all__ = [
    "branch_at_segment_ends",
    "fork_at_uncertain_tokens",
    "probe_cutpoints",
    "probe_prefixes",
]


@needs(single_replies=True, sampler=lambda by, **_: ["entropies"] if by == "entropy" else [])
async def fork_at_uncertain_tokens(
    task: Task,
    replies: int,
    rollouts: Rollouts,
    *,
    forks: Count = 2,
    branches: Count = 2,
    rounds: Count = 1,
    by: Literal["surprisal", "entropy"] = "surprisal",
) -> Group:
    """In each round, each tree's `forks` tokens of largest -log p are drawn `branches` more times,
    and those replies are finished. No token is forked twice. arXiv:2506.11902
    """
    prompt = rollouts.prompt(task)

    def doubt(place: tuple[Branch, int]) -> float:
        draw, at = place[0].segment.draw, place[1]
        assert draw is not None
        return draw.entropies[at] if by == "entropy" else -draw.logprobs[at]

    async def grow(index: int) -> list[Branch]:
        tree = [await sprout(rollouts, prompt, index)]
        for turn in range(rounds):
            places = [
                (branch, at)
                for branch in tree
                # A branch's first token is at a fork already.
                for at in range(branch.stem is not None, len(branch.segment.ids))
                if at not in branch.cuts
            ]
            chosen = sorted(places, key=doubt, reverse=True)[:forks] * branches
            keyed = rollouts.under(index, turn)
            tree += await gather(fork(keyed, *place, key) for key, place in enumerate(chosen))
        return tree

    trees = await gather(map(grow, range(replies)))
    return await rollouts.grade(episodes_of(rollouts, task, [b for tree in trees for b in tree]))


@needs(single_replies=True)
async def branch_at_segment_ends(
    task: Task,
    replies: int,
    rollouts: Rollouts,
    *,
    segment: PositiveShare = 0.125,
    branches: Count = 6,
    depth: Annotated[int, Field(gt=1, le=8)] = 3,
) -> Group:
    """A tree of `depth` levels. A node has `segment` x rollout.max_tokens tokens and `branches`
    children, unless it ends the reply. The last level runs to the end. arXiv:2505.23564
    """
    tokens = math.ceil(segment * rollouts.sampling.max_tokens)

    async def grow(keyed: Rollouts, tip: Segment, level: int) -> list[Episode]:
        async def child(index: int) -> list[Episode]:
            node, finish = await extend(keyed, tip, index, tokens if level < depth else None)
            if finish:
                return [rollouts.read(task, node, finish)]
            return await grow(keyed.under(index), node, level + 1)

        children = await gather(map(child, range(replies if level == 1 else branches)))
        return [leaf for leaves in children for leaf in leaves]

    return await rollouts.grade(await grow(rollouts, rollouts.prompt(task), 1))


@needs(
    single_replies=True,
    warns={"segments_capped": "gave a reply longer segments, to keep to its `max_segments`."},
)
async def probe_cutpoints(
    task: Task,
    replies: int,
    rollouts: Rollouts,
    *,
    below: PositiveShare = 0.9,
    every: Count = 5,
    probes: Count = 9,
    max_segments: Count = 16,
) -> Result:
    """A segment ends after each `every`-th token with p < `below`. From the prompt and from each
    such end, `probes` more replies are finished and graded, but not trained on. arXiv:2505.23564

    A reply that would have more than `max_segments` gets longer ones, and is counted.
    """
    prompt, widened = rollouts.prompt(task), 0

    async def probed(index: int) -> list[Branch]:
        nonlocal widened
        trunk = await sprout(rollouts, prompt, index)
        assert trunk.segment.draw is not None
        logprobs = trunk.segment.draw.logprobs[:-1]
        points = [at + 1 for at, logprob in enumerate(logprobs) if logprob < math.log(below)]
        gap = max(every, len(points) // max_segments + 1)
        widened += gap > every
        return await _with_probes(rollouts.under(index), trunk, points[gap - 1 :: gap], probes)

    async def from_prompt(index: int) -> list[Branch]:
        return [await sprout(rollouts.under("probe"), prompt, index, Role.BASELINE)]

    trees = await gather([*map(probed, range(replies)), *map(from_prompt, range(probes))])
    episodes = episodes_of(rollouts, task, [branch for tree in trees for branch in tree])
    return Result(await rollouts.grade(episodes), {"segments_capped": widened / replies})


@needs(single_replies=True)
async def probe_prefixes(
    task: Task, replies: int, rollouts: Rollouts, *, share: PositiveShare = 0.15, probes: Count = 8
) -> Group:
    """The first `share` of each reply is a segment of its own, from which `probes` more replies
    are finished and graded, but not trained on. arXiv:2512.15274
    """
    prompt = rollouts.prompt(task)

    async def probed(index: int) -> list[Branch]:
        trunk = await sprout(rollouts, prompt, index)
        length = len(trunk.segment.ids)
        end = max(math.floor(share * length), 1)
        return await _with_probes(rollouts.under(index), trunk, [end] * (end < length), probes)

    trees = await gather(map(probed, range(replies)))
    return await rollouts.grade(episodes_of(rollouts, task, [b for tree in trees for b in tree]))


async def _with_probes(
    keyed: Rollouts, trunk: Branch, ends: list[int], probes: int
) -> list[Branch]:
    places = enumerate(ends * probes)
    return [trunk, *await gather(fork(keyed, trunk, at, key, Role.BASELINE) for key, at in places)]
