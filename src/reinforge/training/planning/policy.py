"""A policy in two steps: planned from its files, then loaded. Most mistakes show in the first."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from reinforge.cluster.layout import Role
from reinforge.config.aux_models import AuxModelSpec
from reinforge.config.settings import RolloutSettings, Settings
from reinforge.core.errors import UserError
from reinforge.core.protocols import Sampler
from reinforge.core.records import Sampling, Task
from reinforge.envs.episode_runner import EpisodeRunner
from reinforge.envs.runtime.env_factory import EnvFactory
from reinforge.models.devices import Hardware, choose_hardware, overflows_in_float16
from reinforge.models.files.source import ModelSource, open_model
from reinforge.models.loading.load import load_network, skeleton
from reinforge.models.loading.quantization import quantized
from reinforge.models.memory.plan import MemoryPlan
from reinforge.models.memory.shape import measure_shape
from reinforge.models.networks.network import Network
from reinforge.models.text.chat import Chat
from reinforge.models.text.dialogue import Dialogue
from reinforge.rewards.grader import Rewards
from reinforge.runs.allocator import use_huge_pages
from reinforge.runs.interrupts import run_to_end
from reinforge.sampling.sampler import LocalSampler
from reinforge.strategies.rollouts import Rollouts
from reinforge.training.backends.placement import Placement, Workload, plan_roles
from reinforge.training.planning.aux_models import AuxModelPlan, plan_aux_models
from reinforge.training.planning.prompts import fit_prompts

if TYPE_CHECKING:
    from reinforge.cluster.session import Cluster

_DEFAULTS = dict(RolloutSettings())
_FOR_TURNS = (
    *("max_turns", "max_episode_tokens", "max_observation_tokens", "tool_timeout"),
    *("tool_format", "describe_tools", "result_tag", "concurrent_episodes"),
)
log = logging.getLogger("reinforge")


@dataclass(frozen=True)
class PolicyPlan:
    source: ModelSource
    chat: Chat
    hardware: Hardware
    sampling: Sampling
    memory: MemoryPlan  # on a cluster, of each learner
    seed: int
    episode_runner: EpisodeRunner | None  # of episodes with many turns
    aux_models: AuxModelPlan
    placement: Placement | None = None  # on a cluster
    trains: bool = True

    @property
    def cluster(self) -> Cluster | None:
        return self.placement.cluster if self.placement else None

    def load(self, rewards: Rewards) -> tuple[Network, Rollouts]:
        network, sampler = self.load_sampler()
        return network, self.rollouts(sampler, rewards)

    def load_sampler(self) -> tuple[Network, LocalSampler]:
        memory = self.memory
        if self.hardware.is_cpu:
            use_huge_pages(memory.peak)
        network = load_network(self.source, self.hardware, self.seed, memory.longest, self.trains)
        if memory.activation_checkpointing:
            network.checkpoint_activations(memory.activation_offloading)
        network.keep_outputs(memory.kept_tokens, memory.kept_bytes)
        sampler = LocalSampler(
            network, self.chat.decode, memory.cache_tokens, memory.derived_weights, memory.states
        )
        return network, sampler

    def rollouts(self, sampler: Sampler, rewards: Rewards) -> Rollouts:
        path = (self.seed,)
        made = Rollouts(self.chat, sampler, self.sampling, rewards.grade, path, self.episode_runner)
        return replace(made, cap_unfinished=rewards.cap_unfinished)

    def describe_memory(self) -> str:
        if self.placement is None:
            return str(self.memory)
        roles: dict[Role, MemoryPlan] = {"learner": self.memory, "sampler": self.placement.sampler}
        shares = self.placement.layout.shares
        return "\n".join(f"Each {k}. {own}" for k, own in roles.items() if shares[k].count)

    def sized_for(
        self, settings: Settings, context: int, longest: int, replies: int, *, samples: bool
    ) -> PolicyPlan:
        """With its memory planned for fixed replies, and with `samples`, for evaluation too."""
        longest = max(longest, self.memory.longest * samples)
        sizes = {"group_size": replies, "max_tokens": longest - context}
        sized = settings.model_copy(update={"rollout": settings.rollout.model_copy(update=sizes)})
        work = Workload(self.memory.shape, sized, self.hardware, self.aux_models, context)
        memory, placement = plan_roles(replace(work, samples=samples), self.cluster)
        if not samples:
            memory = replace(memory, rows=0, cache_tokens=0, states=0, derived_weights=False)
        memory = replace(memory, kept_bytes=0)  # nothing trained is sampled
        return replace(self, memory=memory, placement=placement)

    def first_prompt(self, task: Task) -> str:
        """As the model sees it."""
        return (
            run_to_end(self.episode_runner.first_prompt(task))
            if self.episode_runner
            else self.chat.render(task)
        )


def plan_policy(
    settings: Settings,
    task_sets: Sequence[Sequence[Task]],
    env_factory: EnvFactory | None = None,
    *,
    trains: bool = True,
    aux_spec: AuxModelSpec | None = None,
    cluster: Cluster | None = None,
) -> tuple[PolicyPlan, list[list[Task]]]:
    """The plan, and each set of tasks without those dropped for length."""
    source = open_model(settings.model)
    hardware = _hardware(settings, source.config.model_type, cluster)
    chat = Chat(source, settings.data.chat)
    sampling = settings.rollout.sampling(chat.stop_ids)
    if settings.rollout.stop_ids and max(sampling.stop_ids) >= source.vocabulary:
        raise UserError(
            f"rollout.stop_ids holds {max(sampling.stop_ids)}, and the model's ids end at "
            f"{source.vocabulary - 1}. Mend it."
        )
    if any("\\n" in text for text in sampling.stop_strings):
        log.warning(
            "rollout.stop_strings holds a backslash and an n. For a new line, put it in double "
            """quotes: --set 'rollout.stop_strings="\\n"'"""
        )
    rounded, model = quantized(source, trains), skeleton(source)
    if not (trains or source.has_adapter):
        model.requires_grad_(False)  # so it is counted in the precision of computation
    shape = measure_shape(model, hardware, rounded)
    aux_models = plan_aux_models(aux_spec or AuxModelSpec(), source, shape, hardware)
    fitted = [
        fit_prompts(tasks, chat, aux_models.context, settings)
        if tasks and all(task.prompt for task in tasks)
        else (list(tasks), 0)
        for tasks in task_sets
    ]
    longest = max(length for _, length in fitted)
    episode_runner, sized = None, settings
    if env_factory and settings.has_turns:
        if chat.is_encoder_decoder or any(chat.image_tokens(t) for ts in task_sets for t in ts):
            raise UserError(
                "Tools, environments and agents need a decoder-only model and prompts without "
                "images. Choose another model or other data."
            )
        episode_runner = EpisodeRunner(
            env_factory, Dialogue(chat), settings, source.context, longest
        )
    elif idle := [key for key in _FOR_TURNS if getattr(settings.rollout, key) != _DEFAULTS[key]]:
        log.warning("rollout.%s does nothing without --tool, --env or --agent.", idle[0])
    if trains and settings.offline.examples and not longest:  # `sized_for` is to come
        sized = settings.model_copy(update={"rollout": RolloutSettings(max_tokens=1)})
    episode_tokens = episode_runner.max_tokens if episode_runner else None
    samples = bool(longest or not (trains and settings.offline.examples))
    work = Workload(shape, sized, hardware, aux_models, longest, episode_tokens, trains, samples)
    memory, placement = plan_roles(work, cluster)
    plan = PolicyPlan(
        source,
        chat,
        hardware,
        sampling,
        memory,
        settings.seed,
        episode_runner,
        aux_models,
        placement,
        trains,
    )
    return plan, [tasks for tasks, _ in fitted]


def _hardware(settings: Settings, model_type: str, cluster: Cluster | None) -> Hardware:
    if settings.model.precision == "float16" and overflows_in_float16(model_type):
        log.warning(
            "Models of the type %s are known to overflow in float16. If replies are garbled or "
            "gradients are not finite, remove model.precision.",
            model_type,
        )
    if cluster is None:
        return choose_hardware(settings.model, model_type)
    from reinforge.training.backends.ray_cluster import hardware_of  # imports Ray

    return hardware_of(cluster, settings.model, model_type)
