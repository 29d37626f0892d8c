"""Parts for `strategy.tasks`: which tasks to roll out next, as (task, replies) pairs."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reinforge.config.parts import Result
from reinforge.config.schedules import value_at
from reinforge.core.errors import UserError
from reinforge.core.records import Task
from reinforge.core.seeds import derive_seed

__all__ = ["in_epochs"]


def in_epochs(
    tasks: Sequence[Task],
    count: int,
    group_size: int,
    seed: int,
    shuffle: bool,
    weights: Mapping[str, Any],
    step: int,
    state: Any,
) -> Result:
    """Every task once per epoch. A batch may span two epochs.

    In a mix, each source has epochs of its own, and gives its weight's share of the tasks.
    """
    if not weights:
        start = state or 0
        chosen = [_visit(tasks, n, shuffle, seed, "order") for n in range(start, start + count)]
        return Result([(task, group_size) for task in chosen], state=start + count)
    pools: dict[str, list[Task]] = {name: [] for name in sorted(weights)}
    for task in tasks:
        pools[task.source].append(task)
    shares = _shares(weights, pools, step)
    visits = dict(state["visits"]) if state else dict.fromkeys(pools, 0)
    owed = dict(state["owed"]) if state else dict.fromkeys(pools, 0.0)
    chosen = []
    for _ in range(count):
        # The source furthest behind its share goes next, so even a small batch has the blend.
        for name, share in shares.items():
            owed[name] += share
        name = max(shares, key=owed.__getitem__)
        chosen.append(_visit(pools[name], visits[name], shuffle, seed, "order", name))
        owed[name] -= 1
        visits[name] += 1
    return Result([(task, group_size) for task in chosen], state={"visits": visits, "owed": owed})


def _shares(
    weights: Mapping[str, Any], pools: Mapping[str, Sequence[Task]], step: int
) -> dict[str, float]:
    now = {name: weight for name in pools if (weight := value_at(weights[name], step)) > 0}
    if not now:
        raise UserError(f"Every weight in data.mix is 0 at step {step}. Raise one.")
    for name in now:
        if not pools[name]:
            raise UserError(
                f"data.mix.{name} has no task left to train on: all are held out or too long. "
                "Add some, or remove the source."
            )
    return {name: weight / sum(now.values()) for name, weight in now.items()}


def _visit(tasks: Sequence[Task], visit: int, shuffle: bool, *path: int | str) -> Task:
    epoch, index = divmod(visit, len(tasks))
    return tasks[_order(derive_seed(*path, epoch), len(tasks))[index] if shuffle else index]


@functools.lru_cache(maxsize=32)
def _order(seed: int, size: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(size)
