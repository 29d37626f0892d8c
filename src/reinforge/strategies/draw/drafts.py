"""A part for `strategy.draw`: a task's last replies are the drafts of its next ones."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from reinforge.config.part_info import needs
from reinforge.config.parts import Result
from reinforge.core.protocols import Reply, Request, Sampler
from reinforge.core.records import Finish
from reinforge.core.seeds import derive_seed
from reinforge.objectives.ranges import Count, Positive
from reinforge.strategies.draw.together import Choose, Explore, side_by_side
from reinforge.strategies.memory import Memory
from reinforge.strategies.rollouts import Rollouts
from reinforge.strategies.serialization import packed, unpacked
from reinforge.strategies.splicing import Decode, joined, remainder, start_of

__all__ = ["from_drafts"]


class Draft(NamedTuple):
    context: int  # the hash of the ids that it continued
    ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    stopped: bool


@dataclass
class DraftSampler:
    """A `Sampler` that keeps what it can of a draft for the same context. Each serves once."""

    sampler: Sampler
    decode: Decode
    drafts: list[Draft]
    lenience: float
    made: list[Draft] = field(default_factory=list)
    offered: int = 0  # tokens
    reused: int = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sampler, name)

    async def sample(self, request: Request) -> Reply:
        if request.sampling.temperature == 0:
            return await self.sampler.sample(request)
        context = hash(request.ids)
        if draft := next((draft for draft in self.drafts if draft.context == context), None):
            self.drafts.remove(draft)
            reply = await self._checked(request, draft)
            if rest := remainder(request, reply):
                reply = joined(reply, await self.sampler.sample(rest), self.decode)
        else:
            reply = await self.sampler.sample(request)
        self.made.append(
            Draft(context, reply.ids, reply.draw.logprobs, reply.finish is Finish.STOP)
        )
        return reply

    async def _checked(self, request: Request, draft: Draft) -> Reply:
        """The draft up to its first rejected token, with the current weights' records."""
        ids = draft.ids[: request.sampling.max_tokens]
        draw = await self.sampler.score(request, ids)
        rng, kept = random.Random(derive_seed(request.seed, "draft")), 0
        for now, then in zip(draw.logprobs, draft.logprobs, strict=False):
            if rng.random() >= math.exp(min(math.log(self.lenience) + now - then, 0)):
                break
            kept += 1
        self.offered, self.reused = self.offered + len(ids), self.reused + kept
        finish = Finish.STOP if draft.stopped and ids == draft.ids else Finish.LENGTH
        return start_of(Reply(ids, finish, draw), kept)


@needs(
    sampler=["score"],
    warns={"drafts_refused": "has no room for a task's drafts. Raise its `capacity`."},
)
async def from_drafts(
    count: int,
    choose: Choose,
    explore: Explore,
    rollouts: Rollouts,
    memory: Memory,
    step: int,
    state: int | None,
    *,
    lenience: Positive = 1.6487,
    capacity: Count = 20_000_000,
) -> Result:
    """Each token of a task's last reply is kept with probability min(1, lenience p / p_then), and
    sampling goes on from the first that is not. It is not exact sampling. arXiv:2509.23232

    Drafts hold at most `capacity` tokens. Tasks whose replies do not fit are counted.
    """
    requests, stored, refused = await choose(count), state or 0, 0
    samplers, served = [], set[str]()
    for request in requests:
        entry = memory.get(request.task.id)
        # A task that comes twice in a step would get the same replies twice.
        usable = entry and entry["step"] < step and request.task.id not in served
        served.add(request.task.id)
        drafts = _drafts_of(entry) if usable else []
        samplers.append(DraftSampler(rollouts.sampler, rollouts.chat.decode, drafts, lenience))
    drafting = [replace(rollouts, sampler=sampler) for sampler in samplers]
    groups = await side_by_side(explore, zip(requests, drafting, strict=True))
    for request, sampler in zip(requests, samplers, strict=True):
        stored -= memory.pop(request.task.id, {"tokens": 0})["tokens"]
        if stored + (entry := _entry_of(sampler.made, step))["tokens"] <= capacity:
            memory[request.task.id], stored = entry, stored + entry["tokens"]
        else:
            refused += 1
    offered, reused = sum(s.offered for s in samplers), sum(s.reused for s in samplers)
    metrics = {"draft_tokens": reused, "draft_acceptance": reused / offered if offered else None}
    return Result(groups, metrics | {"drafts_refused": refused}, stored)


def _entry_of(drafts: Sequence[Draft], step: int) -> Any:
    rows = [[d.context, packed(d.ids), packed(d.logprobs, "<f4"), d.stopped] for d in drafts]
    return {"step": step, "tokens": sum(len(draft.ids) for draft in drafts), "drafts": rows}


def _drafts_of(entry: Any) -> list[Draft]:
    return [
        Draft(context, unpacked(ids), unpacked(logprobs, "<f4"), stopped)
        for context, ids, logprobs, stopped in entry["drafts"]
    ]
