"""One batch with a discarded update, to see whether a run is worth starting."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reinforge.runs.interrupts import run_to_end
from reinforge.runs.progress import duration, printable
from reinforge.training.job import TrainingJob
from reinforge.training.plan import RunPlan


@dataclass(frozen=True)
class Check:
    prompt: str  # one, as the model sees it
    planned_bytes: int
    metrics: dict[str, Any]  # of the batch, as in metrics.jsonl
    projected_seconds: float  # of all steps, without evaluations


def try_one_batch(plan: RunPlan, show: Callable[[str], object]) -> Check:
    steps, source = plan.steps, plan.source_plan.for_one_batch()
    if source is not plan.source_plan:
        plan = RunPlan.of(source)
    origin, prompt, replies = source.preview()
    show(f"Prompt, as the model sees it ({origin}):\n{printable(prompt)}\n")
    for paragraph in (*replies, plan.placement):
        show(f"{paragraph}\n")
    job = TrainingJob(plan)
    started = time.perf_counter()
    outcome = run_to_end(job.step(1))
    seconds = time.perf_counter() - started
    figures, sentences = source.summary(outcome)
    figures["projected time"] = f"{duration(seconds * steps)} for {steps} steps of {seconds:.1f}s"
    table = (f"  {title:<20}{figure}" for title, figure in figures.items())
    show("\n".join(["One batch, with its update discarded:", *table, *sentences]))
    metrics = outcome.metrics | {"seconds": seconds}
    return Check(prompt, plan.placement.memory.peak, metrics, seconds * steps)
