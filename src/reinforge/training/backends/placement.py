"""What a run will hold: in one process, or in each role on a cluster."""

from __future__ import annotations

import functools
import logging
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from reinforge.cluster.layout import Layout, Size, choose_layout
from reinforge.config.settings import Settings
from reinforge.models.devices import Hardware
from reinforge.models.memory.plan import GB, MemoryPlan, plan_memory
from reinforge.models.memory.shape import Shape
from reinforge.training.planning.aux_models import AuxModelPlan

if TYPE_CHECKING:
    from reinforge.cluster.session import Cluster

log = logging.getLogger("reinforge")


@dataclass(frozen=True)
class Workload:
    shape: Shape
    settings: Settings
    hardware: Hardware
    aux_models: AuxModelPlan
    longest_prompt: int
    episode_tokens: int | None = None
    trains: bool = True
    samples: bool = True


@dataclass(frozen=True)
class Placement:
    cluster: Cluster
    layout: Layout
    sampler: MemoryPlan  # of each


def plan_roles(work: Workload, cluster: Cluster | None) -> tuple[MemoryPlan, Placement | None]:
    """The plan of the one process. On a cluster, that of each learner, and the rest."""
    plan = functools.partial(
        plan_memory, longest_prompt=work.longest_prompt, episode_tokens=work.episode_tokens
    )
    learning = functools.partial(
        plan,
        work.shape,
        work.settings,
        others=work.aux_models.memory,
        passes=work.aux_models.passes,
    )
    if cluster is None:
        return _checked(learning(work.hardware, trains=work.trains), work), None
    settings, shape = cluster.settings, work.shape
    if not work.trains:  # it writes replies once, from files that no learner publishes
        own = {"engine": "builtin", "vllm": type(settings.vllm)(), "max_staleness": 0}
        own["sampler"] = settings.sampler.model_copy(update={"gpus": None})
        settings = settings.model_copy(update=own) if settings.engine == "vllm" else settings
    if settings.engine == "vllm":  # it holds every weight in the precision that it computes in
        excess = (4 - work.hardware.dtype.itemsize) * shape.trained_count
        shape = replace(shape, weights=shape.weights - excess, derived=0)
    state = work.shape.weights + 12 * shape.trained_count + sum(work.aux_models.memory.values())
    gpu = 0 if work.hardware.is_cpu else work.hardware.memory()
    size = Size(state * work.trains, shape.weights * work.samples, gpu)
    layout = choose_layout(settings, cluster.nodes, size)
    cluster.refuse_shortfall(layout)
    learners, samplers = layout.shares["learner"], layout.shares["sampler"]
    # What one role keeps on a shared GPU while the other works. vLLM moves its weights off.
    is_shared = layout.colocated and bool(gpu)
    asleep = shape.weights * (is_shared and settings.engine == "builtin")
    hardware = _part_of(work.hardware, learners.gpus, asleep)
    learner = learning(hardware, shards=max(learners.count, 1), samples=False)
    hardware = _part_of(work.hardware, samplers.gpus, sum(learner.held.values()) * is_shared)
    sampler = plan(shape, _for_each_sampler(work.settings, samplers.count), hardware, trains=False)
    if work.trains:
        _checked(learner, work, "Each learner", "Ask for more (cluster.learners), train")
    if work.samples and not settings.vllm.url:
        _checked(sampler, work, "Each sampler", "Give it more GPUs (cluster.sampler.gpus), train")
    return learner if work.trains else sampler, Placement(cluster, layout, sampler)


def _part_of(hardware: Hardware, gpus: float, taken: int) -> Hardware:
    """`taken` is of each GPU."""
    if hardware.is_cpu:
        return hardware
    return replace(hardware, size=max(int((hardware.memory() - taken) * (gpus or 1)), 1))


def _for_each_sampler(settings: Settings, count: int) -> Settings:
    prompts = math.ceil(settings.rollout.prompts * (settings.max_staleness + 1) / max(count, 1))
    rollout = settings.rollout.model_copy(update={"prompts": prompts})
    return settings.model_copy(update={"rollout": rollout})


def _checked(
    memory: MemoryPlan, work: Workload, who: str = "This", advice: str = "Train"
) -> MemoryPlan:
    if memory.peak > memory.limit:
        is_fixed = work.trains and work.settings.offline.examples
        log.warning(
            "%s needs about %.1f GB, and there are %.1f GB. %s an adapter "
            "(model.adapter=lora), hold its base in 4 bits (model.bits=4), or lower %s.",
            who,
            memory.peak / GB,
            memory.limit / GB,
            advice,
            "offline.max_length" if is_fixed else "rollout.max_tokens",
        )
    return memory
