"""Plays a policy's episodes as the `eval` settings say, in environments of its own."""

from typing import Self

from reinforge.config.lookup import label_of
from reinforge.config.settings.control import ControlSettings
from reinforge.control.envs.factory import open_envs
from reinforge.control.episodes import EpisodeResults, play
from reinforge.control.policy import Policy
from reinforge.control.protocols import Envs
from reinforge.control.spaces import Spaces

_MOST_ENVS = 16


class Evaluator:
    _stated: Spaces  # by the environments, which are stepped in the policy's

    def __init__(self, settings: ControlSettings) -> None:
        self._settings = settings
        self._envs: Envs | None = None

    def play(self, policy: Policy, seed: int) -> list[EpisodeResults]:
        settings, options = self._settings, self._settings.eval
        assert settings.env is not None
        if self._envs is None:
            count = min(options.episodes, _MOST_ENVS)
            self._envs = open_envs(settings.env, count, settings.control.vector, policy.device)
            self._stated = self._envs.spaces
        policy.fit_to(self._stated, label_of(settings.env.name))
        self._envs.spaces = Spaces(policy.spaces.observation, policy.env_actions)
        reads = [settings.cost_key]
        return play(
            policy,
            self._envs,
            options.episodes,
            seed,
            options.deterministic,
            reads,
            options.max_steps,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._envs:
            self._envs.close()
