"""Evaluating a run that has no reward by its own objective, on held-out examples."""

import gc
import os
from dataclasses import replace
from typing import Any

from reinforge.config.resolve import resolve
from reinforge.config.settings import Settings
from reinforge.config.tables import Tables
from reinforge.core.errors import UserError
from reinforge.core.records import Task
from reinforge.data.identity import fingerprint
from reinforge.envs.runtime.env_factory import EnvFactory
from reinforge.evaluation.measurement import Measurement
from reinforge.runs.files import PathLike
from reinforge.runs.interrupts import run_to_end
from reinforge.runs.lineage import run_layer
from reinforge.runs.run import Run
from reinforge.training.planning.inputs import TaskSets, load_rewards, replies_file


def measure_run(
    run: Run, which: str | int, given: list[Tables], tasks: list[Task], against: PathLike | None
) -> Measurement:
    found, start = _measure(run, which, given, tasks, start_too=against == "base")
    if against is None or start is not None:
        return replace(found, against=("base", start) if start else None)
    other = Run(against)
    if not other.exists or _method(other) != _method(run):
        raise UserError(
            f"{run.path} is measured by its own loss, so --against takes base, or a run with the "
            "same objective. To compare it with another model, pass --reward."
        )
    gc.collect()
    return replace(found, against=(os.fspath(against), _measure(other, "last", given, tasks)[0]))


def _method(run: Run) -> Any:
    settings = resolve([run_layer(run)])
    return settings.objective, settings.offline.examples


def _measure(
    run: Run, which: str | int, given: list[Tables], tasks: list[Task], start_too: bool = False
) -> tuple[Measurement, Measurement | None]:
    """The checkpoint's loss, and the starting model's. The checkpoint also has the reference."""
    checkpoint = run.checkpoint(which)
    start: list[Tables] = [] if start_too else [{"model": {"checkpoint": None}}]
    settings: Settings = resolve([run_layer(run), *start, *given])
    with load_rewards(settings) as rewards, EnvFactory(settings) as env_factory:
        from reinforge.training.backends.local import LocalBackend  # imports torch
        from reinforge.training.job import TrainingJob
        from reinforge.training.plan import RunPlan, plan_run

        kept, backend = replies_file(run, fingerprint(tasks)), LocalBackend(settings)
        plan = plan_run(settings, TaskSets([], tasks), rewards, env_factory, backend)
        if not plan.source_plan.is_ready:
            source = plan.source_plan.prepared((None, kept if kept.exists() else None))
            plan = RunPlan.of(source)
        job = TrainingJob(plan)

        async def before_and_after() -> tuple[Measurement, Measurement | None]:
            before = (await job.measure())[0] if start_too else None
            await job.load(checkpoint)
            return (await job.measure())[0], before

        return run_to_end(before_and_after())
