"""Parts for `strategy.draw`: from a number of groups wanted to the groups, through the explorer."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from reinforge.core.concurrency import gather
from reinforge.core.records import Group, Task
from reinforge.strategies.rollouts import Rollouts
from reinforge.strategies.serialization import Pool, task_from_json, task_to_json

__all__ = ["all_together"]


@dataclass(frozen=True)
class RolloutRequest:
    """A task to explore. Its `key` fixes its random numbers, in whichever step it runs."""

    task: Task
    replies: int
    key: tuple[int | str, ...]

    def to_json(self, pool: Pool) -> Any:
        return [task_to_json(self.task, pool), self.replies, self.key]

    @classmethod
    def from_json(cls, value: Any, pool: Pool) -> Self:
        task, replies, key = value
        return cls(task_from_json(task, pool), replies, tuple(key))


Choose = Callable[[int], Awaitable[list[RolloutRequest]]]  # runs `strategy.tasks`
Explore = Callable[[RolloutRequest, Rollouts], Awaitable[Group]]  # runs `strategy.explore`


async def all_together(
    count: int, choose: Choose, explore: Explore, rollouts: Rollouts
) -> list[Group]:
    """Explore `count` tasks side by side, and wait for all of them."""
    return await side_by_side(explore, [(request, rollouts) for request in await choose(count)])


async def side_by_side(
    explore: Explore, work: Iterable[tuple[RolloutRequest, Rollouts]]
) -> list[Group]:
    barrier = GradingBarrier()
    return await gather(
        [barrier.run(partial(explore, request), rollouts) for request, rollouts in work]
    )


class GradingBarrier:
    """Holds grades back until every explorer has some, and then gives them out in order.

    So what an explorer samples after grading never depends on how long the grading took.
    """

    def __init__(self) -> None:
        self._waiting: dict[object, list[asyncio.Event]] = {}  # by explorer, in order

    def run(
        self, explore: Callable[[Rollouts], Awaitable[Group]], rollouts: Rollouts
    ) -> Awaitable[Group]:
        explorer = object()
        self._waiting[explorer] = []

        async def grade(group: Group) -> Group:
            graded = await rollouts.grader(group)
            self._waiting[explorer].append(turn := asyncio.Event())
            self._release_if_due()
            await turn.wait()
            return graded

        async def explored() -> Group:
            try:
                return await explore(replace(rollouts, grader=grade))
            finally:
                del self._waiting[explorer]
                self._release_if_due()

        return explored()

    def _release_if_due(self) -> None:
        if all(self._waiting.values()):
            for turns in self._waiting.values():
                while turns:
                    turns.pop(0).set()
