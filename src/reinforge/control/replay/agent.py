"""An agent that learns from replay. It may have an environment, a data set, or both."""

import logging

import torch
from torch import Generator, Tensor

from reinforge.config.parts import Part
from reinforge.config.settings.control import ControlSettings
from reinforge.control.policy import Policy
from reinforge.control.protocols import LearnedReward, Transitions
from reinforge.control.replay.checks import check_method, check_sources
from reinforge.control.replay.experience import Experience
from reinforge.control.replay.guide import load_guide
from reinforge.control.replay.inputs import ActionDist
from reinforge.control.replay.method import load_method
from reinforge.control.replay.networks import Networks
from reinforge.control.replay.update import Updater
from reinforge.control.spaces import ContinuousActions, DiscreteActions, Spaces
from reinforge.control.state import (
    State,
    Stateful,
    join_states,
    load_states,
    pack_json,
    substate,
    unpack_json,
)
from reinforge.core.errors import UserError
from reinforge.runs.files import Row

log = logging.getLogger("reinforge")


class ReplayAgent:
    def __init__(
        self,
        settings: ControlSettings,
        spaces: Spaces,
        generator: Generator,
        data: Transitions | None,
        reward: LearnedReward | None,
    ) -> None:
        replay = settings.replay
        assert replay
        self._settings, self._replay, self._generator = settings, replay, generator
        self._method = load_method(self._replay, spaces)
        check_method(self._method, self._replay)
        check_sources(settings, self._replay, self._method)
        self.policy = Policy(spaces, settings.network, self._method.head).to(generator.device)
        self._networks = Networks(self.policy, self._method.named, self._replay, settings.optim)
        self._updater = Updater(self._method, self._networks, replay, settings.optim.lr, generator)
        self._experience = Experience(settings, self._replay, spaces, generator, data, reward)
        self._guide = replay.guide and load_guide(settings, replay.guide, spaces, generator.device)
        self._seen = 0  # environment steps
        # A data set fixes the normaliser, so that what was learned from it keeps its meaning.
        self._tracks_observations = data is None and self.policy.normalizer.enabled
        self._uncounted: list[Transitions] = []
        if data is not None:
            for rows in data.observation.split(65_536):
                self.policy.normalizer.update(rows.to(generator.device))

    @property
    def parts(self) -> list[Part]:
        return [self._method.explore, *self._method.learning_parts]

    @torch.no_grad()
    def act(self, observation: Tensor, step: int) -> Tensor:
        if self._seen < self._replay.warmup and not self._settings.network.checkpoint:
            action = self._uniform_action(len(observation))
        else:
            action = self._explore(observation, step)
        if self._guide:
            action = self._guide.act(observation, action)
        actions = self.policy.spaces.action
        # The critics must be given the action that the environment really takes.
        is_bounded = isinstance(actions, ContinuousActions) and actions.is_bounded
        return action.clamp(-1, 1) if is_bounded else action

    def observe(self, transitions: Transitions, step: int) -> None:
        self._seen += len(transitions.reward)
        self._experience.buffer.add(transitions)
        if self._tracks_observations:
            self._uncounted.append(transitions)
        if self._guide:
            self._guide.observe(transitions)

    def learn(self, step: int) -> Row:
        if steps := self._uncounted:
            rows, valid = [s.observation for s in steps], [s.valid for s in steps]
            self.policy.normalizer.update(torch.cat(rows)[torch.cat(valid)])
            self._uncounted = []
        for _ in range(self._updates_due()):
            self._updater.update(self._experience.sample(), step)
        row: Row = {**self._updater.take_metrics(), "updates": self._updater.count}
        if self._guide:
            row["guide_share"] = self._guide.share
            if self._guide.share and step >= self._settings.steps:
                log.warning(
                    "The guide still plays the start of each episode, so the policy has not "
                    "practised it. Resume with more --steps, or start again with a higher "
                    "replay.guide.tolerance."
                )
        return row

    def state_dict(self) -> State:
        counts = [self._seen, self._updater.count, self._updater.memories]
        return join_states(self._stateful()) | {"progress": pack_json(counts)}

    def load_state_dict(self, state: State) -> None:
        load_states(self._stateful(), state)
        self._seen, self._updater.count, self._updater.memories = unpack_json(state["progress"])

    def inherit(self, state: State) -> None:
        self._networks.inherit(substate("networks", state))

    def abandon_episodes(self) -> None:
        self._experience.buffer.abandon_episodes()
        if self._guide:
            self._guide.abandon_episodes()

    def _stateful(self) -> dict[str, Stateful]:
        objects: dict[str, Stateful] = {
            "networks": self._networks,
            "buffer": self._experience.buffer,
        }
        return objects | {"guide": self._guide} if self._guide else objects

    def _updates_due(self) -> int:
        if not self._settings.control.envs:
            return self._settings.control.rollout_steps
        earned = int(self._replay.updates * (self._seen - self._replay.warmup))
        return 0 if self._experience.is_empty else earned - self._updater.count

    def _explore(self, observation: Tensor, step: int) -> Tensor:
        def lookup(name: str) -> object:
            if name == "policy":
                outputs = self.policy.outputs(observation)
                return ActionDist(self.policy.head, outputs, self._generator)
            if name == "uniform_action":
                return self._uniform_action(len(observation))
            return observation if name == "observation" else self._generator

        action = self._method.explore(lookup, step, self._updater.memories).value
        actions = self.policy.spaces.action
        is_discrete = isinstance(actions, DiscreteActions)
        shape = (len(observation),) if is_discrete else (len(observation), actions.size)
        is_tensor = isinstance(action, Tensor)
        if not is_tensor or action.shape != shape or action.is_floating_point() == is_discrete:
            raise UserError(
                f"{self._method.explore} returned {action!r:.60}. Return a tensor of "
                f"{'integers' if is_discrete else 'floats'} with the shape {list(shape)}."
            )
        return action

    def _uniform_action(self, count: int) -> Tensor:
        actions, generator = self.policy.spaces.action, self._generator
        device = generator.device
        if isinstance(actions, DiscreteActions):
            return torch.randint(actions.size, (count,), generator=generator, device=device)
        return torch.empty(count, actions.size, device=device).uniform_(-1, 1, generator=generator)
