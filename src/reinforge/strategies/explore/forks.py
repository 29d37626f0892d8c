"""Growing one reply in pieces, and cutting sampled replies into a tree of shared segments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from reinforge.core.records import Author, Episode, Finish, Role, Segment, Task
from reinforge.strategies.rollouts import Rollouts
from reinforge.strategies.splicing import sliced, stop_across


def written(tip: Segment) -> tuple[int, ...]:
    """The reply so far."""
    return tuple(token for s in tip.path if s.author is Author.POLICY for token in s.ids)


async def extend(
    rollouts: Rollouts, tip: Segment, key: int | str, tokens: int | None = None, until: str = ""
) -> tuple[Segment, Finish | None]:
    """Go on with a reply, for at most `tokens` or up to the text `until`.

    The finish is None where the reply is not over. The limit and the stop strings are the whole
    reply's, wherever it was cut.
    """
    before, whole, decode = written(tip), rollouts.sampling, rollouts.chat.decode
    left = whole.max_tokens - len(before)
    stops = (*whole.stop_strings, until) if until else whole.stop_strings
    limited = rollouts.using(max_tokens=min(tokens or left, left), stop_strings=stops)
    segment, finish = await limited.turn(tip, key)
    if end := stop_across(decode, before, segment.ids, whole.stop_strings):
        return segment.start(end), Finish.STOP
    paused = until and until in decode(segment.ids) and segment.ids[-1] not in whole.stop_ids
    if finish is Finish.STOP and not paused:
        return segment, Finish.STOP
    return segment, Finish.LENGTH if len(segment.ids) == left else None


@dataclass(eq=False)
class Branch:
    """The end of one reply: what was sampled after `at` tokens of an earlier branch."""

    segment: Segment
    finish: Finish
    stem: Branch | None = None
    at: int = 0
    role: Role = Role.TRAINED
    cuts: set[int] = field(default_factory=set)  # where others leave it


async def sprout(
    rollouts: Rollouts, prompt: Segment, key: int | str, role: Role = Role.TRAINED
) -> Branch:
    segment, finish = await extend(rollouts, prompt, key)
    assert finish is not None
    return Branch(segment, finish, role=role)


async def fork(
    rollouts: Rollouts, stem: Branch, at: int, key: int | str, role: Role = Role.TRAINED
) -> Branch:
    """Keep the first `at` tokens of a branch, and sample another end."""
    stem.cuts.add(at)
    branch = await sprout(rollouts, stem.segment.start(at), key, role)
    return replace(branch, stem=stem, at=at)


def episodes_of(rollouts: Rollouts, task: Task, branches: Sequence[Branch]) -> list[Episode]:
    """One for each branch, cut at every fork, so that what they share is the same segment.

    A stem comes before the branches that leave it.
    """
    joints: dict[tuple[Branch, int], Segment | None] = {}
    episodes = []
    for branch in branches:
        whole = branch.segment
        tip = joints[branch, 0] = joints[branch.stem, branch.at] if branch.stem else whole.parent
        for start, end in pairwise(sorted({0, *branch.cuts, len(whole.ids)})):
            tip = joints[branch, end] = replace(sliced(whole, start, end), parent=tip)
        assert tip is not None
        episodes.append(replace(rollouts.read(task, tip, branch.finish), role=branch.role))
    return episodes
