"""Many samplers behind the protocol of one. It outlives the death of any of them."""

import asyncio
import itertools
import logging
import pickle
from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from reinforge.cluster.actor import Failure
from reinforge.cluster.errors import LearnerLost, WorkerLost
from reinforge.cluster.router import Router
from reinforge.cluster.sampler_service import Begin, Cancel, Interrupt, Order, Outcome
from reinforge.cluster.worker import Late, Worker
from reinforge.core.concurrency import gather
from reinforge.core.errors import ReinforgeError, SamplerLost
from reinforge.core.protocols import Reply, Request, Weights
from reinforge.core.records import Draw, Finish

_LOST = (WorkerLost, SamplerLost)
_TRIES = 4  # of one request, and of starting the only sampler
_LOOP_TURNS = 8  # given to other coroutines before orders leave, so that a batch leaves together
_HEARTBEAT = 1.0  # seconds between a sampler's answers, at most
_GRACE = 5.0  # seconds for a sampler that bounds its own waits to give the cause
log = logging.getLogger("reinforge")


@dataclass(eq=False)
class _Asked:
    order: Begin
    future: asyncio.Future[Any]
    member: "_Member | None" = None
    version: int = 0  # that its sampler had confirmed when it was sent
    tries: int = 0
    interrupted: bool = False


@dataclass(eq=False)
class _Member:
    worker: Worker  # which holds a `Service`
    version: int = 0
    asked: dict[int, _Asked] = field(default_factory=dict)
    orders: list[Order] = field(default_factory=list)
    has_orders: asyncio.Event = field(default_factory=asyncio.Event)
    sending: asyncio.Lock = field(default_factory=asyncio.Lock)  # Ray may reorder calls


_Work = Callable[[_Member], Awaitable[None]]


