"""The source of batches that rolls the policy out, as a strategy's slots say."""

import copy
import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, cast

from reinforge.config.parts import Part, Result
from reinforge.config.schedules import value_at
from reinforge.config.settings import Settings
from reinforge.core.errors import UserError
from reinforge.core.protocols import Sampler, Weights
from reinforge.core.records import Author, Batch, Episode, Group, Metrics, Role, Segment, Task
from reinforge.rewards.grader import Rewards
from reinforge.rewards.metrics import mean
from reinforge.strategies.draw.async_queue import (
    RolloutQueue,
    counting,
    refuse_signals,
    staleness_metrics,
)
from reinforge.strategies.draw.together import RolloutRequest
from reinforge.strategies.logs.summary import group_metrics
from reinforge.strategies.memory import Memory, written
from reinforge.strategies.notices import Notices
from reinforge.strategies.rollouts import Rollouts
from reinforge.strategies.strategy import Strategy, load_strategy

__all__ = ["RolloutSource", "Strategy", "load_strategy"]

# The tables of the sampling options, and the explorer's settings, that batch parts have changed.
_SAMPLING, _EXPLORER = "sampling", "explorer"


class _Explored(NamedTuple):
    result: Result  # its value is the group
    memory: Memory
    sampler: Sampler  # that it drew from


class RolloutSource:
    """Under `cluster.max_staleness`, tasks are chosen and explored some steps early. Shaping, batch
    parts and writes to memory still happen once, in order, in the step that trains on them.
    """

    def __init__(
        self,
        pool: Sequence[Task],
        strategy: Strategy,
        rollouts: Rollouts,
        rewards: Rewards,
        settings: Settings,
    ) -> None:
        self._strategy, self._rewards = strategy, rewards
        self._rollouts = rollouts
        self._queue = RolloutQueue[_Explored](
            settings.max_staleness, settings.steps or sys.maxsize, pool
        )
        rewards.steps = settings.steps or 1
        rewards.steps_per_epoch = len(pool) / settings.rollout.prompts
        self._temperature = settings.rollout.temperature
        self._inputs = {
            "tasks": pool,
            "count": settings.rollout.prompts,
            "seed": settings.seed,
            "weights": {k: own.weight for k, own in settings.data.mix.items()},
            "shuffle": settings.data.shuffle,
            "group_size": settings.rollout.group_size,
        }
        self._states: dict[str, Any] = {}
        self._tables: dict[str, Mapping[str, Any]] = {}  # each is replaced, and never changed
        self._version, self._notices = 0, Notices(strategy.parts)

    async def next(self, step: int) -> Batch:
        bound, self._rewards.step = self._queue.depth, step
        shared = self._strategy, self._rewards, self._queue, self._states, self._tables
        work = _Step(*shared, self._rollouts_at, self._inputs | {"step": step})
        sampler = work.rollouts.sampler
        generated, batch = sampler.tokens_generated, await work.batch()
        metrics = _metrics(work.drawn) | work.metrics | batch.metrics
        if bound:
            metrics |= staleness_metrics(batch, self._version, bound, self._strategy)
        else:
            await sampler.release()
        metrics["tokens_generated"] = sampler.tokens_generated - generated
        self._notices.see(metrics, step)
        kept = {leaf for group in batch.groups for leaf in _leaves(group)}
        turns = (turn for group in batch.groups for e in group.episodes for turn in e.turns)
        return replace(
            batch,
            metrics=metrics | self._rewards.shaping_metrics(),
            dropped=tuple(group for group in work.drawn if kept.isdisjoint(_leaves(group))),
            on_policy=all(map(self._is_on_policy, turns)),
            version=self._version if bound else None,
            published=self._version,
        )

    def _rollouts_at(self, step: int) -> Rollouts:
        options = {"temperature": value_at(self._temperature, step)}
        options |= self._tables.get(_SAMPLING, {})
        # Shaping waits for the whole draw, so that the order in which groups end cannot matter.
        grader = partial(self._rewards.grade, shape=False, step=step)
        return replace(self._rollouts, step=step, grader=grader).using(**options)

    def _is_on_policy(self, turn: Segment) -> bool:
        if turn.draw is None or turn.parent is None or not turn.draw.exact:
            return False
        same_context = turn.draw.context == hash(turn.parent.path_ids)
        return same_context and set(turn.draw.versions) == {self._version}

    async def published(self, weights: Weights) -> None:
        self._version = weights.version
        await self._rollouts.sampler.refresh(weights)

    def state(self) -> Any:
        small = copy.deepcopy({"strategy": self._states, "shaping": self._rewards.states})
        return small | {"memory": dict(self._tables), "queue": self._queue.state()}

    def restore(self, state: Any) -> None:
        self._states, self._rewards.states = copy.deepcopy((state["strategy"], state["shaping"]))
        self._tables = dict(state.get("memory", {}))
        self._queue.restore(state.get("queue"))


