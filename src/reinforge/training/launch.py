"""Starts or resumes a planned run in its folder."""

import dataclasses
import logging
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from reinforge.config.recipes import load_recipe
from reinforge.config.run_config import as_tables, defaults_in, user_code
from reinforge.config.settings import Settings
from reinforge.config.settings.base import Table
from reinforge.config.settings.data import SourceSettings
from reinforge.config.tables import Tables
from reinforge.core.errors import Interrupted, ReinforgeError, UserError
from reinforge.data.identity import digest
from reinforge.data.sources import read_rows
from reinforge.data.tasks import fingerprint
from reinforge.models.memory.plan import GB
from reinforge.runs.claim import amend, describe, failed_at_once, refuse_changes, set_status
from reinforge.runs.driver import Cadence, Driver, resume_point
from reinforge.runs.files import remove_folder, write_rows
from reinforge.runs.interrupts import run_to_end
from reinforge.runs.progress import Progress
from reinforge.runs.run import Run
from reinforge.training.arguments import FREE_ON_RESUME, UNSET
from reinforge.training.job import TrainingJob
from reinforge.training.plan import TrainingPlan
from reinforge.training.planning.inputs import held_out_data, replies_file
from reinforge.training.planning.learning_rate import describe_lr

_REWARD_PLACEMENT = ("url", "api_key_env", "concurrency", "retries", "cache", "device")
_HELD_OUT_COPY = "data/eval.jsonl"
T = TypeVar("T", bound=Table)
log = logging.getLogger("reinforge")


def launch(plan: TrainingPlan, run: Run, progress: Progress) -> None:
    in_memory = _in_memory_data(plan.settings)
    code, identity = user_code(plan.parts), _identity(plan)

    def config() -> Tables:
        return as_tables(_with_files(plan.settings, in_memory), plan.parts, run.config)

    def record(details: dict[str, Any]) -> None:
        describe(run, config(), identity, code, details)
        for name, held in in_memory.items():
            (run.path / "data").mkdir(exist_ok=True)
            write_rows(run.path / name, [dict(row) for _, row in read_rows(held)])

    outer = [*plan.rewards.parts, *plan.env_factory.parts]
    built_in = [part.key for part in outer if part.key not in code]
    placement = [f"{key}.{name}" for key in built_in for name in _REWARD_PLACEMENT]
    unset = UNSET | defaults_in(config(), plan.settings)
    refuse_changes(run, config(), identity, code, [*FREE_ON_RESUME, *placement], unset)
    if not plan.is_ready:
        plan = _collect(plan, run, lambda: record(_details(plan)))
    settings, policy = plan.settings, plan.policy
    start = resume_point(run, plan.steps)
    if start is not None:  # the checkpoint that it started from may be pruned by now
        model = settings.model.model_copy(update={"checkpoint": None})
        source = dataclasses.replace(policy.source, settings=model)
        plan = dataclasses.replace(plan, policy=dataclasses.replace(policy, source=source))
    log.info("Loading %s.", settings.model.name)
    job = TrainingJob(plan, run.path)
    record(_details(plan) | job.engines.details())
    job.engines.watch(lambda: amend(run, **job.engines.details()))
    fixed = plan.fixed
    held_out = len(fixed.held_out if fixed and fixed.held_out else plan.tasks.held_out)
    log.info(
        "Training %s on %d %s%s, at a learning rate of %s, on %s, in about %.1f GB%s. "
        "Run folder: %s",
        settings.model.name,
        len(fixed.train if fixed else plan.tasks.train),
        "examples" if fixed else "tasks",
        f" ({held_out} held out)" if held_out else "",
        describe_lr(settings.optim.lr),
        policy.hardware.device,
        policy.memory.peak / GB,
        " for each learner" if policy.placement else "",
        run.path,
    )
    every = settings.eval.every if held_out else None
    cadence = Cadence(plan.steps, settings.checkpoint.every, settings.checkpoint.keep, every)
    run_to_end(Driver(job, run, cadence, progress).drive(start))