class SamplerPool:
    """It serves one event loop. `restart` gives a new worker for the index of one that was lost,
    or is `absent` from the start.

    A request is held by one sampler at a time, and whatever a lost sampler still sends is ignored.
    Its seed goes with it, so it draws the same tokens wherever it ends up.
    """

    def __init__(
        self,
        workers: Sequence[Worker],
        restart: Callable[[int], Awaitable[Worker]],
        timeout: float,
        together: int,
        absent: Sequence[int] = (),
        colocated: bool = False,
    ) -> None:
        self.tokens_generated = 0  # in the replies that were delivered
        self.on_change: Callable[[], None] = lambda: None  # of `workers`
        self._members = [_Member(worker) for worker in workers]  # those that can serve
        self._restart, self._timeout, self._router = restart, timeout, Router[_Member](together)
        self._asked: dict[int, _Asked] = {}
        self._numbers = itertools.count()
        self._weights: Weights | None = None  # none are published yet, and samplers load their own
        self._tasks: set[asyncio.Task[None]] = set()
        self._replacing: set[asyncio.Task[None]] = set()
        self._is_listening, self._absent, self._colocated = False, absent, colocated
        self._error: Exception | None = None

    @property
    def workers(self) -> list[Worker]:
        return [member.worker for member in self._members]

    async def sample(self, request: Request) -> Reply:
        return await self._ask(request, None)

    async def score(self, request: Request, ids: Sequence[int]) -> Draw:
        return await self._ask(request, tuple(ids))

    async def interrupt(self, requests: Collection[Request]) -> None:
        ended = set(map(id, requests))
        for number, asked in self._asked.items():
            if id(asked.order.request) in ended and asked.order.given is None:
                asked.interrupted = True
                if asked.member:
                    self._order(asked.member, Interrupt(number))
                else:
                    self._route(asked)

    async def refresh(self, weights: Weights) -> None:
        """When this returns, no sampler draws from older weights."""
        self._weights = weights
        await self._on_each(lambda member: self._give(member, weights))

    async def release(self) -> None:
        if self._colocated and self._replacing:  # it must not load beside an update
            await asyncio.wait(self._replacing, timeout=self._timeout)
        await self._on_each(lambda member: self._call(member, "free its memory", "release"))

    def close(self) -> None:
        """Stop listening, so that the workers can be ended. The end of the loop does this too."""
        for task in self._tasks:
            task.cancel()

    async def _ask(self, request: Request, given: tuple[int, ...] | None) -> Any:
        self._begin()
        order = Begin(next(self._numbers), request, given)
        asked = self._asked[order.number] = _Asked(order, asyncio.Future())
        self._route(asked)
        try:
            return await asked.future
        finally:
            del self._asked[order.number]
            if asked.member and asked.member.asked.pop(order.number, None):
                self._order(asked.member, Cancel(order.number))

    def _route(self, asked: _Asked) -> None:
        """With no sampler to serve it, it waits for a replacement."""
        request = asked.order.request
        if asked.future.done():
            return
        if asked.interrupted:
            draw = Draw(request.sampling, (), (), (), context=hash(request.ids))
            asked.future.set_result(Reply((), Finish.LENGTH, draw))
        elif loads := {member: len(member.asked) for member in self._members}:
            asked.member = member = self._router.choose(request.ids, loads)
            asked.version, asked.tries = member.version, asked.tries + 1
            member.asked[asked.order.number] = asked
            self._order(member, asked.order)

    def _order(self, member: _Member, order: Order) -> None:
        member.orders.append(order)
        member.has_orders.set()

    async def _speak(self, member: _Member) -> None:
        while await member.has_orders.wait() and member in self._members:
            for _ in range(_LOOP_TURNS):
                await asyncio.sleep(0)
            member.has_orders.clear()
            await self._send(member)

    async def _send(self, member: _Member) -> None:
        async with member.sending:
            orders, member.orders = member.orders, []
            if orders:
                await self._reach(member, "take", orders)

    async def _listen(self, member: _Member) -> None:
        while member in self._members:
            patience = min(_HEARTBEAT, self._timeout / 4)
            outcomes = pickle.loads(await self._reach(member, "outcomes", patience))
            for number, outcome in outcomes.items():
                if (asked := member.asked.get(number)) and not asked.future.done():
                    self._deliver(member, asked, outcome)
                    del member.asked[number]

    def _deliver(self, member: _Member, asked: _Asked, outcome: Outcome) -> None:
        if isinstance(outcome, Failure):
            if isinstance(error := member.worker.error_of(outcome), _LOST):
                raise error
            asked.future.set_exception(error)
            return
        request, draw = asked.order.request, outcome.draw if isinstance(outcome, Reply) else outcome
        if (oldest := min(draw.versions, default=asked.version)) < asked.version:
            raise ReinforgeError(
                f"The {member.worker} drew from the weights of step {oldest} after it had taken "
                f"those of step {asked.version}."
            )
        draw = replace(draw, sampling=request.sampling)  # the caller's own, and not a copy
        if isinstance(outcome, Reply):
            self.tokens_generated += len(outcome.ids)
            self._router.remember(request.ids + outcome.ids, member)  # for the episode's next turn
            asked.future.set_result(replace(outcome, draw=draw))
        else:
            asked.future.set_result(draw)

    async def _reach(self, member: _Member, method: str, argument: object) -> Any:
        """A call that is answered at once, unless the sampler hangs."""
        try:
            return await member.worker.call(method, argument).result(self._timeout)
        except Late as error:
            raise WorkerLost(str(error)) from None

    async def _call(self, member: _Member, doing: str, method: str, *args: object) -> None:
        await self._send(member)  # so that what was cancelled is not computed again
        await member.worker.call(method, *args).result(self._timeout, doing, grace=_GRACE)

    async def _give(self, member: _Member, weights: Weights) -> None:
        await self._call(member, f"take the weights of step {weights.version}", "refresh", weights)
        member.version = weights.version

    async def _on_each(self, work: _Work) -> None:
        self._begin()
        self._router.forget()
        await gather([self._watching(member, work) for member in self._members])

    async def _watching(self, member: _Member, work: _Work) -> None:
        try:
            await work(member)
        except _LOST as error:
            if member in self._members:
                self._lose(member, error)

    def _lose(self, member: _Member, error: Exception) -> None:
        self._members.remove(member)
        member.worker.kill()
        member.has_orders.set()  # ends `_speak`
        orphans, member.asked = list(member.asked.values()), {}
        log.warning("%s Starting another, and reissuing %d requests.", error, len(orphans))
        for asked in orphans:
            asked.member = None
            if asked.tries >= _TRIES and not asked.future.done():
                what = f"{asked.tries} samplers were lost in turn with the same request."
                asked.future.set_exception(ReinforgeError(f"{what} {error}"))
            self._route(asked)
        self._replacing.add(self._spawn(self._replace(member.worker.index)))
        self.on_change()

    async def _replace(self, index: int) -> None:
        """While other samplers carry the run, it tries for ever: a node may yet come back."""
        for attempt in itertools.count(1):
            try:
                member, given = _Member(await self._restart(index)), None
                while self._weights and given is not self._weights:
                    await self._give(member, given := self._weights)
                break
            except LearnerLost:
                raise
            except ReinforgeError as error:
                if not (self._members or (isinstance(error, _LOST) and attempt < _TRIES)):
                    raise
                log.warning("Sampler %d is not yet replaced. %s", index, error)
                await asyncio.sleep(min(2.0 ** min(attempt, 8), self._timeout))
        self._members.append(member)
        self._attend(member)
        for asked in self._asked.values():
            if asked.member is None:
                self._route(asked)
        self.on_change()

    def _begin(self) -> None:
        if self._error:
            raise self._error
        if not self._is_listening:
            self._is_listening = True
            for member in self._members:
                self._attend(member)
            for index in self._absent:
                self._spawn(self._replace(index))

    def _attend(self, member: _Member) -> None:
        self._spawn(self._watching(member, self._speak))
        self._spawn(self._watching(member, self._listen))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        """An error in the background is that of every request, now and later."""
        self._tasks.discard(task)
        self._replacing.discard(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._error = self._error or error
            for asked in self._asked.values():
                if not asked.future.done():
                    asked.future.set_exception(error)
