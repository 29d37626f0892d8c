"""Rollouts that run ahead of training, behind a bounded queue.

A group begins at most `depth` steps before its own, and groups are trained on in the order in
which their tasks were chosen. So no token is older than the bound, and how long an episode takes
has no bearing on whether or when it is trained on.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Generic, TypeVar, cast

from reinforge.config.needs import needs_of
from reinforge.config.settings import Settings
from reinforge.core.concurrency import gather
from reinforge.core.errors import UserError
from reinforge.core.protocols import Reply, Request, Sampler
from reinforge.core.records import Batch, Metrics, Task
from reinforge.strategies import serialization
from reinforge.strategies.draw.together import RolloutRequest, all_together
from reinforge.strategies.rollouts import Rollouts
from reinforge.strategies.strategy import Strategy

T = TypeVar("T")
_CURE = "Set cluster.max_staleness=0"


@dataclass
class _Entry(Generic[T]):
    job: RolloutRequest
    run: asyncio.Future[T] | None = None
    began: int = 0  # a step
    ended: float = 0.0  # a time

    def begin(self, work: Awaitable[T], step: int) -> None:
        async def timed() -> T:
            found = await work
            self.ended = time.perf_counter()
            return found

        self.cancel()
        self.run, self.began = asyncio.ensure_future(timed()), step

    def cancel(self) -> None:
        if self.run and not self.run.cancel() and not self.run.cancelled():
            self.run.exception()  # it will not be trained on, so nobody needs to hear of it


class RolloutQueue(Generic[T]):
    """The tasks that have been chosen and not yet trained on, with their rollouts under way."""

    def __init__(self, depth: int, last_step: int, tasks: Sequence[Task]) -> None:
        self.depth, self._last_step, self._tasks = depth, last_step, tasks
        self._entries: list[_Entry[T]] = []
        self._chosen = Counter[int]()  # for each step, so far

    @cached_property
    def _pool(self) -> serialization.Pool:
        return serialization.pool_of(self._tasks)

    async def take(
        self,
        count: int,
        step: int,
        size: int,
        choose: Callable[[int, int, int], Awaitable[list[RolloutRequest]]],
        explore: Callable[[RolloutRequest, int], Awaitable[T]],
    ) -> tuple[list[T], Metrics]:
        """The oldest `count`, with `size` more under way for each step that is within reach.

        `choose` is given a count, the step that they are for, and how many that step has had.
        `explore` is given a job and its step.
        """
        reach, redrawn = max(min(self.depth, self._last_step - step), 0), 0
        for lead in range(reach + 1):
            due, end = step + lead, count + lead * size
            while (lack := end - len(self._entries)) > 0:
                if not (jobs := await choose(lack, due, self._chosen[due])):
                    break
                self._chosen[due] += len(jobs)
                self._entries += map(_Entry, jobs)
            for entry in self._entries[end - size if lead else 0 : end]:
                # A step that drew less than its share leaves the rest a step late.
                if entry.run is None or due - entry.began > self.depth:
                    redrawn += entry.run is not None
                    entry.begin(explore(entry.job, due), step)
        taken, asked = self._entries[:count], time.perf_counter()
        found = await gather(entry.run for entry in taken if entry.run)
        del self._entries[:count]
        self._chosen.pop(step - 1, None)
        waits = [max(asked - entry.ended, 0.0) for entry in taken]
        return found, {"seconds_queued": fmean(waits or [0.0]), "groups_redrawn": redrawn}

    def state(self) -> Any:
        """The tasks alone: after a resume, they are rolled out again."""
        if not self._entries:
            return None
        jobs = (entry.job for entry in self._entries)
        return {
            "jobs": [
                [serialization.task_to_json(j.task, self._pool), j.replies, j.key] for j in jobs
            ],
            "chosen": list(self._chosen.items()),
        }

    def restore(self, state: Any) -> None:
        """Whatever is under way is cancelled."""
        for entry in self._entries:
            entry.cancel()
        self._entries, self._chosen = [], Counter(dict(state["chosen"] if state else ()))
        for task, replies, key in state["jobs"] if state else ():
            job = RolloutRequest(
                serialization.task_from_json(task, self._pool), replies, tuple(key)
            )
            self._entries.append(_Entry(job))


@dataclass(eq=False)
class _Counting:
    sampler: Sampler
    tokens_generated: int = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sampler, name)

    async def sample(self, request: Request) -> Reply:
        reply = await self.sampler.sample(request)
        self.tokens_generated += len(reply.ids)
        return reply


def counting(rollouts: Rollouts) -> Rollouts:
    """With a sampler that counts only their own tokens, as others sample at the same time."""
    return replace(rollouts, sampler=cast(Sampler, _Counting(rollouts.sampler)))


def staleness_metrics(batch: Batch, version: int, bound: int, strategy: Strategy) -> Metrics:
    """Of a batch that weights of this version are to learn from. One above the bound is refused."""
    turns = (turn for group in batch.groups for e in group.episodes for turn in e.turns)
    ages = [version - own for turn in turns if turn.draw for own in turn.draw.versions]
    if (oldest := max(ages, default=0)) > bound:
        keepers = [str(part) for part in strategy.parts if {"memory", "state"} & {*part.inputs}]
        raise UserError(
            f"The batch has a token from {oldest} steps ago, and cluster.max_staleness = {bound}. "
            f"A part that remembers may have kept it: {', '.join(keepers)}. {_CURE}, or remove "
            "that part."
        )
    return {"staleness_mean": fmean(ages or [0]), "staleness_max": oldest}


def refuse_signals(explorer: str, *_: object) -> Any:
    raise UserError(
        f"{explorer} reads the learner's signals, and under cluster.max_staleness it runs during "
        f"the update. {_CURE}, or choose another explorer."
    )


def refuse_running_ahead(settings: Settings, strategy: Strategy) -> None:
    if not settings.max_staleness:
        return
    if settings.offline.examples:
        raise UserError(
            f"offline.examples = {settings.offline.examples} trains on fixed replies, so no "
            f"rollouts can run ahead. {_CURE}."
        )
    if strategy.draw.function is not all_together:
        raise UserError(
            f"{strategy.draw} decides when groups are drawn, and so does cluster.max_staleness. "
            f"{_CURE}, or strategy.draw=all_together."
        )
    for part in strategy.parts:
        if needs_of(part).synchronous:
            raise UserError(
                f"{part} trains on replies of earlier steps, which would be older than "
                f"cluster.max_staleness allows. {_CURE}, or {part.key}=none."
            )
