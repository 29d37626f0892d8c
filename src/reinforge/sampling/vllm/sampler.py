"""The `Sampler` that a vLLM server draws for.

A reply is streamed in legs, each from one version of the weights. New weights end every leg, and
the next ones go on from the tokens received. So each token's version is known, and nothing that
the old weights computed is used again.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from reinforge.core.errors import SamplerLost, UserError
from reinforge.core.protocols import Reply, Request, Weights
from reinforge.core.records import Draw, Finish
from reinforge.core.seeds import derive_seed
from reinforge.sampling.next_token import Drawn
from reinforge.sampling.replies import finish_of, reply_of
from reinforge.sampling.vllm import tokens
from reinforge.sampling.vllm.engine import Engine, LoadedWeights

_CONNECTIONS = 512  # open at once; a process may often have only 1024 files


@dataclass(eq=False)
class _Row:
    request: Request
    given: tuple[int, ...] = ()  # to be scored, in place of sampling
    drawn: list[Drawn] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish: Finish | None = None
    leg: asyncio.Task[None] | None = None
    ties: int = tokens.TIES

    @property
    def ids(self) -> tuple[int, ...]:
        return tuple(drawn.token for drawn in self.drawn)


class VllmSampler:
    """It needs a `refresh` before its first request. A dead server raises `SamplerLost`.

    `spare` are the ids that the output layer has beyond the vocabulary. With `sleeps`, `release`
    frees the server's devices until it is next needed.
    """

    def __init__(
        self, engine: Engine, decode: Callable[[Sequence[int]], str], spare: range, sleeps: bool
    ) -> None:
        self.tokens_generated = 0
        self._engine, self._server = engine, engine.server
        self._decode, self._spare, self._sleeps = decode, spare, sleeps
        self._rows: set[_Row] = set()
        self._connections = asyncio.Semaphore(_CONNECTIONS)
        self._refreshing = asyncio.Lock()
        self._changing = asyncio.Lock()  # no leg begins while it is held
        self._heard = time.monotonic()  # when the server last showed life

    async def sample(self, request: Request) -> Reply:
        return await self._complete(_Row(request), self._draw)

    async def score(self, request: Request, ids: Sequence[int]) -> Draw:
        if obstacle := tokens.obstacle_to_scoring(request.sampling, self._spare):
            raise UserError(
                f"The strategy scores given tokens, which vLLM does {obstacle}. Choose another, "
                f"or {tokens.BUILT_IN}."
            )
        return (await self._complete(_Row(request, tuple(ids)), self._score)).draw

    async def interrupt(self, requests: Collection[Request]) -> None:
        ended = set(map(id, requests))
        for row in self._rows:
            if id(row.request) in ended and row.leg:
                row.finish = row.finish or Finish.LENGTH
                row.leg.cancel()

    async def refresh(self, weights: Weights) -> None:
        async with self._refreshing:
            staged = await self._engine.stage(weights)
            async with self._between_legs():
                await self._engine.load(staged)

    async def release(self) -> None:
        if self._sleeps:
            async with self._between_legs():
                await self._engine.sleep()

    def close(self) -> None:
        self._engine.close()

    async def _complete(
        self, row: _Row, work: Callable[[_Row, LoadedWeights], Awaitable[None]]
    ) -> Reply:
        if not self._rows:
            self._heard = time.monotonic()
        self._rows.add(row)
        try:
            while row.finish is None:
                row.leg = leg = asyncio.create_task(self._leg(row, work))
                while not leg.done():
                    await asyncio.wait([leg], timeout=self._patience())
                if not leg.cancelled():
                    leg.result()
            known = any(drawn.support is not None for drawn in row.drawn)
            return reply_of(
                row.request, row.drawn, row.versions, row.finish, exact=False, knows_entropies=known
            )
        finally:
            self._rows.remove(row)
            if row.leg:
                row.leg.cancel()

    def _patience(self) -> float:
        """A request may queue for as long as others get tokens."""
        timeout = self._server.timeout
        if self._changing.locked():  # that wait has its own bound
            return timeout
        if (left := self._heard + timeout - time.monotonic()) <= 0:
            what = f"has drawn no token for {timeout:g} s (cluster.timeout)."
            raise SamplerLost(self._server.report(what))
        return left

    async def _leg(self, row: _Row, work: Callable[[_Row, LoadedWeights], Awaitable[None]]) -> None:
        async with self._connections:
            async with self._changing:
                held = await self._engine.ready()
            await work(row, held)

    @contextlib.asynccontextmanager
    async def _between_legs(self) -> AsyncIterator[None]:
        async with self._changing:
            legs = {row.leg for row in self._rows if row.leg}
            while legs:
                for leg in legs:
                    leg.cancel()
                _, legs = await asyncio.wait(legs, timeout=1)  # a connect may swallow the first
            yield
            self._heard = time.monotonic()

    async def _draw(self, row: _Row, held: LoadedWeights) -> None:
        request, count = row.request, len(row.drawn)
        sampling = replace(request.sampling, max_tokens=request.sampling.max_tokens - count)
        seed = derive_seed(request.seed, count) if count else request.seed
        options = tokens.options(sampling, seed, self._spare, row.ties)
        body = held.body(request.ids + row.ids, options)
        async with contextlib.aclosing(self._server.stream(body)) as pieces:
            async for piece in pieces:
                self._engine.confirm(piece, held)
                for entry in piece["logprobs"]["content"] if piece["token_ids"] else ():
                    if row.finish is not None:
                        break
                    if tokens.may_be_cut(entry, sampling, self._spare, row.ties):
                        row.ties *= 4  # the next leg draws this token again, with a longer list
                        return
                    self._add(row, tokens.drawn(entry, sampling), held)
                if piece["finish_reason"] == "length":  # perhaps at the end of the context
                    row.finish = row.finish or Finish.LENGTH
                if row.finish and not piece["finish_reason"]:
                    return

    def _add(self, row: _Row, drawn: Drawn, held: LoadedWeights) -> None:
        row.drawn.append(drawn)
        row.versions.append(held.version)
        self.tokens_generated += 1
        self._heard = time.monotonic()
        row.finish = finish_of(row.drawn, row.request.sampling, self._decode)

    async def _score(self, row: _Row, held: LoadedWeights) -> None:
        options = {"max_tokens": 1, "prompt_logprobs": 0, "detokenize": False}
        answer = await self._server.generate(held.body(row.request.ids + row.given, options))
        self._engine.confirm(answer["choices"][0], held)
        if row.finish is None and answer["choices"][0]["finish_reason"] != "abort":
            places = answer["prompt_logprobs"][len(row.request.ids) :]
            for token, place in zip(row.given, places, strict=True):
                logprob = place[str(token)]["logprob"]
                row.drawn.append(Drawn(token, logprob, -logprob, 1.0, None))
            row.versions, row.finish = [held.version] * len(row.given), Finish.LENGTH
            self._heard = time.monotonic()
