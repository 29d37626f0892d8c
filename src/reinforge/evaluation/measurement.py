"""Evaluating a run that has no reward by its own objective, on held-out examples."""

from __future__ import annotations

import gc
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from reinforge.config.resolve import resolve
from reinforge.config.settings import Settings
from reinforge.config.tables import Tables
from reinforge.core.errors import UserError
from reinforge.core.records import Metrics, Task
from reinforge.data.tasks import fingerprint
from reinforge.envs.runtime.env_factory import EnvFactory
from reinforge.runs.interrupts import run_to_end
from reinforge.runs.lineage import run_layer
from reinforge.runs.run import Run
from reinforge.training.planning.inputs import TaskSets, load_rewards, replies_file

if TYPE_CHECKING:
    from reinforge.runs.files import PathLike


@dataclass(frozen=True)
class Measurement:
    """The objective's loss and metrics, as one update on all the examples would find them."""

    tasks: int
    metrics: Metrics
    against: tuple[str, Measurement] | None = None  # another model's name, and its own

    @property
    def loss(self) -> float | None:
        return self.metrics["loss"]

    @property
    def measure(self) -> str:
        """What checkpoints and runs are ranked by. Higher is better."""
        return "accuracy" if "accuracy" in self.metrics else "negative_loss"

    def as_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"tasks": self.tasks, "mean_reward": None, "measure": self.measure}
        found |= self.metrics
        found["negative_loss"] = None if self.loss is None else -self.loss
        if self.against:
            found["against"] = {"name": self.against[0], **self.against[1].as_json()}
        return found


def measure_run(
    run: Run, which: str | int, given: list[Tables], tasks: list[Task], against: PathLike | None
) -> Measurement:
    own, start = _measure(run, which, given, tasks, start_too=against == "base")
    if against is None or start is not None:
        return replace(own, against=("base", start) if start else None)
    other = Run(against)
    if not other.exists or _method(other) != _method(run):
        raise UserError(
            f"{run.path} is measured by its own loss, so --against takes base, or a run with the "
            "same objective. To compare it with another model, pass --reward."
        )
    gc.collect()
    return replace(own, against=(os.fspath(against), _measure(other, "last", given, tasks)[0]))


def _method(run: Run) -> Any:
    settings = resolve([run_layer(run)])
    return settings.objective, settings.offline.examples


def _measure(
    run: Run, which: str | int, given: list[Tables], tasks: list[Task], start_too: bool = False
) -> tuple[Measurement, Measurement | None]:
    """The checkpoint's, and the starting model's. It is loaded whole, as it holds the reference."""
    checkpoint = run.checkpoint(which)
    start: list[Tables] = [] if start_too else [{"model": {"checkpoint": None}}]
    settings: Settings = resolve([run_layer(run), *start, *given])
    with load_rewards(settings) as rewards, EnvFactory(settings) as env_factory:
        from reinforge.training.job import TrainingJob  # imports torch, which takes seconds
        from reinforge.training.plan import plan_training

        kept = replies_file(run, fingerprint(tasks))
        plan = plan_training(settings, TaskSets([], tasks), rewards, env_factory)
        job = TrainingJob(plan.ready([None, kept if kept.exists() else None]))

        async def before_and_after() -> tuple[Measurement, Measurement | None]:
            before = (await job.measure())[0] if start_too else None
            await job.load(checkpoint)
            return (await job.measure())[0], before

        return run_to_end(before_and_after())
