"""The source of batches that has its replies already."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from reinforge.core.protocols import Weights
from reinforge.core.records import Batch, Group, Metrics, Role, Task
from reinforge.strategies.sources.batch_plan import BatchPlan
from reinforge.strategies.tasks.epochs import in_epochs


class FixedSource:
    """Each step takes `rollout.prompts` groups, in the order and blend that tasks would have."""

    def __init__(self, groups: Sequence[Group], plan: BatchPlan) -> None:
        self._groups, self._plan = groups, plan
        self._places = [
            Task(str(index), "", source=group.episodes[0].task.source)
            for index, group in enumerate(groups)
        ]
        self._state: Any = None

    async def next(self, step: int) -> Batch:
        chosen = in_epochs(
            tasks=self._places,
            count=self._plan.prompts,
            group_size=1,
            seed=self._plan.seed,
            shuffle=self._plan.shuffle,
            weights=self._plan.weights,
            step=step,
            state=self._state,
        )
        self._state = chosen.state
        # Episodes compare by identity, and a batch that spans two epochs may hold one twice.
        groups = tuple(
            Group(tuple(map(replace, self._groups[int(place.id)].episodes)))
            for place, _ in chosen.value
        )
        lengths = [e.length for group in groups for e in group.episodes if e.role != Role.BASELINE]
        metrics: Metrics = {"length": fmean(lengths), "tokens_trained": sum(lengths)}
        return Batch(groups, metrics)

    async def published(self, weights: Weights) -> None:
        """Its replies do not depend on the weights."""

    def state(self) -> Any:
        return copy.deepcopy(self._state)

    def restore(self, state: Any) -> None:
        self._state = copy.deepcopy(state)
