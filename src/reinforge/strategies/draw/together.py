"""Parts for `strategy.draw`: from a number of groups wanted to the groups, through the explorer."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from reinforge.core.concurrency import gather
from reinforge.core.records import Group, Task
from reinforge.strategies.rollouts import Rollouts

__all__ = ["all_together"]


@dataclass(frozen=True)
class RolloutRequest:
    """A task to explore. Its `key` fixes its random numbers, in whichever step it runs."""

    task: Task
    replies: int
    key: tuple[int | str, ...]


Choose = Callable[[int], Awaitable[list[RolloutRequest]]]  # runs `strategy.tasks`
Explore = Callable[[RolloutRequest, Rollouts], Awaitable[Group]]  # runs `strategy.explore`


async def all_together(
    count: int, choose: Choose, explore: Explore, rollouts: Rollouts
) -> list[Group]:
    """Explore `count` tasks side by side, and wait for all of them."""
    return await side_by_side(explore, [(job, rollouts) for job in await choose(count)])


async def side_by_side(
    explore: Explore, work: Iterable[tuple[RolloutRequest, Rollouts]]
) -> list[Group]:
    rounds = Rounds()
    return await gather([rounds.run(partial(explore, job), rollouts) for job, rollouts in work])


class Rounds:
    """Holds grades back until every explorer has some, and then gives them out in order.

    So what an explorer samples after grading never depends on how long the grading took.
    """

    def __init__(self) -> None:
        self._waiting: dict[object, list[asyncio.Event]] = {}  # by explorer, in order

    def run(
        self, explore: Callable[[Rollouts], Awaitable[Group]], own: Rollouts
    ) -> Awaitable[Group]:
        seat = object()
        self._waiting[seat] = []

        async def grade(group: Group) -> Group:
            graded = await own.grader(group)
            self._waiting[seat].append(turn := asyncio.Event())
            self._release_if_due()
            await turn.wait()
            return graded

        async def explored() -> Group:
            try:
                return await explore(replace(own, grader=grade))
            finally:
                del self._waiting[seat]
                self._release_if_due()

        return explored()

    def _release_if_due(self) -> None:
        if all(self._waiting.values()):
            for turns in self._waiting.values():
                while turns:
                    turns.pop(0).set()
