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
from reinforge.strategies.draw.together import Choose, Explore, RolloutRequest, Rounds
from reinforge.strategies.memory import Memory
from reinforge.strategies.rollouts import Rollouts
from reinforge.strategies.splicing import Decode, joined, remainder, start_of

__all__ = ["first_to_finish"]


@dataclass(eq=False)
class Journal:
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
class _Entrant:
    job: RolloutRequest
    since: int  # the step in which it began
    journal: Journal

    def to_json(self, pool: serialization.Pool) -> Any:
        replies = {
            key: serialization.reply_to_json(reply) for key, reply in self.journal.replies.items()
        }
        job = [serialization.task_to_json(self.job.task, pool), self.job.replies, self.job.key]
        return {"job": job, "since": self.since, "replies": replies}


class _Race:
    """The first to ask for a grade get the places. So the grader's speed plays no part."""

    def __init__(self, places: int, assured: Sequence[_Entrant]) -> None:
        self.placed: list[_Entrant] = []
        self.over = asyncio.get_running_loop().create_future()
        self._places, self._assured = places, set(assured)

    async def arrive(self, entrant: _Entrant) -> None:
        if entrant in self.placed:
            return
        if len({*self.placed, *self._assured, entrant}) > self._places:
            await asyncio.Future()  # until it is cancelled
        self.placed.append(entrant)
        if len(self.placed) == self._places:
            self.over.set_result(None)

    async def run(
        self, entrants: Sequence[_Entrant], explore: Explore, rollouts: Rollouts
    ) -> list[Group]:
        rounds = Rounds()
        runs = {
            e: asyncio.ensure_future(self._start(e, explore, rollouts, rounds)) for e in entrants
        }
        try:
            while not self.over.done():
                live = [self.over, *(run for run in runs.values() if not run.done())]
                for ended in (await asyncio.wait(live, return_when=asyncio.FIRST_COMPLETED))[0]:
                    ended.result()  # an explorer's error
            late = [entrant for entrant in entrants if entrant not in self.placed]
            await gather(entrant.journal.suspend() for entrant in late)
            for entrant in late:
                runs[entrant].cancel()
            return await gather(runs[entrant] for entrant in entrants if entrant in self.placed)
        finally:
            for run in runs.values():
                run.cancel()
            await asyncio.gather(*runs.values(), return_exceptions=True)

    def _start(
        self, entrant: _Entrant, explore: Explore, rollouts: Rollouts, rounds: Rounds
    ) -> Any:
        async def grade(group: Group) -> Group:
            await self.arrive(entrant)
            return await rollouts.grader(group)

        async def explored(own: Rollouts) -> Group:
            group = await explore(entrant.job, own)
            await self.arrive(entrant)  # it may have graded nothing
            return group

        return rounds.run(explored, replace(rollouts, sampler=entrant.journal, grader=grade))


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

    def entrant(job: RolloutRequest, since: int, replies: dict[str, Reply]) -> _Entrant:
        return _Entrant(job, since, Journal(rollouts.sampler, rollouts.chat.decode, replies))

    entrants = []
    for key in sorted(memory)[:size]:
        own = memory.pop(key)
        task, number, path = own["job"]
        job = RolloutRequest(serialization.task_from_json(task, pool), number, tuple(path))
        replies = {
            name: serialization.reply_from_json(reply) for name, reply in own["replies"].items()
        }
        entrants.append(entrant(job, own["since"], replies))
    if len(entrants) < size:
        entrants += [entrant(job, step, {}) for job in await choose(size - len(entrants))]
    if not entrants:
        return Result([])
    overdue = [e for e in entrants if step - e.since >= max_age][:count]
    race = _Race(min(count, len(entrants)), overdue)
    groups = await race.run(entrants, explore, rollouts)
    late = [entrant for entrant in entrants if entrant not in race.placed]
    for e in late:
        memory[" ".join(f"{word:>10}" for word in e.job.key)] = e.to_json(pool)
    versions = [
        {version for turn in episode.turns if turn.draw for version in turn.draw.versions}
        for group in groups
        for episode in group.episodes
    ]
    metrics = {
        "partial_tokens": sum(len(r.ids) for e in late for r in e.journal.replies.values()),
        "partial_mixed": sum(len(own) > 1 for own in versions) / max(len(versions), 1),
        "partial_overdue": len(overdue),
    }
    return Result(groups, metrics)
