"""Counting tokens, and enforcing `cluster.max_staleness`, while sampling runs ahead of training."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, cast

from reinforge.core.errors import UserError
from reinforge.core.protocols import Reply, Request, Sampler
from reinforge.core.records import Batch, Metrics
from reinforge.strategies.rollouts import Rollouts
from reinforge.strategies.strategy import Strategy

_CURE = "Set cluster.max_staleness=0"


@dataclass(eq=False)
class _CountingSampler:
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
    return replace(rollouts, sampler=cast(Sampler, _CountingSampler(rollouts.sampler)))


def staleness_metrics(batch: Batch, version: int, bound: int, strategy: Strategy) -> Metrics:
    """Of a batch that weights of this version are to learn from. One above the bound is refused."""
    turns = (turn for group in batch.groups for e in group.episodes for turn in e.turns)
    ages = [version - drawn for turn in turns if turn.draw for drawn in turn.draw.versions]
    if (oldest := max(ages, default=0)) > bound:
        keepers = [str(part) for part in strategy.parts if {"memory", "state"} & {*part.inputs}]
        raise UserError(
            f"The batch has a token from {oldest} steps ago, and cluster.max_staleness = {bound}. "
            f"One of these parts may have stored it: {', '.join(keepers)}. {_CURE}, or remove "
            "that part."
        )
    return {"staleness_mean": fmean(ages or [0]), "staleness_max": oldest}


def refuse_signals(explorer: str, *_: object) -> Any:
    raise UserError(
        f"{explorer} calls `rollouts.signals`, but with cluster.max_staleness the learner is "
        f"busy with the update. {_CURE}, or choose another strategy.explore."
    )
