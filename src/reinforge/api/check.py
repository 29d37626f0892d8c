"""One batch with a discarded update, to see whether a run is worth starting."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from reinforge.analysis.diagnoses.language import cure_for_no_spread
from reinforge.core import virtual_tokens
from reinforge.core.records import Role
from reinforge.data.dropped import counted
from reinforge.models.text.dialogue import Dialogue
from reinforge.runs.interrupts import run_to_end
from reinforge.runs.progress import duration, number, printable
from reinforge.training.job import TrainingJob
from reinforge.training.offline.plan import Fixed
from reinforge.training.plan import TrainingPlan


@dataclass(frozen=True)
class Check:
    prompt: str  # one, as the model sees it
    planned_bytes: int
    metrics: dict[str, Any]  # of the batch, as in metrics.jsonl
    projected_seconds: float  # of all steps, without evaluations


def trial(plan: TrainingPlan, show: Callable[[str], object]) -> Check:
    if plan.fixed:
        return _trial_of_fixed(plan, plan.fixed, show)
    policy, task = plan.policy, plan.tasks.train[0]
    prompt = policy.first_prompt(task)
    show(f"Prompt, as the model sees it ({task.origin}):\n{printable(prompt)}\n")
    show(f"{policy.describe_memory()}\n")
    job = TrainingJob(plan)
    started = time.perf_counter()
    outcome = run_to_end(job.step(1))
    seconds, metrics = time.perf_counter() - started, outcome.metrics
    episodes = plan.settings.rollout.prompts * plan.settings.rollout.group_size
    if row := next(iter(outcome.episodes or ()), None):
        reply = printable(row["completion"] or row["reasoning"])
        show(f"One reply (reward {number(row['reward'])}):\n{reply}\n")
    projected = seconds * plan.steps
    lines = [
        "One batch, with its update discarded:",
        f"  reward              {number(metrics['reward'])}",
        f"  truncated           {_share(metrics['truncated'])}",
        f"  ungraded            {_share(metrics.get('ungraded'))}",
        f"  groups with spread  {_share(metrics['groups_with_spread'])}",
        f"  projected time      {duration(projected)} for {plan.steps} steps of {seconds:.1f}s",
    ]
    if metrics["episodes_trained"] < episodes / 2:
        lines.append(
            "Most replies gave no gradient and were skipped, so steps will take longer once more "
            "groups have spread."
        )
    if metrics["groups_with_spread"] == 0 and not metrics["grad_norm"]:
        lines.append(f"No group had any reward spread. {cure_for_no_spread(metrics)}")
    show("\n".join(lines))
    return Check(prompt, policy.memory.peak, metrics | {"seconds": seconds}, projected)


def _trial_of_fixed(plan: TrainingPlan, fixed: Fixed, show: Callable[[str], object]) -> Check:
    count, tried = len(fixed.examples[0]), plan.settings.rollout.prompts
    if is_partial := not plan.is_ready:  # replies are collected for one batch only
        fixed = replace(fixed, examples=(fixed.examples[0][:tried], []))
        plan = replace(plan, fixed=fixed).ready()
    assert plan.fixed is not None
    spell, episodes = Dialogue(plan.policy.chat).raw, plan.fixed.train[0].episodes
    context = episodes[0].turns[0].parent
    prompt = spell([i for i in context.path_ids if i < virtual_tokens.FIRST]) if context else ""
    show(f"Prompt, as the model sees it ({episodes[0].task.origin}):\n{printable(prompt)}\n")
    for episode in episodes[:2]:
        kind = "" if episode.role is Role.TRAINED else f" ({episode.role})"
        turns = "\n[...]\n".join(spell(turn.ids) for turn in episode.turns)
        show(f"Trained on{kind}:\n{printable(turns)}\n")
    show(f"{plan.policy.describe_memory()}\n")
    job = TrainingJob(plan)
    started = time.perf_counter()
    metrics = run_to_end(job.step(1)).metrics
    seconds, steps = time.perf_counter() - started, plan.steps
    scope = f" of the first {min(tried, count)} prompts" if is_partial else ""
    lines = [
        "One batch, with its update discarded:",
        f"  examples            {len(plan.fixed.train)}{scope}",
        f"  dropped             {counted(plan.fixed.dropped) or 'none'}",
        *(
            f"  {name:<20}{number(metrics[name])}"
            for name in ("loss", "accuracy")
            if name in metrics
        ),
        f"  projected time      {duration(seconds * steps)} for {steps} steps of {seconds:.1f}s",
    ]
    if is_partial:
        lines.append(f"Before those, the run collects replies to all {count} prompts.")
    show("\n".join(lines))
    return Check(prompt, plan.policy.memory.peak, metrics | {"seconds": seconds}, seconds * steps)


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"