def _identity(plan: TrainingPlan) -> dict[str, str]:
    source, writer = plan.policy.source, plan.fixed and plan.fixed.collector.writer
    identity = {"training data": fingerprint(plan.tasks.train), "model": source.revision}
    identity["tokenizer or chat template"] = source.tokenizer_digest
    if writer and plan.settings.offline.teacher:
        identity["teacher"] = writer.source.revision
    for name, recipe in plan.settings.objectives.items():
        identity[f"recipe of objectives.{name}"] = digest(load_recipe(recipe).tables["objective"])
    return identity | plan.policy.aux_models.identity


def _collect(plan: TrainingPlan, run: Run, record: Callable[[], None]) -> TrainingPlan:
    """Draw and grade the replies that the run's folder does not hold yet."""
    assert plan.fixed is not None
    files = [replies_file(run), replies_file(run, fingerprint(plan.tasks.held_out))]
    if run.exists and (run.checkpoints.steps() or run.metrics):
        if not files[0].exists() and any(
            map(plan.fixed.collector.is_pending, plan.fixed.examples[0])
        ):
            raise UserError(f"{files[0]} is gone, and the run has trained on it. Restore it.")
        return plan.ready(files)
    if run.exists and failed_at_once(run):  # its settings or reward may have been mended since
        for stale in (run.path / "data").glob("replies*"):
            remove_folder(stale) if stale.is_dir() else stale.unlink()
    record()
    try:
        return plan.ready(files)
    except Interrupted:
        set_status(run, "interrupted")
        raise Interrupted(
            f"Stopped while collecting replies. To go on: reinforge train --out {run.path} --resume"
        ) from None
    except ReinforgeError as error:
        set_status(run, "failed", error=str(error))
        raise


def _in_memory_data(settings: Settings) -> dict[str, SourceSettings]:
    """Lists and data sets are copied into the run folder, so that its config repeats the run."""
    sources = {_copy_of(name): source for name, source in settings.data.sources().items()}
    sources[_HELD_OUT_COPY] = held_out_data(settings)
    return {file: s for file, s in sources.items() if not isinstance(s.source, str | None)}


def _copy_of(source: str) -> str:
    return f"data/train-{source}.jsonl" if source else "data/train.jsonl"


def _with_files(settings: Settings, copies: Collection[str]) -> Settings:
    def moved(table: T, key: str, file: str) -> T:
        return table.model_copy(update={key: file}) if file in copies else table

    mix = {name: moved(s, "source", _copy_of(name)) for name, s in settings.data.mix.items()}
    data = moved(settings.data, "source", _copy_of("")).model_copy(update={"mix": mix})
    held_out = moved(settings.eval, "data", _HELD_OUT_COPY)
    return settings.model_copy(update={"data": data, "eval": held_out})


def _details(plan: TrainingPlan) -> dict[str, Any]:
    policy, memory, fixed = plan.policy, plan.policy.memory, plan.fixed
    examples = {"examples": len(fixed.train), "dropped": dict(fixed.dropped)} if fixed else {}
    sampling = dataclasses.asdict(policy.sampling)
    sampling.pop("temperature_rule", None)  # a strategy's, for single requests
    return {
        "seed": plan.settings.seed,
        "model_revision": policy.source.revision,
        "adapter_base": policy.source.base if policy.source.has_adapter else None,
        "data_fingerprint": fingerprint(plan.tasks.train),
        **examples,
        "hardware": policy.hardware.describe(),
        "sampling": sampling | {"stop_ids": sorted(policy.sampling.stop_ids)},
        "memory_plan": {
            "peak": memory.peak,
            "micro_batch_tokens": memory.micro_batch_tokens,
            "activation_checkpointing": memory.activation_checkpointing,
            "activation_offloading": memory.activation_offloading,
            "optimizer_bits": memory.optimizer_bits,
            "cache_tokens": (policy.placement.sampler if policy.placement else memory).cache_tokens,
        },
    }
