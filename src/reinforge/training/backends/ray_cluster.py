"""A run's learners and samplers as workers of a cluster. The controller holds no weights."""

import contextlib
import functools
import logging
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from reinforge.cluster.envs import playing_on
from reinforge.cluster.learners import RemoteLearner
from reinforge.cluster.rewards import grading_on
from reinforge.cluster.sampler_service import SamplerService
from reinforge.cluster.samplers import SamplerPool
from reinforge.cluster.session import Cluster, Factory
from reinforge.cluster.worker import results
from reinforge.config.settings import ModelSettings, Settings
from reinforge.config.user_modules import pack
from reinforge.core import images
from reinforge.core.errors import UserError
from reinforge.models.devices import Hardware, choose_hardware
from reinforge.training.backends.local import learner_plan
from reinforge.training.backends.placement import Placement
from reinforge.training.backends.sampler_plan import SamplerPlan
from reinforge.training.plan import TrainingPlan
from reinforge.training.planning.policy import PolicyPlan

log = logging.getLogger("reinforge")


class OnCluster:
    def __init__(
        self, policy: PolicyPlan, placement: Placement, settings: Settings, folder: Path | None
    ) -> None:
        cluster, self._layout = placement.cluster, placement.layout
        cluster.arrange(self._layout)
        settings = _for_workers(settings)
        self._plan = learner_plan(policy, settings)
        own = SamplerPlan(policy.source, policy.chat.decode, placement.sampler, settings)
        build: Callable[[int], Any] = own.builtin
        if cluster.settings.engine == "vllm":
            logs = (folder or Path(tempfile.mkdtemp(prefix="reinforge-"))).absolute()
            build = functools.partial(
                own.vllm, hardware=policy.hardware, folder=logs, colocated=self._layout.colocated
            )
        learners = functools.partial(
            RemoteLearner, cluster, self._plan.build, publishes=not settings.offline.examples
        )
        # Both roles load at once, unless samplers must first know which GPUs the learners have.
        first = learners() if self._layout.colocated else None
        with _starting_samplers(cluster, build, settings) as self.sampler:
            self.learner = first or learners()
        if self._layout.colocated and settings.offline.examples:
            # No rollout will put them to sleep.
            sleeping = [worker.call("release") for worker in self.sampler.workers]
            results(sleeping, cluster.settings.timeout, "free its memory")

    @property
    def is_whole(self) -> bool:
        return self.learner.failure is None

    async def share_weights(self) -> None:
        await self.sampler.refresh(self.learner.weights())

    def export(self, folder: Path) -> None:
        self.learner.each(functools.partial(self._plan.export, folder.absolute()))

    def details(self) -> dict[str, Any]:
        pairs = zip(self.learner.holdings, self.learner.workers, strict=True)
        samplers = sorted(self.sampler.workers, key=lambda worker: worker.index)
        return {
            "learners": [asdict(held) | {"host": w.place.host} for held, w in pairs if w.place],
            "samplers": [{"pid": w.place.pid, "host": w.place.host} for w in samplers if w.place],
            "fast_path": self.learner.fast,
            "layout": asdict(self._layout),
        }

    def watch(self, changed: Callable[[], None]) -> None:
        self.sampler.on_change = changed


@contextlib.contextmanager
def samplers_alone(
    policy: PolicyPlan, placement: Placement, settings: Settings
) -> Iterator[SamplerPool]:
    cluster = placement.cluster
    if cluster.settings.engine == "vllm":
        log.info("Replies that are collected once come from the built-in sampler, and not vLLM.")
    cluster.arrange(placement.layout)
    own = SamplerPlan(
        policy.source, policy.chat.decode, placement.sampler, _for_workers(settings), trains=False
    )
    with _starting_samplers(cluster, own.builtin, settings) as pool:
        pass
    try:
        yield pool
    finally:
        pool.close()
        cluster.stop("sampler")


@contextlib.contextmanager
def _starting_samplers(
    cluster: Cluster, build: Callable[[int], Any], settings: Settings
) -> Iterator[SamplerPool]:
    """They load meanwhile, and are ready afterwards."""

    def factory(index: int) -> Factory:
        return functools.partial(SamplerService.of, functools.partial(build, index))

    count = cluster.layout.shares["sampler"].count
    # A restart must not wait for a node that the run had lost: further samplers join as they can.
    first = min(count, 1) if cluster.is_restart and not cluster.layout.colocated else count
    workers = cluster.place("sampler", first)
    building = [cluster.build(worker, factory(worker.index)) for worker in workers]
    yield SamplerPool(
        workers,
        lambda index: cluster.replace("sampler", index, factory(index)),
        cluster.settings.timeout,
        together=settings.rollout.group_size,
        absent=range(first, count),
        colocated=cluster.layout.colocated,
    )
    results(building)


def _for_workers(settings: Settings) -> Settings:
    """Without the data and the objects of the user's that only the controller needs."""
    data = settings.data.model_copy(update={"source": None, "mix": {}})
    empty = ("reward", "tool", "env", "agent", "shaping", "dense_reward", "strategy", "eval")
    defaults = {key: Settings.model_fields[key].default for key in empty}
    return settings.model_copy(update=defaults | {"data": data})


@contextlib.contextmanager
def with_helpers(cluster: Cluster, plan: TrainingPlan) -> Iterator[None]:
    """Workers get the user's code and images, and rewards and environments get their workers."""
    cluster.preparations.append(pack(plan.parts).install)
    cluster.preparations.append(images.copier())
    with grading_on(cluster, plan.rewards), playing_on(cluster, plan.env_factory):
        yield


def hardware_of(cluster: Cluster, model: ModelSettings, model_type: str) -> Hardware:
    """That of the workers. The controller may have no GPU of its own."""
    settings = cluster.settings
    is_asked = settings.gpus or settings.learner.gpus or settings.sampler.gpus
    if model.device.startswith("cuda:"):
        raise UserError(
            f"model.device = {model.device}: Ray gives each worker its GPUs. Set it to cuda, and "
            "choose among them with CUDA_VISIBLE_DEVICES."
        )
    if is_asked and model.device not in ("auto", "cuda"):
        raise UserError(f"`cluster` asks for GPUs, and model.device = {model.device}. Unset one.")
    has_gpus = any(node.get("GPU") for node in cluster.nodes)
    if is_asked or model.device == "cuda" or (model.device == "auto" and has_gpus):
        return cluster.on_a_gpu(functools.partial(_measured, model, model_type))
    is_elsewhere = model.device == "auto" and choose_hardware(model).device.type == "cuda"
    return choose_hardware(model.model_copy(update={"device": "cpu"}) if is_elsewhere else model)


def _measured(model: ModelSettings, model_type: str) -> Hardware:
    hardware = choose_hardware(model, model_type)
    return replace(hardware, size=hardware.memory())
