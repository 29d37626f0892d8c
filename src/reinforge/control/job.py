"""The loop of control, as a job for the run driver. One of the driver's steps is a rollout."""

import dataclasses
import logging
import math
import statistics
from pathlib import Path

from torch import Generator

from reinforge.config.settings.control import ControlSettings
from reinforge.control import state
from reinforge.control.episodes import (
    EpisodeResults,
    EpisodeTracker,
    Evaluator,
    mean_total,
    summary,
)
from reinforge.control.protocols import Agent, Envs, LearnedReward
from reinforge.core.errors import ReinforgeError
from reinforge.core.seeds import derive_seed
from reinforge.runs.driver import Outcome
from reinforge.runs.files import Row

STATE = "state.safetensors"
# Every run's metrics have these columns.
_BLANK = dict.fromkeys(("reward", "tokens_generated", "grad_norm", "logprob_gap"))
log = logging.getLogger("reinforge")


class ControlJob:
    """Implements the run driver's `Job`. In offline training it has no `envs`."""

    def __init__(
        self,
        settings: ControlSettings,
        agent: Agent,
        generator: Generator,
        envs: Envs | None,
        evaluator: Evaluator,
        reward: LearnedReward | None,
    ) -> None:
        self._settings, self._agent, self._generator = settings, agent, generator
        self._envs, self._evaluator, self._reward = envs, evaluator, reward
        self._reads = [settings.cost_key, *(reward.reads if reward else ())]
        self._tracker = EpisodeTracker(settings.control.envs)
        self._rollouts = self._env_steps = 0
        self._has_begun = False
        self.savable = True

    async def step(self, step: int) -> Outcome:
        settings, self.savable = self._settings, False
        self._generator.manual_seed(derive_seed(settings.seed, "rollout", step))
        row = _BLANK | (self._collect(self._envs) if self._envs else {})
        learned = self._agent.learn(step * settings.stride)
        if self._reward:
            learned |= self._reward.learn(step * settings.stride)
        for name, value in learned.items():
            if isinstance(value, float) and not math.isfinite(value):
                clip = "" if settings.optim.max_grad_norm else ", or set optim.max_grad_norm"
                raise ReinforgeError(
                    f"Learning diverged by step {step * settings.stride}: {name} is {value}. "
                    f"Earlier checkpoints are intact. Lower optim.lr{clip}."
                )
        self._rollouts, self.savable = step, True
        return Outcome(row | {"env_steps": self._env_steps} | learned, episodes=None)

    def _collect(self, envs: Envs) -> Row:
        settings, agent, reward = self._settings, self._agent, self._reward
        if not self._has_begun:
            envs.reset(derive_seed(settings.seed, "train", self._rollouts))
            self._has_begun = True
        start, steps = self._rollouts * settings.stride, []
        for step in range(start, start + settings.stride, envs.count):
            seen = envs.step(agent.act(envs.observation, step), self._reads)
            steps.append(seen)
            if reward:
                reward.observe(seen)
                guessed = reward.reward(seen.observation, seen.action).where(seen.valid, 0)
                seen = dataclasses.replace(seen, reward=guessed)
            agent.observe(seen, step + envs.count)
        under_way = self._tracker.lengths.sum()
        ended = self._tracker.add(steps)
        self._env_steps += int(self._tracker.lengths.sum() - under_way)
        self._env_steps += sum(episode.length for episode in ended)
        return _means(ended, settings.cost_key)

    async def evaluate(self) -> Outcome:
        settings = self._settings
        played = self._evaluator.play(self._agent.policy, derive_seed(settings.seed, "eval"))
        row = {"env_steps": self._env_steps} | summary(played, settings.cost_key)
        row["mean_reward"] = row["mean_return"]  # the name that every kind of run has
        if settings.constraint:  # the best checkpoint is the best of those within the limit
            is_within = row.get("mean_cost", 0) <= settings.constraint.limit
            row["feasible_return"] = row["mean_return"] if is_within else None
            row["measure"] = "feasible_return"
        row["setup"] = settings.eval.model_dump_json(exclude={"every"})
        episodes = [{"reward": e.reward, "length": e.length, "info": e.totals} for e in played]
        return Outcome(row, episodes)

    def save(self, folder: Path) -> None:
        self._agent.policy.save(folder)
        tensors = state.join_states(self._stateful)
        tensors["counts"] = state.pack_json([self._rollouts, self._env_steps])
        if self._envs and self._has_begun:
            tensors |= {f"envs.{name}": x for name, x in self._envs.state_dict().items()}
        state.write_state(folder / STATE, tensors)

    async def load(self, folder: Path) -> None:
        self._agent.policy.load_state_dict(state.read_state(folder / "policy.safetensors"))
        tensors = state.read_state(folder / STATE)
        state.load_states(self._stateful, tensors)
        self._rollouts, self._env_steps = state.unpack_json(tensors["counts"])
        if self._envs and self._rollouts:
            self._has_begun = self._envs.restore(state.substate("envs", tensors))
            if not self._has_begun:
                log.info("The episodes under way cannot be restored, so new ones begin.")
                self._tracker.abandon_episodes()
                self._agent.abandon_episodes()
                if self._reward:
                    self._reward.abandon_episodes()

    def export(self, folder: Path) -> None:
        self._agent.policy.save(folder)

    @property
    def _stateful(self) -> dict[str, state.Stateful]:
        always: dict[str, state.Stateful] = {"agent": self._agent, "tally": self._tracker}
        return always | ({"reward": self._reward} if self._reward else {})


def _means(ended: list[EpisodeResults], cost: str) -> Row:
    row = {
        "reward": statistics.fmean(episode.reward for episode in ended) if ended else None,
        "length": statistics.fmean(episode.length for episode in ended) if ended else None,
        "episodes": len(ended),
    }
    mean_cost = mean_total(ended, cost)
    return row if mean_cost is None else row | {"cost": mean_cost}
