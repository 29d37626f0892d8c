"""A guide policy that begins each episode, for fewer steps as the learner improves."""

import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from reinforge.config.settings.control import ControlSettings
from reinforge.config.settings.control_replay import GuideSettings
from reinforge.control.policy import Policy, read_policy
from reinforge.control.protocols import Transitions
from reinforge.control.saved_runs import load_policy
from reinforge.control.spaces import RETRAIN, ContinuousActions, Spaces
from reinforge.control.state import State, pack_json, substate, unpack_json
from reinforge.core.errors import UserError


@dataclass
class _Episode:
    stage: int  # that in which it began, and which it keeps
    length: int = 0
    reward: float = 0.0


@dataclass
class _Curriculum:
    horizon: float  # endless until it is measured, unless it is set
    stage: int = 0  # in the first, the guide has all of its horizon, and sets the bar
    bar: float = 0.0  # the mean return that passes a stage
    recent: list[tuple[int, float]] = field(default_factory=list)  # lengths and returns


class Guide:
    def __init__(self, policy: Policy, settings: GuideSettings, envs: int) -> None:
        self._policy, self._settings = policy, settings
        self._curriculum = _Curriculum(settings.horizon or math.inf)
        self._episodes = [_Episode(0) for _ in range(envs)]

    @property
    def share(self) -> float:
        """The share of its horizon that the guide plays, in episodes that begin now."""
        return 1 - self._curriculum.stage / self._settings.stages

    def act(self, observation: Tensor, action: Tensor) -> Tensor:
        """`action`, with the guide's in its place early in each episode."""
        stages, horizon = self._settings.stages, self._curriculum.horizon
        leads = [e.length * stages < horizon * (stages - e.stage) for e in self._episodes]
        if not any(leads):
            return action
        mask = torch.tensor(leads, device=action.device).view((-1, 1)[: action.ndim])
        return torch.where(mask, self._policy.act(observation), action)

    def observe(self, transitions: Transitions) -> None:
        ended = (transitions.terminated | transitions.truncated).tolist()
        rows = zip(transitions.valid.tolist(), transitions.reward.tolist(), strict=True)
        for env, (is_valid, reward) in enumerate(rows):
            if is_valid:
                episode = self._episodes[env]
                episode.length += 1
                episode.reward += reward
                if ended[env]:
                    self._count_episode(episode)
                    self._episodes[env] = _Episode(self._curriculum.stage)

    def abandon_episodes(self) -> None:
        self._episodes = [_Episode(self._curriculum.stage) for _ in self._episodes]

    def state_dict(self) -> State:
        progress = [asdict(self._curriculum), *map(asdict, self._episodes)]
        return self._policy.state_dict(prefix="policy.") | {"progress": pack_json(progress)}

    def load_state_dict(self, state: State) -> None:
        self._policy.load_state_dict(substate("policy", state))
        curriculum, *episodes = unpack_json(state["progress"])
        self._curriculum = _Curriculum(**curriculum)
        self._episodes = [_Episode(**episode) for episode in episodes]

    def _count_episode(self, episode: _Episode) -> None:
        now, settings = self._curriculum, self._settings
        if episode.stage != now.stage or now.stage == settings.stages:
            return
        now.recent = [*now.recent, (episode.length, episode.reward)][-settings.episodes :]
        if len(now.recent) < settings.episodes:
            return
        length, reward = map(statistics.fmean, zip(*now.recent, strict=True))
        if not now.stage:
            now.horizon = settings.horizon or length
            now.bar = reward - settings.tolerance * abs(reward)
        if reward >= now.bar:
            now.stage, now.recent = now.stage + 1, []


def load_guide(
    settings: ControlSettings, guide: GuideSettings, spaces: Spaces, device: torch.device
) -> Guide:
    if guide.run:
        try:
            policy = load_policy(guide.run)
        except UserError as error:
            raise UserError(f"replay.guide.run: {error}") from None
    elif settings.network.checkpoint:
        policy = read_policy(Path(settings.network.checkpoint))
    else:
        raise UserError(
            f"{settings.recipe} needs a guide: a run that has learned the task in part. Name it "
            "with --set replay.guide=RUN."
        )
    if policy.spaces != spaces:
        advice = RETRAIN if policy.spaces.is_guessed else "Choose a run on the same environment."
        raise UserError(
            f"The guide has {policy.spaces}, and the environment has {spaces}. {advice}"
        )
    stored, played = policy.spaces.action, spaces.action
    if (
        isinstance(stored, ContinuousActions)
        and isinstance(played, ContinuousActions)
        and stored.is_anchored != played.is_anchored
    ):
        policy.env_actions = played  # the environment takes actions in the learner's units
    return Guide(policy.to(device), guide, settings.control.envs)
