"""Parts for `strategy.batch` that train on replies from earlier steps.

What they add is not in a step's `reward`, and keeps the shaping that it had.
"""

import math
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from reinforge.config.part_info import needs
from reinforge.config.parts import Result
from reinforge.core.protocols import Signal
from reinforge.core.records import Author, Episode, Group, Role, Segment, Task
from reinforge.core.seeds import derive_seed
from reinforge.objectives.ranges import Count, Positive, PositiveShare, Share
from reinforge.rewards.metrics import mean
from reinforge.strategies.explore.guided import passes
from reinforge.strategies.memory import Memory
from reinforge.strategies.rollouts import Rollouts
from reinforge.strategies.serialization import Pool, group_from_json, group_to_json, pool_of

__all__ = ["cache_solutions", "recompose_by_length", "replay"]

Batches = Positive  # a number of groups, as a multiple of rollout.prompts


class _Buffer:
    """Groups in a part's memory, oldest first."""

    def __init__(self, memory: Memory, tasks: Sequence[Task], step: int) -> None:
        self._memory, self._pool, self._step = memory, pool_of(tasks), step

    @property
    def keys(self) -> list[str]:
        return sorted(self._memory)

    def age(self, key: str) -> int:
        return self._step - int(key.partition(".")[0])

    def read(self, key: str) -> Group:
        return group_from_json(self._memory[key], self._pool)

    def add(self, groups: Sequence[Group]) -> None:
        for index, group in enumerate(groups):
            self._memory[f"{self._step:010}.{index:07}"] = group_to_json(group, self._pool)

    def drop(self, keys: Sequence[str]) -> int:
        for key in keys:
            del self._memory[key]
        return len(keys)


@needs(heads=["head"], synchronous=True, fresh_share="fresh")
async def replay(
    groups: list[Group],
    draw: Callable[[int], Awaitable[list[Group]]],
    count: int,
    tasks: Sequence[Task],
    memory: Memory,
    step: int,
    seed: int,
    rollouts: Rollouts,
    *,
    fresh: PositiveShare = 0.5,
    capacity: Batches = 1.0,
    max_age: Count = 8,
    head: str | None = None,
) -> Result:
    """Only a share `fresh` of the tasks are rolled out. The batch is filled at random from the
    last `capacity` x rollout.prompts groups whose rewards differed. arXiv:2506.05316

    A group leaves after `max_age` steps. Where too few are left, more tasks are rolled out. With
    `head`, those go first whose mean reward is furthest from what that head expects of their
    prompt. arXiv:2602.12642
    """
    buffer, wanted = _Buffer(memory, tasks, step), max(count - len(groups), 0)
    expired = buffer.drop([key for key in buffer.keys if buffer.age(key) > max_age])
    keys = buffer.keys
    random.Random(derive_seed(seed, "replay", step)).shuffle(keys)
    if head and len(keys) > wanted:
        errors = _errors([buffer.read(key) for key in keys], head, rollouts)
        keys.sort(key=dict(zip(keys, errors, strict=True)).__getitem__, reverse=True)
    chosen = keys[:wanted]
    replayed = [buffer.read(key) for key in chosen]
    if len(chosen) < wanted:
        groups = [*groups, *await draw(wanted - len(chosen))]
    buffer.add([group for group in groups if group.has_spread])
    evicted = buffer.drop(buffer.keys[: -math.ceil(capacity * count)])
    metrics = {
        "replayed": len(chosen),
        "replay_age": mean(map(buffer.age, chosen)),
        "replay_evicted": expired + evicted,
    }
    return Result([*groups, *replayed], metrics)


def _errors(groups: Sequence[Group], head: str, rollouts: Rollouts) -> list[float]:
    firsts = [next(e for e in group.episodes if e.length) for group in groups]
    expected = rollouts.signals(firsts, {head: Signal(head=head, at="prompt")})[head]
    found = (mean(e.reward for e in group.episodes) or 0.0 for group in groups)
    return [abs(a - b) for a, b in zip(expected.flatten().tolist(), found, strict=True)]


@needs(synchronous=True)
def recompose_by_length(
    groups: list[Group],
    count: int,
    tasks: Sequence[Task],
    memory: Memory,
    step: int,
    seed: int,
    *,
    share: PositiveShare = 0.8,
    chance: Share = 1.0,
    capacity: Batches = 4.0,
    pass_mark: float = 1.0,
) -> Result:
    """In each group, the shortest `share` of the right replies and the longest `share` of the
    wrong ones are trained on. The rest wait in a buffer. arXiv:2509.25958

    When it holds `capacity` x rollout.prompts groups it is emptied: into this batch with
    probability `chance`, and else for good. Replies that are not trained on stay in the baseline.
    """
    buffer, priority, rest = _Buffer(memory, tasks, step), [], []
    for group in groups:
        graded = [e for e in group.episodes if e.role is Role.TRAINED and e.reward is not None]
        right = sorted((e for e in graded if passes(e, pass_mark)), key=lambda e: e.length)
        wrong = sorted((e for e in graded if e not in right), key=lambda e: -e.length)
        later = {e for side in (right, wrong) for e in side[max(round(share * len(side)), 1) :]}
        priority.append(_without(group, later))
        if later:
            rest.append(_without(group, {*group.episodes} - later))
    keys, compensation, discarded = buffer.keys, [], 0
    if len(keys) >= capacity * count:
        if random.Random(derive_seed(seed, "recompose", step)).random() < chance:
            compensation = [buffer.read(key) for key in keys]
        discarded = buffer.drop(keys) - len(compensation)
    buffer.add(rest)
    metrics = {"compensation_groups": len(compensation), "compensation_discarded": discarded}
    return Result([*priority, *compensation], metrics)


def _without(group: Group, untrained: set[Episode]) -> Group:
    return Group(
        tuple(replace(e, role=Role.BASELINE) if e in untrained else e for e in group.episodes)
    )


@needs(
    single_replies=True,
    warns={"solutions_refused": "has no room for another solution. Raise its `capacity`."},
)
def cache_solutions(
    groups: list[Group],
    tasks: Sequence[Task],
    memory: Memory,
    *,
    pass_mark: float = 1.0,
    capacity: Count = 50_000,
) -> Result:
    """A task's first right reply is kept, and joins each of its later groups as a demonstration.

    Once `capacity` tasks have one, no more are kept, and those are counted. arXiv:2509.25454
    """
    pool, stored_count = pool_of(tasks), len(memory)
    result, found, used = [], dict[str, Episode](), 0
    for group in groups:
        for episode in group.episodes:
            if passes(episode, pass_mark) and episode.task.id not in memory:
                found.setdefault(episode.task.id, episode)
        if group.episodes and (stored := memory.get(group.episodes[0].task.id)):
            group, used = Group(group.episodes + group_from_json(stored, pool).episodes), used + 1
        result.append(group)
    kept = list(found.values())[: max(capacity - stored_count, 0)]
    for episode in kept:
        memory[episode.task.id] = _as_demonstration(episode, pool)
    metrics = {"solutions": stored_count + len(kept), "solutions_used": used}
    return Result(result, metrics | {"solutions_refused": len(found) - len(kept)})


def _as_demonstration(episode: Episode, pool: Pool) -> object:
    ids = tuple(token for turn in episode.turns for token in turn.ids)
    reply = Segment(ids, Author.DEMONSTRATION, episode.turns[0].parent)
    return group_to_json(Group((replace(episode, paths=(reply,), role=Role.TRAINED),)), pool)
