"""Plays a policy's episodes as the `eval` settings say, in environments of its own."""

from typing import Self

from reinforge.config.lookup import label_of
from reinforge.config.settings.control import ControlSettings
from reinforge.control.envs.opening import open_envs
from reinforge.control.episodes import Played, play
from reinforge.control.policy import Policy
from reinforge.control.records import Envs
from reinforge.core.errors import UserError

_MOST_ENVS = 16


class Examiner:
    def __init__(self, settings: ControlSettings) -> None:
        self._settings = settings
        self._envs: Envs | None = None

    def play(self, policy: Policy, seed: int) -> list[Played]:
        settings, own = self._settings, self._settings.eval
        assert settings.env is not None
        if self._envs is None:
            count = min(own.episodes, _MOST_ENVS)
            self._envs = open_envs(settings.env, count, settings.control.vector, policy.device)
        if self._envs.spaces != policy.spaces:
            raise UserError(
                f"The policy was trained for {policy.spaces}, and {label_of(settings.env.name)} "
                f"has {self._envs.spaces}. Choose an environment with the same spaces."
            )
        reads = [settings.cost_key]
        return play(policy, self._envs, own.episodes, seed, own.deterministic, reads, own.max_steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._envs:
            self._envs.close()
