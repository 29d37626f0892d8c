"""Everything about a training run that can be settled, and refused, before the weights load."""

from __future__ import annotations

import inspect
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from reinforge.config.aux_models import AuxModelSpec
from reinforge.config.lookup import built_in
from reinforge.config.parts import Part, load_part
from reinforge.config.recipes import load_recipe
from reinforge.config.resolve import validate
from reinforge.config.schedules import Schedule, is_schedule
from reinforge.config.settings import ObjectiveSettings, Settings
from reinforge.config.tables import part_tables
from reinforge.core.errors import UserError
from reinforge.envs.runtime.env_factory import EnvFactory
from reinforge.evaluation.overlap import warn_of_overlap
from reinforge.learner import resets
from reinforge.objectives.engine.objective import Objective
from reinforge.objectives.engine.views import Text
from reinforge.rewards.grader import Rewards
from reinforge.strategies.draw.async_queue import refuse_running_ahead
from reinforge.strategies.sources.rollout_source import Strategy, load_strategy
from reinforge.training.offline.plan import Fixed, plan_fixed
from reinforge.training.planning.aux_models import check_routes
from reinforge.training.planning.inputs import TaskSets, has_own_measure, is_scored_by_reward
from reinforge.training.planning.learning_rate import default_lr
from reinforge.training.planning.policy import PolicyPlan, plan_policy
from reinforge.training.planning.requirements import at_their_longest, refuse_unmet_needs

if TYPE_CHECKING:
    from reinforge.cluster.session import Cluster

MAIN = "objective"  # the name of the objective that a batch is for, unless it says otherwise
DEFAULT_STEPS = 100
log = logging.getLogger("reinforge")


@dataclass(frozen=True)
class TrainingPlan:
    settings: Settings  # with `optim.lr` filled in; `steps` too, once the examples are known
    tasks: TaskSets
    rewards: Rewards
    strategy: Strategy
    objectives: dict[str, Objective]
    reset: Part | None
    policy: PolicyPlan
    env_factory: EnvFactory
    fixed: Fixed | None = None  # where the replies are not sampled at each step

    @property
    def objective(self) -> Objective:
        return self.objectives[MAIN]

    @property
    def steps(self) -> int:
        assert self.settings.steps is not None
        return self.settings.steps

    @property
    def parts(self) -> list[Part]:
        parts = [*self.rewards.parts, *self.strategy.parts, *self.objective.stages.parts]
        parts += [*self.env_factory.parts, *(self.fixed.parts if self.fixed else ())]
        return [*parts, self.reset] if self.reset else parts

    @property
    def is_ready(self) -> bool:
        """False while replies are still to be drawn or graded."""
        return self.fixed is None or self.fixed.is_ready

    def ready(self, files: Sequence[Path | None] = (None, None)) -> TrainingPlan:
        """With the fixed replies made into groups. `files` keep those that must be collected."""
        if self.fixed is None or self.is_ready:
            return self
        fixed, settings = self.fixed.ready(files), self.settings
        samples = is_scored_by_reward(settings, self.tasks.held_out)
        policy = self.policy.sized_for(settings, *fixed.shape, samples=samples)
        settings = _with_steps(settings, len(fixed.train))
        return replace(self, settings=settings, policy=policy, fixed=fixed)


def plan_training(
    settings: Settings,
    tasks: TaskSets,
    rewards: Rewards,
    env_factory: EnvFactory,
    cluster: Cluster | None = None,
) -> TrainingPlan:
    objectives, strategy = load_method(settings, rewards)
    objective, is_fixed, reset = objectives[MAIN], bool(settings.offline.examples), None
    if settings.optim.reset:
        reset = load_part("optim.reset", settings.optim.reset, built_in(resets), resets.INPUTS)
    if tasks.held_out and not has_own_measure(settings):
        rewards.require()
    parts = [*strategy.parts, *(p for o in objectives.values() for p in o.stages.parts)]
    refuse_unmet_needs(
        [*parts, *rewards.parts],
        tasks.train,
        models=settings.objective.models,
        heads=objective.aux_spec.heads,
        objectives=settings.objectives,
        turns_from=next((key for key in ("tool", "env", "agent") if getattr(settings, key)), None),
    )
    policy, tasks = _plan_policy(settings, tasks, env_factory, strategy, objectives, cluster)
    rewards.check_vocabulary(settings.model.name, policy.source.tokenizer.get_vocab())
    for each in objectives.values():
        each.text = Text(policy.chat, policy.source.tokenizer, policy.aux_models.context)
        check_routes(each.stages.names.declared, [*tasks.train, *tasks.held_out])
    warn_of_overlap(tasks.train, tasks.held_out)
    for sentence in objective.inert_parts(partial(_differs_from_recipe, settings.recipe)):
        log.info("%s", sentence)
    settings, fixed = _with_lr(settings, policy), None
    if is_fixed:
        fixed = plan_fixed(settings, tasks, rewards, env_factory, strategy, objective, policy)
    else:
        settings = _with_steps(settings, len(tasks.train))
    plan = TrainingPlan(
        settings, tasks, rewards, strategy, objectives, reset, policy, env_factory, fixed
    )
    if cluster and cluster.settings.engine == "vllm":
        from reinforge.sampling.vllm.capabilities import refuse_unsupported

        refuse_unsupported(plan)
    return plan if fixed and fixed.must_collect else plan.ready()


