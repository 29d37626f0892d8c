"""Parts for `strategy.tasks` that order each pass over the tasks by what is known of them."""

import heapq
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from reinforge.config.parts import Result
from reinforge.core.records import Task
from reinforge.core.seeds import derive_seed
from reinforge.objectives.ranges import Count, PositiveShare
from reinforge.strategies.memory import Memory

__all__ = ["by_answer_entropy", "hardest_tasks"]


def by_answer_entropy(
    tasks: Sequence[Task],
    count: int,
    group_size: int,
    seed: int,
    shuffle: bool,
    answer_entropy: Mapping[str, float],
    memory: Memory,
) -> list[tuple[Task, int]]:
    """Each epoch goes from the tasks whose answers agreed most to those whose agreed least.

    `answer_entropy` is the memory of a `track_answer_entropy` part with that label. Tasks that it
    has not seen come first.
    """

    def order(_: int) -> list[int]:
        return sorted(
            range(len(tasks)),
            key=lambda i: (
                answer_entropy.get(tasks[i].id, -1),
                derive_seed(seed, i) if shuffle else i,
            ),
        )

    return [(tasks[index], group_size) for index in _in_passes(order, count, memory)]


def hardest_tasks(
    tasks: Sequence[Task],
    count: int,
    group_size: int,
    seed: int,
    shuffle: bool,
    pass_rate: Mapping[str, float],
    memory: Memory,
    *,
    keep: PositiveShare = 0.5,
    fewest: Count = 25,
) -> Result:
    """The first pass has every task. Each later one has `keep` times as many, down to `fewest`:
    those with the lowest pass rates, so a task that is learned makes way for the next hardest.

    `pass_rate` is the memory of a `track_pass_rate` part with that label.
    """

    def order(number: int) -> list[int]:
        size = max(round(len(tasks) * keep**number), fewest, count)
        rng = np.random.default_rng(derive_seed(seed, "hardest", number))
        indices = rng.permutation(len(tasks)).tolist() if shuffle else list(range(len(tasks)))
        hardest = set(heapq.nsmallest(size, indices, key=lambda i: pass_rate.get(tasks[i].id, 0)))
        return [index for index in indices if index in hardest]

    chosen = [(tasks[index], group_size) for index in _in_passes(order, count, memory)]
    return Result(chosen, {"tasks_in_focus": len(memory["order"])})


def _in_passes(order: Callable[[int], list[int]], count: int, memory: Memory) -> list[int]:
    """The next indices. `order` is asked at the start of each pass, which it is told from 0."""
    passes, position = memory.get("at", (0, 0))
    chosen = list[int]()
    while len(chosen) < count:
        if position == len(memory.get("order", ())):
            memory["order"], passes, position = order(passes), passes + 1, 0
        chosen += (more := memory["order"][position : position + count - len(chosen)])
        position += len(more)
    memory["at"] = passes, position
    return chosen
