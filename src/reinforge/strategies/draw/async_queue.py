"""A part for `strategy.draw` whose rollouts run ahead of training, behind a bounded queue."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from reinforge.config.parts import Result
from reinforge.core.concurrency import gather
from reinforge.core.records import Task
from reinforge.strategies import serialization
from reinforge.strategies.draw.together import RolloutRequest

__all__ = ["async_queue"]


@dataclass
class _Entry:
    request: RolloutRequest
    run: asyncio.Future[Any] | None = None
    began: int = 0  # a step
    ended: float = 0.0  # a time

    def begin(self, work: Awaitable[Any], step: int) -> None:
        async def timed() -> Any:
            found = await work
            self.ended = time.perf_counter()
            return found

        self.cancel()
        self.run, self.began = asyncio.ensure_future(timed()), step

    def cancel(self) -> None:
        if self.run and not self.run.cancel() and not self.run.cancelled():
            self.run.exception()  # it will not be trained on, so nobody needs to hear of it


class RolloutQueue:
    """The tasks that have been chosen and not yet trained on, with their rollouts under way."""

    def __init__(self, depth: int, last_step: int, tasks: Sequence[Task]) -> None:
        self.depth, self.last_step, self._tasks = depth, last_step, tasks
        self.entries: list[_Entry] = []
        self.chosen = Counter[int]()  # tasks so far, by the step that they were chosen for

    @cached_property
    def _pool(self) -> serialization.Pool:
        return serialization.pool_of(self._tasks)

    def state(self) -> Any:
        """The tasks alone: after a resume, they are rolled out again."""
        if not self.entries:
            return None
        jobs = [entry.request.to_json(self._pool) for entry in self.entries]
        return {"jobs": jobs, "chosen": list(self.chosen.items())}

    def restore(self, state: Any) -> None:
        """Whatever is under way is cancelled."""
        for entry in self.entries:
            entry.cancel()
        jobs, chosen = (state["jobs"], state["chosen"]) if state else ((), ())
        self.entries = [_Entry(RolloutRequest.from_json(job, self._pool)) for job in jobs]
        self.chosen = Counter(dict(chosen))


async def async_queue(
    count: int,
    fresh_count: int,
    step: int,
    queue: RolloutQueue,
    choose: Callable[[int, int], Awaitable[list[RolloutRequest]]],
    explore_ahead: Callable[[RolloutRequest, int], Awaitable[Any]],
) -> Result:
    """Take the oldest `count` groups, and keep those of the next `cluster.max_staleness` steps
    under way. That setting chooses this part in place of `all_together`.

    Groups are trained on in the order in which their tasks were chosen. So no token is older than
    the bound, and how long an episode takes has no bearing on whether or when it is trained on.
    """
    reach, redrawn = max(min(queue.depth, queue.last_step - step), 0), 0
    for lead in range(reach + 1):
        due, end = step + lead, count + lead * fresh_count
        while (lack := end - len(queue.entries)) > 0 and (chosen := await choose(lack, due)):
            queue.entries += map(_Entry, chosen)
        for entry in queue.entries[end - fresh_count if lead else 0 : end]:
            # A step that drew less than its share leaves the rest a step late.
            if entry.run is None or due - entry.began > queue.depth:
                redrawn += entry.run is not None
                entry.begin(explore_ahead(entry.request, due), step)
    taken, asked = queue.entries[:count], time.perf_counter()
    found = await gather(entry.run for entry in taken if entry.run)
    del queue.entries[:count]
    waits = [max(asked - entry.ended, 0.0) for entry in taken]
    return Result(found, {"seconds_queued": fmean(waits or [0.0]), "groups_redrawn": redrawn})