@dataclass
class _Step:
    """The making of one batch."""

    strategy: Strategy
    rewards: Rewards
    queue: RolloutQueue[_Explored]
    states: dict[str, Any]
    tables: dict[str, Mapping[str, Any]]
    rollouts_at: Callable[[int], Rollouts]
    inputs: Mapping[str, Any]
    drawn: list[Group] = field(default_factory=list)
    _taken: int = 0  # tasks chosen so far
    _reported: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        rollouts = self.rollouts_at(self.inputs["step"])
        self.rollouts = counting(rollouts) if self.queue.depth else rollouts

    @property
    def metrics(self) -> Metrics:
        """What the parts reported, as means over their calls."""
        return {name: mean(values) for name, values in self._reported.items()}

    @property
    def _explorer(self) -> Part:
        part = self.strategy.explore
        return replace(part, settings={**part.settings, **self.tables.get(_EXPLORER, {})})

    async def batch(self) -> Batch:
        parts, batch = self.strategy.batch, Batch(())
        if not parts or "groups" in parts[0].inputs:
            batch = Batch(tuple(await self.draw(self._fresh_count())))
        for part in parts:
            sampling = Memory(vars(self.rollouts.sampling))
            explorer = Memory(self._explorer.settings_at(self.inputs["step"]))
            count = self.inputs["count"] if "groups" in part.inputs else self._fresh_count()
            inputs = {"groups": list(batch.groups), "drawn": self.drawn, "draw": self.draw}
            value = await self._run(
                part, **inputs, count=count, sampling=sampling, explorer=explorer
            )
            self._write(_SAMPLING, sampling)
            self._write(_EXPLORER, explorer)
            if isinstance(value, Batch):  # it is for another objective, or otherwise complete
                return value
            batch = Batch(tuple(value))
        return batch

    def _fresh_count(self) -> int:
        """The first draw is smaller where a batch part supplies the rest."""
        share = math.prod(
            part.settings_at(self.inputs["step"])[setting]
            for part in self.strategy.batch
            if (setting := getattr(part.function, "fresh_share", None))
        )
        return math.ceil(share * self.inputs["count"])

    async def draw(self, count: int) -> list[Group]:
        groups, memories = await (self._queued if self.queue.depth else self._fresh)(count)
        self._write(self.strategy.explore.key, *memories)
        groups = self.rewards.shape(groups)
        self.drawn.extend(groups)
        return groups

    async def _fresh(self, count: int) -> tuple[list[Group], list[Memory]]:
        memories, started = dict[int, Memory](), itertools.count()

        async def choose(count: int) -> list[RolloutRequest]:
            jobs = await self._choose(count, self.inputs["step"], self._taken)
            self._taken += len(jobs)
            return jobs

        async def explore(job: RolloutRequest, rollouts: Rollouts) -> Group:
            turn = next(started)
            result, memories[turn], _ = await self._explore(job, rollouts)
            return cast(Group, self._noted(result))

        inputs = {"count": count, "choose": choose, "explore": explore}
        groups = await self._run(self.strategy.draw, **inputs, rollouts=self.rollouts)
        return groups, [memories[turn] for turn in sorted(memories)]

    async def _queued(self, count: int) -> tuple[list[Group], list[Memory]]:
        async def explore(job: RolloutRequest, step: int) -> _Explored:
            refusal = partial(refuse_signals, str(self.strategy.explore))
            rollouts = replace(counting(self.rollouts_at(step)), signals=refusal)
            return await self._explore(job, rollouts)

        step, size = self.inputs["step"], self._fresh_count()
        found, metrics = await self.queue.take(count, step, size, self._choose, explore)
        self._taken += len(found)
        self.rollouts.sampler.tokens_generated += sum(own.sampler.tokens_generated for own in found)
        self._noted(Result(None, metrics))
        return [self._noted(own.result) for own in found], [own.memory for own in found]

    async def _choose(self, count: int, step: int, first: int) -> list[RolloutRequest]:
        """Tasks for a step that has had `first` so far."""
        part = self.strategy.tasks
        rollouts = replace(self.rollouts, step=step).under(part.key, step, first)
        chosen = await self._run(part, count=count, step=step, rollouts=rollouts)
        return [
            RolloutRequest(task, replies, ("train", step, index))
            for index, (task, replies) in enumerate(chosen, first)
        ]

    async def _explore(self, job: RolloutRequest, rollouts: Rollouts) -> _Explored:
        part = self._explorer
        memory = Memory(self.tables.get(part.key, {}))
        inputs = {"task": job.task, "replies": job.replies, "memory": memory, "step": rollouts.step}
        result = await self._call(part, **inputs, rollouts=rollouts.under(*job.key))
        if not isinstance(result.value, Group):
            raise UserError(f"{part} must return a Group.")
        return _Explored(result, memory, rollouts.sampler)

    async def _run(self, part: Part, **inputs: Any) -> Any:
        """Call a part that runs alone, and keep what it wrote."""
        memory = Memory(self.tables.get(part.key, {}))
        rollouts = self.rollouts.under(part.key, self.inputs["step"], self._taken)
        result = await self._call(part, **{"memory": memory, "rollouts": rollouts} | inputs)
        self._write(part.key, memory)
        return self._noted(result)

    async def _call(self, part: Part, **own: Any) -> Result:
        inputs = {**self.inputs, **own}
        return await part.run(partial(self._lookup, inputs), inputs["step"], self.states)

    def _noted(self, result: Result) -> Any:
        for name, value in result.metrics.items():
            self._reported[name].append(value)
        return result.value

    def _write(self, key: str, *memories: Memory) -> None:
        self.tables[key] = written(self.tables.get(key, {}), *memories)

    def _lookup(self, inputs: Mapping[str, Any], name: str) -> Any:
        """An input, or by its label a batch part's `memory`, or its `state` if it names none."""
        if name in inputs:
            return inputs[name]
        part = next(p for p in self.strategy.batch if p.key == f"strategy.batch.{name}")
        if "memory" in part.inputs:
            return self.tables.get(part.key, {})
        return self.states.get(part.key)


def _leaves(group: Group) -> list[Segment]:
    """What a group is known by, as batch parts may build it anew."""
    return [leaf for episode in group.episodes for leaf in episode.paths]


def _metrics(drawn: list[Group]) -> Metrics:
    """Of all that was drawn, so that no filter flatters the reward."""

    def counts(episode: Episode) -> bool:
        is_given = {turn.author for turn in episode.turns} == {Author.DEMONSTRATION}
        return episode.role is not Role.BASELINE and not is_given

    trained = [Group(tuple(filter(counts, group.episodes))) for group in drawn]
    has_scores = any(episode.scores for group in drawn for episode in group.episodes)
    spread = mean(group.has_spread for group in drawn) if has_scores else None
    return group_metrics(trained) | {"groups_with_spread": spread}
