"""Parts for `strategy.explore` that begin a reply with the start of a good one."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from reinforge.config.part_info import needs
from reinforge.config.parts import Result
from reinforge.core.concurrency import gather
from reinforge.core.records import Episode, Task
from reinforge.core.seeds import derive_seed
from reinforge.envs.single_turn import spoken_ids
from reinforge.models.text.demonstrations import reply_ids
from reinforge.objectives.ranges import Count, Share
from reinforge.strategies.explore.guided import (
    continued,
    passes,
    reported,
    text_in,
    with_untrained_start,
)
from reinforge.strategies.memory import Memory
from reinforge.strategies.rollouts import Rollouts

__all__ = ["fitted_prefixes", "prefixed_by_successes", "prefixed_replies"]

_CUT = "cut a prefix short, to leave room for a reply. Raise rollout.max_tokens."
# The curves that are tried, by floor, slope and midpoint.
_FLOOR, _SLOPE, _MIDDLE = (
    axis.ravel()
    for axis in np.meshgrid(
        np.linspace(0, 0.9, 10), np.geomspace(2, 32, 9), np.linspace(-0.2, 1.2, 57), indexing="ij"
    )
)


def _solution(task: Task, column: str, rollouts: Rollouts) -> tuple[int, ...]:
    return reply_ids(task, text_in(task, column), rollouts.chat, close=False)


def _longest(solution: Sequence[int], rollouts: Rollouts) -> int:
    """The policy always has a token of the solution left to write, and room to write it."""
    return max(min(len(solution), rollouts.sampling.max_tokens) - 1, 0)


async def _continuations(
    task: Task,
    solution: Sequence[int],
    lengths: Mapping[int, int],
    rollouts: Rollouts,
    train_prefix: bool,
) -> list[Episode]:
    """Graded replies, one for each key, that begin with that many tokens of the solution."""
    prompt = rollouts.prompt(task)
    group = await rollouts.grade(
        await gather(continued(task, prompt, solution[:n], rollouts, k) for k, n in lengths.items())
    )
    return [
        replace(e if train_prefix else with_untrained_start(e, n), guidance=n and n / len(solution))
        for e, n in zip(group.episodes, lengths.values(), strict=True)
    ]


async def _prefixed(
    task: Task,
    solution: Sequence[int],
    replies: int,
    rollouts: Rollouts,
    strength: float,
    jitter: float,
    share: float,
    chance: float,
    train_prefix: bool,
) -> Result:
    rng = random.Random(derive_seed(*rollouts.path, "prefix"))
    wanted = int(len(solution) * strength * (1 - jitter * rng.random()) + 0.5)
    wanted *= rng.random() < chance
    length, count = min(wanted, _longest(solution, rollouts)), math.ceil(share * replies)
    lengths = {index: length * (index < count) for index in range(replies)}
    episodes = await _continuations(task, solution, lengths, rollouts, train_prefix)
    return reported(episodes, prefix_cut=wanted >= rollouts.sampling.max_tokens)


@needs(columns=["column"], single_replies=True, warns={"prefix_cut": _CUT})
async def prefixed_replies(
    task: Task,
    replies: int,
    rollouts: Rollouts,
    *,
    column: str = "solution",
    strength: Share = 0.5,
    jitter: Share = 0.0,
    share: Share = 1.0,
    chance: Share = 1.0,
    train_prefix: bool = False,
) -> Result:
    """Start some replies with the first tokens of the solution in `column`.

    A group is helped with probability `chance`, and then a `share` of its replies are. They get a
    random fraction of the solution, between strength x (1 - jitter) and `strength`.
    """
    solution = _solution(task, column, rollouts)
    options = strength, jitter, share, chance, train_prefix
    return await _prefixed(task, solution, replies, rollouts, *options)


@needs(
    single_replies=True,
    warns={"successes_not_kept": "has no room for another success. Raise its `capacity`."},
)
async def prefixed_by_successes(
    task: Task,
    replies: int,
    rollouts: Rollouts,
    memory: Memory,
    *,
    strength: Share = 0.5,
    jitter: Share = 0.0,
    share: Share = 1.0,
    chance: Share = 1.0,
    train_prefix: bool = False,
    pass_mark: float = 1.0,
    capacity: Count = 10_000,
) -> Result:
    """Start replies with the first tokens of the task's first reply that passed, once there is one.

    A group is helped with probability `chance`, and then a `share` of its replies get between
    strength x (1 - jitter) and `strength` of that reply. At most `capacity` tasks keep one.
    """
    solution, options = memory.get(task.id, ()), (strength, jitter, share, chance, train_prefix)
    result = await _prefixed(task, solution, replies, rollouts, *options)
    passed = [episode for episode in result.value.episodes if passes(episode, pass_mark)]
    is_new, is_full = bool(passed) and task.id not in memory, len(memory) >= capacity
    if is_new and not is_full:
        memory[task.id] = spoken_ids(passed[0].turns[0])
    return Result(result.value, {**result.metrics, "successes_not_kept": is_new and is_full})


@needs(columns=["column"], single_replies=True, warns={"prefix_cut": _CUT})
async def fitted_prefixes(
    task: Task,
    replies: int,
    rollouts: Rollouts,
    memory: Memory,
    *,
    column: str = "solution",
    target: Share = 0.5,
    rounds: Count = 4,
    train_prefix: bool = False,
    pass_mark: float = 1.0,
) -> Result:
    """Replies in rounds, each given the share f of the column at which `target` should pass.

    After each round, pass rate = b + (1 - b) sigmoid(k (f - m)) is fitted to those so far. The
    first has all but one token, or the f that the task last ended on. arXiv:2509.06923
    """
    solution = _solution(task, column, rollouts)
    share, longest = memory.get(task.id, 1.0), _longest(solution, rollouts)
    episodes, seen, cut = list[Episode](), list[tuple[float, float]](), False
    for keys in np.array_split(range(replies), min(rounds, replies)):
        wanted = int(share * len(solution) + 0.5)
        cut |= wanted >= rollouts.sampling.max_tokens
        lengths = dict.fromkeys(keys.tolist(), min(wanted, longest))
        episodes += (new := await _continuations(task, solution, lengths, rollouts, train_prefix))
        if graded := [passes(e, pass_mark) for e in new if e.reward is not None]:
            seen.append((new[0].guidance, sum(graded) / len(graded)))
            share = share_for(target, seen)
    memory[task.id] = share
    return reported(episodes, prefix_cut=cut)


def share_for(target: float, seen: Sequence[tuple[float, float]]) -> float:
    """Where the least-squares curve through (share, pass rate) pairs reaches the target.

    An end that has not been tried is taken to fail with no help, and to pass with all.
    """
    tried = {share for share, _ in seen}
    shares, rates = np.array([*seen, *((end, end) for end in (0, 1) if end not in tried)]).T
    curves = _FLOOR + (1 - _FLOOR) / (1 + np.exp(-_SLOPE * (shares[:, None] - _MIDDLE)))
    best = ((curves - rates[:, None]) ** 2).sum(0).argmin()
    if not _FLOOR[best] < target < 1:
        return float(target == 1)
    odds = (target - _FLOOR[best]) / (1 - target)
    return float(np.clip(_MIDDLE[best] + math.log(odds) / _SLOPE[best], 0, 1))
