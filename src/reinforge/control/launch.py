"""Builds a control run from its settings, and starts or resumes it in its folder."""

import contextlib
import importlib.metadata
import logging
import os
import platform
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Generator

from reinforge.config.lookup import label_of
from reinforge.config.run_config import as_tables, defaults_in, user_code
from reinforge.config.settings import PartSpec
from reinforge.config.settings.control import ControlSettings
from reinforge.config.settings.control_replay import ReplaySettings
from reinforge.control.envs.factory import factory_of, open_envs
from reinforge.control.episodes import Evaluator
from reinforge.control.job import STATE, ControlJob
from reinforge.control.on_policy.agent import OnPolicyAgent
from reinforge.control.policy import read_policy, read_policy_spec
from reinforge.control.progress import progress_labels
from reinforge.control.protocols import Agent, Envs, LearnedReward, Transitions
from reinforge.control.spaces import RETRAIN, ContinuousActions, FactoredActions, Spaces
from reinforge.control.state import read_state, substate
from reinforge.control.torch_setup import cpu_settings, device_of
from reinforge.core.errors import UserError
from reinforge.core.seeds import derive_seed
from reinforge.runs.allocator import keep_freed_memory
from reinforge.runs.claim import describe, refuse_changes
from reinforge.runs.driver import Driver, RunSchedule, resume_point
from reinforge.runs.files import Row
from reinforge.runs.interrupts import run_to_end
from reinforge.runs.progress import Progress
from reinforge.runs.run import Run
from reinforge.runs.tracker_feed import feeds

# What may change on resume. The data may move: its fingerprint must not change.
_MACHINE = ("control.device", "control.threads")
FREE_ON_RESUME = ("steps", "checkpoint", "eval", "tracking", "data.source", *_MACHINE)
_WIDE = 1e4  # a range of actions that may be real, or may stand for none
log = logging.getLogger("reinforge")


def launch(settings: ControlSettings, run: Run, on_step: Callable[[Row], object] | None) -> None:
    keep_freed_memory()
    settings, device = _with_env(settings), device_of(settings.control)
    with contextlib.ExitStack() as stack:
        envs, data, identity = _open_envs(settings, device, stack), None, {}
        if envs:
            spaces = envs.spaces = _in_earlier_units(envs.spaces, settings, run)
        if settings.data:
            from reinforge.control.datasets.sources import load_data, spaces_of

            if not envs:
                spaces = _in_earlier_units(spaces_of(settings.data.source), settings, run)
            loaded = load_data(settings.data, spaces)
            data = loaded.transitions
            identity["training data"] = loaded.fingerprint
        identity["spaces of the environment"] = f"{derive_seed(repr(spaces)):x}"
        generator = Generator(device).manual_seed(derive_seed(settings.seed, "start"))
        with cpu_settings(settings.control, spaces):
            agent, reward = _build_agent(settings, spaces, generator, data)
        factory = factory_of(settings.env) if settings.env else None
        parts = [*filter(None, [factory]), *agent.parts, *(reward.parts if reward else ())]
        config, code = as_tables(settings, parts, run.config), user_code(parts)
        refuse_changes(run, config, identity, code, FREE_ON_RESUME, defaults_in(config, settings))
        start = resume_point(run, settings.rollouts, settings.stride)
        if start is None and settings.network.checkpoint:
            _inherit(agent, Path(settings.network.checkpoint), settings.replay)
        describe(run, config, identity, code, _details(settings, agent, identity))
        place = label_of(settings.env.name) if settings.env else "recorded episodes"
        log.info("Training on %s (%s), on %s. Run folder: %s", place, spaces, device, run.path)
        _warn_of_wide_bounds(spaces)

        evaluator = stack.enter_context(Evaluator(settings))
        stepped = envs if settings.control.envs else None
        job = ControlJob(settings, agent, generator, stepped, evaluator, reward)
        progress = Progress(on_step, feeds(run, settings.tracking), progress_labels(settings))
        driver = Driver(job, run, _cadence(settings), stack.enter_context(progress))

        async def drive() -> None:  # in a notebook, on another thread
            with cpu_settings(settings.control, spaces):
                await driver.drive(start)

        run_to_end(drive())


def _with_env(settings: ControlSettings) -> ControlSettings:
    """A data set may name its environment."""
    if settings.env or not settings.data:
        return settings
    from reinforge.control.datasets.sources import environment_of

    if name := environment_of(settings.data.source):
        return settings.model_copy(update={"env": PartSpec(name=name)})
    if settings.control.envs:
        raise UserError("The data set does not name its environment. Give it with --env.")
    return settings


def _open_envs(
    settings: ControlSettings, device: torch.device, stack: contextlib.ExitStack
) -> Envs | None:
    if settings.env is None:
        return None
    control = settings.control
    envs = open_envs(settings.env, max(control.envs, 1), control.vector, device)
    stack.callback(envs.close)
    if control.envs and envs.count != control.envs:
        raise UserError(
            f"{label_of(settings.env.name)} makes {envs.count} environments, and control.envs is "
            f"{control.envs}. Add --set control.envs={envs.count}, or give it a num_envs argument."
        )
    return envs