def load_method(settings: Settings, rewards: Rewards) -> tuple[dict[str, Objective], Strategy]:
    """The parts, checked against each other. It needs neither the model nor the data."""
    objectives, strategy = _objectives(settings), load_strategy(settings.strategy)
    if objectives[MAIN].needs_reward and not settings.offline.examples:
        rewards.require()
    _refuse_bad_combinations(settings, objectives[MAIN], strategy)
    return objectives, strategy


def _objectives(settings: Settings) -> dict[str, Objective]:
    chosen = {MAIN: settings.objective}
    for name, recipe in settings.objectives.items():
        if name == MAIN:
            raise UserError(f"objectives.{name}: that name is taken. Choose another.")
        tables = load_recipe(recipe).tables.get("objective", {})
        chosen[name] = validate(ObjectiveSettings, tables, ("objectives", name))
    rest = settings.optim, settings.policy_tokens, settings.seed
    bound = settings.max_staleness
    return {name: Objective(own, *rest, max_staleness=bound) for name, own in chosen.items()}


def _plan_policy(
    settings: Settings,
    tasks: TaskSets,
    env_factory: EnvFactory,
    strategy: Strategy,
    objectives: dict[str, Objective],
    cluster: Cluster | None,
) -> tuple[PolicyPlan, TaskSets]:
    """The policy, and the tasks without those whose prompts are too long to be sampled from."""
    aux_specs = [objective.aux_spec for objective in objectives.values()]
    models = {label: model for own in aux_specs for label, model in own.models.items()}
    heads = {label: head for own in aux_specs for label, head in own.heads.items()}
    aux_spec = AuxModelSpec(models, heads, settings.seed)
    for label in (label for label, model in models.items() if model.mask and cluster):
        raise UserError(
            f"objective.models.{label}.mask needs that model beside the sampler, and on a cluster "
            "samplers hold only the policy. Remove `cluster`, or choose another recipe."
        )
    if settings.offline.examples:
        sampled = tasks.held_out if is_scored_by_reward(settings, tasks.held_out) else []
        policy, (fitting,) = plan_policy(
            settings, [sampled], env_factory, aux_spec=aux_spec, cluster=cluster
        )
        return policy, replace(tasks, held_out=fitting or tasks.held_out)
    contexts = [part for own in objectives.values() for part in own.stages.contexts.values()]
    parts = [*strategy.parts, *contexts]
    longest = at_their_longest(parts, tasks.train, settings.rollout.max_tokens)
    sets = [tasks.train, tasks.held_out, longest]
    policy, (train, held_out, fitting) = plan_policy(
        settings, sets, env_factory, aux_spec=aux_spec, cluster=cluster
    )
    ids = {task.id for task in (fitting if longest else train)}
    return policy, TaskSets([task for task in train if task.id in ids], held_out)


def _differs_from_recipe(recipe: str, part: Part) -> bool:
    """Whether the user chose or changed the part. A recipe file is the user's own."""
    tables = load_recipe("grpo" if recipe.endswith(".toml") else recipe).tables
    spec = dict(part_tables(tables)).get(part.key)
    if spec is None:
        return True
    declared = inspect.signature(part.function).parameters
    usual = {key: spec.get(key, declared[key].default) for key in part.settings}
    usual = {key: Schedule(**own) if is_schedule(own) else own for key, own in usual.items()}
    return spec["name"] != part.name or part.settings != usual


def _with_steps(settings: Settings, tasks: int) -> Settings:
    steps = settings.steps or DEFAULT_STEPS
    if settings.epochs:
        steps = math.ceil(settings.epochs * tasks / settings.rollout.prompts)
    return settings.model_copy(update={"steps": steps, "epochs": None})


def _with_lr(settings: Settings, policy: PolicyPlan) -> Settings:
    if settings.optim.lr is not None:
        return settings
    shape = policy.memory.shape
    parameters = shape.product_count + shape.vocabulary_count * shape.width_count
    lr = default_lr(parameters, policy.source.has_adapter, settings.offline)
    return settings.model_copy(update={"optim": settings.optim.model_copy(update={"lr": lr})})


def _refuse_bad_combinations(settings: Settings, objective: Objective, strategy: Strategy) -> None:
    refuse_running_ahead(settings, strategy)
    rollout, explore = settings.rollout, strategy.explore
    for key in ("search", "shift"):
        if getattr(settings.eval, key):
            raise UserError(
                f"eval.{key} is a setting of `reinforge eval`, and does nothing in training. "
                "Remove it."
            )
    if settings.optim.updates_per_batch > rollout.prompts:
        raise UserError(
            f"optim.updates_per_batch = {settings.optim.updates_per_batch} needs a group for each "
            f"update, and rollout.prompts = {rollout.prompts}. Lower one or raise the other."
        )
    if settings.offline.examples:
        return
    if 0 in getattr(rollout.temperature, "values", [rollout.temperature]):
        raise UserError(
            "rollout.temperature = 0 makes all replies the same, so nothing can be learned. "
            "Raise it; for greedy evaluation, set eval.temperature=0."
        )
    if rollout.top_k == 1:
        raise UserError("rollout.top_k = 1 makes all replies the same. Raise it, or unset it.")
    objective.check_group_size(rollout.group_size)
    is_built_in = explore.function.__module__.startswith("reinforge.")
    for part in objective.stages.parts:
        lacking = is_built_in and not getattr(explore.function, "gives_baseline", False)
        if "baseline" in part.inputs and lacking:
            raise UserError(
                f"{part} needs a baseline reply, which {explore} does not draw. "
                "Set strategy.explore=with_greedy_baseline."
            )
