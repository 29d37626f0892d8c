"""Many samplers behind the protocol of one. It outlives the death of any of them."""

import asyncio
import itertools
import logging
import pickle
from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from reinforge.cluster.actor import RemoteError
from reinforge.cluster.router import Router
from reinforge.cluster.sampler_service import Begin, Cancel, Interrupt, Order, Outcome
from reinforge.cluster.worker import LearnerLost, Worker, WorkerLost, WorkerTimeout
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
class _Pending:
    order: Begin
    future: asyncio.Future[Any]
    replica: "_Replica | None" = None
    version: int = 0  # that its sampler had confirmed when it was sent
    tries: int = 0
    interrupted: bool = False


@dataclass(eq=False)
class _Replica:
    worker: Worker  # which holds a `SamplerService`
    version: int = 0
    pending: dict[int, _Pending] = field(default_factory=dict)
    orders: list[Order] = field(default_factory=list)
    has_orders: asyncio.Event = field(default_factory=asyncio.Event)
    sending: asyncio.Lock = field(default_factory=asyncio.Lock)  # Ray may reorder calls


_Work = Callable[[_Replica], Awaitable[None]]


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
        self._replicas = [_Replica(worker) for worker in workers]  # those that can serve
        self._restart, self._timeout, self._router = restart, timeout, Router[_Replica](together)
        self._pending: dict[int, _Pending] = {}
        self._numbers = itertools.count()
        self._weights: Weights | None = None  # none are published yet, and samplers load their own
        self._tasks: set[asyncio.Task[None]] = set()
        self._replacing: set[asyncio.Task[None]] = set()
        self._is_listening, self._absent, self._colocated = False, absent, colocated
        self._error: Exception | None = None

    @property
    def workers(self) -> list[Worker]:
        return [replica.worker for replica in self._replicas]

    async def sample(self, request: Request) -> Reply:
        return await self._submit(request, None)

    async def score(self, request: Request, ids: Sequence[int]) -> Draw:
        return await self._submit(request, tuple(ids))

    async def interrupt(self, requests: Collection[Request]) -> None:
        ended = set(map(id, requests))
        for number, pending in self._pending.items():
            if id(pending.order.request) in ended and pending.order.given is None:
                pending.interrupted = True
                if pending.replica:
                    self._order(pending.replica, Interrupt(number))
                else:
                    self._route(pending)

    async def refresh(self, weights: Weights) -> None:
        """When this returns, no sampler draws from older weights."""
        self._weights = weights
        await self._on_each(lambda replica: self._send_weights(replica, weights))

    async def release(self) -> None:
        if self._colocated and self._replacing:  # it must not load beside an update
            await asyncio.wait(self._replacing, timeout=self._timeout)
        await self._on_each(lambda replica: self._call(replica, "free its memory", "release"))

    def close(self) -> None:
        """Stop listening, so that the workers can be ended. The end of the loop does this too."""
        for task in self._tasks:
            task.cancel()

    async def _submit(self, request: Request, given: tuple[int, ...] | None) -> Any:
        self._begin()
        order = Begin(next(self._numbers), request, given)
        pending = self._pending[order.number] = _Pending(order, asyncio.Future())
        self._route(pending)
        try:
            return await pending.future
        finally:
            del self._pending[order.number]
            if pending.replica and pending.replica.pending.pop(order.number, None):
                self._order(pending.replica, Cancel(order.number))

    def _route(self, pending: _Pending) -> None:
        """With no sampler to serve it, it waits for a replacement."""
        request = pending.order.request
        if pending.future.done():
            return
        if pending.interrupted:
            draw = Draw(request.sampling, (), (), (), context=hash(request.ids))
            pending.future.set_result(Reply((), Finish.LENGTH, draw))
        elif loads := {replica: len(replica.pending) for replica in self._replicas}:
            pending.replica = replica = self._router.choose(request.ids, loads)
            pending.version, pending.tries = replica.version, pending.tries + 1
            replica.pending[pending.order.number] = pending
            self._order(replica, pending.order)

    def _order(self, replica: _Replica, order: Order) -> None:
        replica.orders.append(order)
        replica.has_orders.set()

    async def _send_loop(self, replica: _Replica) -> None:
        while await replica.has_orders.wait() and replica in self._replicas:
            for _ in range(_LOOP_TURNS):
                await asyncio.sleep(0)
            replica.has_orders.clear()
            await self._send(replica)

    async def _send(self, replica: _Replica) -> None:
        async with replica.sending:
            orders, replica.orders = replica.orders, []
            if orders:
                await self._reach(replica, "take", orders)

    async def _receive_loop(self, replica: _Replica) -> None:
        while replica in self._replicas:
            patience = min(_HEARTBEAT, self._timeout / 4)
            outcomes = pickle.loads(await self._reach(replica, "outcomes", patience))
            for number, outcome in outcomes.items():
                if (pending := replica.pending.get(number)) and not pending.future.done():
                    self._deliver(replica, pending, outcome)
                    del replica.pending[number]

    def _deliver(self, replica: _Replica, pending: _Pending, outcome: Outcome) -> None:
        if isinstance(outcome, RemoteError):
            if isinstance(error := replica.worker.error_of(outcome), _LOST):
                raise error
            pending.future.set_exception(error)
            return
        request = pending.order.request
        draw = outcome.draw if isinstance(outcome, Reply) else outcome
        if (oldest := min(draw.versions, default=pending.version)) < pending.version:
            raise ReinforgeError(
                f"The {replica.worker} drew from the weights of step {oldest} after it had taken "
                f"those of step {pending.version}."
            )
        draw = replace(draw, sampling=request.sampling)  # the caller's own, and not a copy
        if isinstance(outcome, Reply):
            self.tokens_generated += len(outcome.ids)
            self._router.remember(request.ids + outcome.ids, replica)  # for the episode's next turn
            pending.future.set_result(replace(outcome, draw=draw))
        else:
            pending.future.set_result(draw)

    async def _reach(self, replica: _Replica, method: str, argument: object) -> Any:
        """A call that is answered at once, unless the sampler hangs."""
        try:
            return await replica.worker.call(method, argument).result(self._timeout)
        except WorkerTimeout as error:
            raise WorkerLost(str(error)) from None

    async def _call(self, replica: _Replica, doing: str, method: str, *args: object) -> None:
        await self._send(replica)  # so that what was cancelled is not computed again
        await replica.worker.call(method, *args).result(self._timeout, doing, grace=_GRACE)

    async def _send_weights(self, replica: _Replica, weights: Weights) -> None:
        await self._call(replica, f"take the weights of step {weights.version}", "refresh", weights)
        replica.version = weights.version

    async def _on_each(self, work: _Work) -> None:
        self._begin()
        self._router.forget()
        await gather([self._guarded(replica, work) for replica in self._replicas])

    async def _guarded(self, replica: _Replica, work: _Work) -> None:
        try:
            await work(replica)
        except _LOST as error:
            if replica in self._replicas:
                self._lose(replica, error)

    def _lose(self, replica: _Replica, error: Exception) -> None:
        self._replicas.remove(replica)
        replica.worker.kill()
        replica.has_orders.set()  # ends `_send_loop`
        orphans, replica.pending = list(replica.pending.values()), {}
        log.warning("%s Starting another, and reissuing %d requests.", error, len(orphans))
        for pending in orphans:
            pending.replica = None
            if pending.tries >= _TRIES and not pending.future.done():
                what = f"{pending.tries} samplers were lost in turn with the same request."
                pending.future.set_exception(ReinforgeError(f"{what} {error}"))
            self._route(pending)
        self._replacing.add(self._spawn(self._replace(replica.worker.index)))
        self.on_change()

    async def _replace(self, index: int) -> None:
        """While other samplers carry the run, it tries for ever: a node may yet come back."""
        for attempt in itertools.count(1):
            try:
                replica, given = _Replica(await self._restart(index)), None
                while self._weights and given is not self._weights:
                    await self._send_weights(replica, given := self._weights)
                break
            except LearnerLost:
                raise
            except ReinforgeError as error:
                if not (self._replicas or (isinstance(error, _LOST) and attempt < _TRIES)):
                    raise
                log.warning("Sampler %d is not yet replaced. %s", index, error)
                await asyncio.sleep(min(2.0 ** min(attempt, 8), self._timeout))
        self._replicas.append(replica)
        self._start_loops(replica)
        for pending in self._pending.values():
            if pending.replica is None:
                self._route(pending)
        self.on_change()

    def _begin(self) -> None:
        if self._error:
            raise self._error
        if not self._is_listening:
            self._is_listening = True
            for replica in self._replicas:
                self._start_loops(replica)
            for index in self._absent:
                self._spawn(self._replace(index))

    def _start_loops(self, replica: _Replica) -> None:
        self._spawn(self._guarded(replica, self._send_loop))
        self._spawn(self._guarded(replica, self._receive_loop))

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
            for pending in self._pending.values():
                if not pending.future.done():
                    pending.future.set_exception(error)
