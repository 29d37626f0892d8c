"""A part for `strategy.draw` that does not wait for the longest replies.

An unfinished group is kept as the tokens that its requests had got. Later its explorer runs again
with the same random keys, so it makes the same requests, and each goes on from where it was.
"""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from reinforge.config.part_info import needs
from reinforge.config.parts import Result
from reinforge.core.concurrency import gather
from reinforge.core.protocols import Reply, Request, Sampler
from reinforge.core.records import Group, Task
from reinforge.objectives.ranges import AboveOne, Count
from reinforge.strategies import serialization
from reinforge.strategies.draw.together import Choose, Explore, GradingBarrier, RolloutRequest
from reinforge.strategies.memory import Memory
from reinforge.strategies.rollouts import Rollouts
from reinforge.strategies.splicing import Decode, joined, remainder, start_of

__all__ = ["first_to_finish"]


@dataclass(eq=False)
class ResumableSampler:
    """A `Sampler` that keeps every reply, finished or not, and never draws a token twice."""

    sampler: Sampler
    decode: Decode
    replies: dict[str, Reply]
    _calls: dict[asyncio.Event, Request] = field(default_factory=dict)  # set when the call ends
    _suspended: bool = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sampler, name)

    async def sample(self, request: Request) -> Reply:
        key = f"{request.seed} {hash(request.ids)}"
        first = self.replies.get(key)
        rest = remainder(request, first) if first else request
        if rest and not self._suspended:
            self._calls[ended := asyncio.Event()] = rest
            try:
                if (reply := await self.sampler.sample(rest)).ids:
                    self.replies[key] = joined(first, reply, self.decode) if first else reply
            finally:
                del self._calls[ended]
                ended.set()
        if self._suspended:
            await asyncio.Future()  # until the explorer is cancelled
        return start_of(self.replies[key], request.sampling.max_tokens)

    async def suspend(self) -> None:
        self._suspended, calls = True, dict(self._calls)
        await self.sampler.interrupt(list(calls.values()))
        for ended in calls:
            await ended.wait()


@dataclass(eq=False)
class _PartialGroup:
    request: RolloutRequest
    since: int  # the step in which it began
    sampler: ResumableSampler

    def to_json(self, pool: serialization.Pool) -> Any:
        replies = {
            key: serialization.reply_to_json(reply) for key, reply in self.sampler.replies.items()
        }
        request = self.request.to_json(pool)
        return {"job": request, "since": self.since, "replies": replies}


class _FirstToFinish:
    """Keeps the first groups that ask for a grade, so that the speed of grading plays no part."""

    def __init__(self, places: int, assured: Sequence[_PartialGroup]) -> None:
        self.placed: list[_PartialGroup] = []
        self.over = asyncio.get_running_loop().create_future()
        self._places, self._assured = places, set(assured)

    async def arrive(self, partial: _PartialGroup) -> None:
        if partial in self.placed:
            return
        if len({*self.placed, *self._assured, partial}) > self._places:
            await asyncio.Future()  # until it is cancelled
        self.placed.append(partial)
        if len(self.placed) == self._places:
            self.over.set_result(None)

    async def run(
        self, partials: Sequence[_PartialGroup], explore: Explore, rollouts: Rollouts
    ) -> list[Group]:
        barrier = GradingBarrier()
        runs = {
            e: asyncio.ensure_future(self._start(e, explore, rollouts, barrier)) for e in partials
        }
        try:
            while not self.over.done():
                live = [self.over, *(run for run in runs.values() if not run.done())]
                for ended in (await asyncio.wait(live, return_when=asyncio.FIRST_COMPLETED))[0]:
                    ended.result()  # an explorer's error
            late = [partial for partial in partials if partial not in self.placed]
            await gather(partial.sampler.suspend() for partial in late)
            for partial in late:
                runs[partial].cancel()
            return await gather(runs[partial] for partial in partials if partial in self.placed)
        finally:
            for run in runs.values():
                run.cancel()
            await asyncio.gather(*runs.values(), return_exceptions=True)

    def _start(
        self, partial: _PartialGroup, explore: Explore, rollouts: Rollouts, barrier: GradingBarrier
    ) -> Any:
        async def grade(group: Group) -> Group:
            await self.arrive(partial)
            return await rollouts.grader(group)

        async def explored(resuming: Rollouts) -> Group:
            group = await explore(partial.request, resuming)
            await self.arrive(partial)  # it may have graded nothing
            return group

        return barrier.run(explored, replace(rollouts, sampler=partial.sampler, grader=grade))


@needs(warns={"partial_overdue": "waited for a group that had reached its `max_age`."})
async def first_to_finish(
    count: int,
    choose: Choose,
    explore: Explore,
    rollouts: Rollouts,
    tasks: Sequence[Task],
    memory: Memory,
    step: int,
    *,
    launch: AboveOne = 2.0,
    max_age: Count = 4,
) -> Result:
    """Explore `launch` times as many tasks as are wanted, and take the first groups to finish. The
    others go on in a later step, under its weights. arXiv:2509.18521

    A group that began `max_age` steps ago is waited for, and counted.
    """
    pool, size = serialization.pool_of(tasks), math.ceil(launch * count)

    def partial(request: RolloutRequest, since: int, replies: dict[str, Reply]) -> _PartialGroup:
        sampler = ResumableSampler(rollouts.sampler, rollouts.chat.decode, replies)
        return _PartialGroup(request, since, sampler)

    partials = []
    for key in sorted(memory)[:size]:
        stored = memory.pop(key)
        request = RolloutRequest.from_json(stored["job"], pool)
        replies = {
            name: serialization.reply_from_json(reply) for name, reply in stored["replies"].items()
        }
        partials.append(partial(request, stored["since"], replies))
    if len(partials) < size:
        partials += [partial(request, step, {}) for request in await choose(size - len(partials))]
    if not partials:
        return Result([])
    overdue = [e for e in partials if step - e.since >= max_age][:count]
    finishers = _FirstToFinish(min(count, len(partials)), overdue)
    groups = await finishers.run(partials, explore, rollouts)
    late = [partial for partial in partials if partial not in finishers.placed]
    for e in late:
        memory[" ".join(f"{word:>10}" for word in e.request.key)] = e.to_json(pool)
    versions = [
        {version for turn in episode.turns if turn.draw for version in turn.draw.versions}
        for group in groups
        for episode in group.episodes
    ]
    metrics = {
        "partial_tokens": sum(len(r.ids) for e in late for r in e.sampler.replies.values()),
        "partial_mixed": sum(len(seen) > 1 for seen in versions) / max(len(versions), 1),
        "partial_overdue": len(overdue),
    }
    return Result(groups, metrics)
