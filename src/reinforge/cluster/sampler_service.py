"""A sampler as its worker offers it: orders come in batches, and outcomes go back in batches."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ray import cloudpickle

from reinforge.cluster.actor import RemoteError, awaited, failure_of
from reinforge.core.protocols import Reply, Request, Sampler, Weights
from reinforge.core.records import Draw

Outcome = Reply | Draw | RemoteError


@dataclass(frozen=True)
class Begin:
    number: int
    request: Request
    given: tuple[int, ...] | None = None  # to be scored, in place of sampling


@dataclass(frozen=True)
class Interrupt:
    number: int


@dataclass(frozen=True)
class Cancel:
    number: int


Order = Begin | Interrupt | Cancel


class SamplerService:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._running: dict[int, tuple[Request, asyncio.Task[None]]] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._has_outcomes = asyncio.Event()

    @classmethod
    async def of(cls, factory: Callable[[], Any]) -> "SamplerService":
        return cls(await awaited(factory))

    async def take(self, orders: Sequence[Order]) -> None:
        for order in orders:
            if isinstance(order, Begin):
                self._running[order.number] = order.request, asyncio.create_task(self._run(order))
        await asyncio.sleep(0)  # so that the sampler has heard of those that are to be ended
        ended = [o for o in orders if not isinstance(o, Begin) and o.number in self._running]
        requests = [self._running[o.number][0] for o in ended if isinstance(o, Interrupt)]
        for order in ended:
            if isinstance(order, Cancel):
                self._running[order.number][1].cancel()
        if requests:
            await self._sampler.interrupt(requests)

    async def outcomes(self, patience: float) -> bytes:
        """Those since the last call, by number, as soon as there is one or `patience` runs out.

        They are pickled here, or Ray would store each token's small array as a buffer of its own.
        """
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_outcomes.wait(), patience)
        self._has_outcomes.clear()
        outcomes, self._outcomes = self._outcomes, {}
        return cloudpickle.dumps(outcomes)

    async def refresh(self, weights: Weights) -> None:
        await self._sampler.refresh(weights)

    async def release(self) -> None:
        await self._sampler.release()

    async def close(self) -> None:
        if close := getattr(self._sampler, "close", None):
            await awaited(close)

    async def _run(self, order: Begin) -> None:
        outcome: Outcome
        try:
            if order.given is None:
                outcome = await self._sampler.sample(order.request)
            else:
                outcome = await self._sampler.score(order.request, order.given)
        except Exception as error:
            outcome = failure_of(error)
        finally:
            del self._running[order.number]
        self._outcomes[order.number] = outcome
        self._has_outcomes.set()