def _in_earlier_units(spaces: Spaces, settings: ControlSettings, run: Run) -> Spaces:
    """A policy that goes on learning keeps the scale of its actions."""
    kept = map(run.checkpoints.path, run.checkpoints.steps())
    for folder in (*kept, *map(Path, filter(None, [settings.network.checkpoint]))):
        with contextlib.suppress(UserError):  # damage is reported when the weights are read
            earlier = read_policy_spec(folder).spaces
            return replace(spaces, action=earlier.action) if earlier == spaces else spaces
    return spaces


def _warn_of_wide_bounds(spaces: Spaces) -> None:
    if not isinstance(actions := spaces.action, ContinuousActions) or spaces.is_guessed:
        return
    stated = np.array([actions.low, actions.high])
    if (np.isfinite(stated) & np.isinf(actions.ends)).any():
        log.info("The actions are %s. Bounds that large are treated as infinite.", actions)
    if (np.nan_to_num(np.diff(actions.ends, axis=0), posinf=0) >= _WIDE).any():
        log.warning(
            f"The actions are {actions}, and the policy explores that whole range. If the bounds "
            "only mean 'unbounded', make them infinite, or narrow them to where good actions lie."
        )


def _build_agent(
    settings: ControlSettings, spaces: Spaces, generator: Generator, data: Transitions | None
) -> tuple[Agent, LearnedReward | None]:
    if settings.replay and isinstance(spaces.action, FactoredActions):
        raise UserError(
            f"{settings.recipe} learns from replay, which does not take MultiDiscrete or "
            "MultiBinary actions. Choose ppo, or wrap the environment so that it takes Discrete."
        )
    reward: LearnedReward | None = None
    with torch.random.fork_rng([]):  # the first weights are drawn on the CPU
        torch.default_generator.manual_seed(derive_seed(settings.seed, "weights"))
        if settings.preferences:
            from reinforge.control.preferences.reward_learner import learned_reward

            reward = learned_reward(settings, spaces, generator)
        if settings.objective:
            return OnPolicyAgent(settings, spaces, generator), reward
        from reinforge.control.replay.agent import ReplayAgent

        return ReplayAgent(settings, spaces, generator, data, reward), reward


def _inherit(agent: Agent, folder: Path, replay: ReplaySettings | None) -> None:
    if not (folder / "policy.json").exists():
        raise UserError(
            f"network.checkpoint: {folder} holds no policy. It may have been pruned since. Name "
            "another, or start from the run's last with --from RUN."
        )
    earlier = read_policy(folder)
    stored, wanted = earlier.policy_spec, agent.policy.policy_spec
    if stored.spaces != wanted.spaces:
        advice = RETRAIN if stored.spaces.is_guessed else "Train in the same environment."
        raise UserError(
            f"The policy in {folder} does not fit, because the spaces differ (were "
            f"{stored.spaces}; now {wanted.spaces}). {advice}"
        )
    if replay and replay.guide and not replay.guide.run and stored.head != wanted.head:
        log.info("The policy in %s is of another kind, so it serves only as the guide.", folder)
        return
    kind = "replay.policy" if replay else "its kind"
    pairs = {kind: (stored.head, wanted.head)}
    pairs |= {f"network.{key}": (was, getattr(wanted.network, key)) for key, was in stored.network}
    if changes := [f"{k} (was {was}, now {now})" for k, (was, now) in pairs.items() if was != now]:
        raise UserError(
            f"The policy in {folder} does not fit, because this differs: {'; '.join(changes)}. "
            "Undo that, or let it guide a new policy: --recipe jsrl --set replay.guide.run=RUN."
        )
    agent.policy.load_state_dict(earlier.state_dict())
    if (folder / STATE).exists():
        agent.inherit(substate("agent", read_state(folder / STATE)))


def _cadence(settings: ControlSettings) -> RunSchedule:
    is_scored = settings.env and settings.eval.episodes
    return RunSchedule(
        settings.rollouts,
        settings.rollouts_between(settings.checkpoint.every),
        settings.checkpoint.keep,
        settings.rollouts_between(settings.eval.every) if is_scored else None,
        settings.stride,
    )


def _details(settings: ControlSettings, agent: Agent, identity: dict[str, str]) -> dict[str, Any]:
    packages = {n: importlib.metadata.version(n) for n in ("reinforge", "torch", "gymnasium")}
    parameters = sum(parameter.numel() for parameter in agent.policy.parameters())
    return {
        "family": "control",
        "versions": {"python": platform.python_version()} | packages,
        "seed": settings.seed,
        "model_revision": None,
        "data_fingerprint": identity.get("training data"),
        "hardware": {"device": str(agent.policy.device), "processor": platform.machine()},
        "learners": [{"pid": os.getpid(), "parameters": parameters}],
    }
