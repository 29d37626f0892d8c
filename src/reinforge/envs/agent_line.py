"""The user's agent at work, with its endpoint beside it on loopback.

Its requests are taken from here and answered, so the policy may be on another machine.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator
from concurrent.futures import CancelledError
from contextlib import asynccontextmanager
from dataclasses import dataclass

from reinforge.envs.calling import Caller, to_the_end, within
from reinforge.envs.endpoint import BadRequest, Json
from reinforge.envs.harness import Harness
from reinforge.envs.scene import as_reward
from reinforge.envs.toolbox import Setup


@dataclass(frozen=True)
class Asked:
    number: int
    body: Json


@dataclass(frozen=True)
class Ended:
    reward: float | None


@dataclass(frozen=True)
class Answer:
    completion: Json | BadRequest
    is_turn: bool = False  # the agent's clock starts again
    at_limit: bool = False  # from now on its clock runs while it waits, too


class AgentLine:
    def __init__(self, harness: Harness, setup: Setup) -> None:
        self._loop, self._numbers = asyncio.get_running_loop(), itertools.count()
        self._asked: asyncio.Queue[Asked | None] = asyncio.Queue()
        self._pending: dict[int, asyncio.Future[Answer]] = {}
        self._served = self._at_limit = False
        self._running = asyncio.ensure_future(self._run(harness, setup))
        self._running.add_done_callback(self._hang_up)

    async def listen(self) -> Asked | Ended:
        """Its next request, or its end. Raises what it raised."""
        return await self._asked.get() or Ended(self._running.result())

    async def reply(self, number: int, answer: Answer) -> None:
        self._served |= answer.is_turn
        self._at_limit |= answer.at_limit
        if waiting := self._pending.pop(number, None):
            waiting.set_result(answer)

    async def stop(self) -> None:
        self._running.cancel()
        await asyncio.gather(self._running, return_exceptions=True)

    async def _run(self, harness: Harness, setup: Setup) -> float | None:
        agent, call, endpoint = harness.agent, Caller(), harness.endpoint
        assert agent is not None
        try:
            with endpoint.serving(self._answer) as key:
                settings = agent.settings_at(setup.step)
                running = call(agent.function, setup.task, endpoint.url, key, **settings)
                return as_reward(
                    await within(harness.seconds, running, self._was_served, self._is_waiting)
                )
        finally:
            call.close()

    def _was_served(self) -> bool:
        """Since this was last asked."""
        served, self._served = self._served, False
        return served

    def _is_waiting(self) -> bool:
        return bool(self._pending) and not self._at_limit

    def _answer(self, body: Json) -> Json:
        """On one of the endpoint's threads."""
        try:
            answer = asyncio.run_coroutine_threadsafe(self._ask(body), self._loop).result()
        except (CancelledError, RuntimeError):
            raise BadRequest("The episode is over.") from None
        if isinstance(answer.completion, BadRequest):
            raise answer.completion
        return answer.completion

    async def _ask(self, body: Json) -> Answer:
        if self._running.done():
            raise asyncio.CancelledError
        asked = Asked(next(self._numbers), body)
        waiting = self._pending[asked.number] = self._loop.create_future()
        self._asked.put_nowait(asked)
        return await waiting

    def _hang_up(self, _: object) -> None:
        while self._pending:
            self._pending.popitem()[1].cancel()
        self._asked.put_nowait(None)


@asynccontextmanager
async def line_to_agent(harness: Harness, setup: Setup) -> AsyncIterator[AgentLine]:
    line = AgentLine(harness, setup)
    try:
        yield line
    finally:
        await to_the_end(line.stop())
