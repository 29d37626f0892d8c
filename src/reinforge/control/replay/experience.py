"""Where minibatches come from: the agent's own steps, a data set, or both."""

import os

import torch
from torch import Generator

from reinforge.config.settings.control import ControlSettings
from reinforge.config.settings.control_replay import ReplaySettings
from reinforge.control.protocols import LearnedReward, Transitions
from reinforge.control.replay.buffer import Minibatch, ReplayBuffer, Rows
from reinforge.control.spaces import Spaces
from reinforge.core.errors import UserError


class Experience:
    def __init__(
        self,
        settings: ControlSettings,
        replay: ReplaySettings,
        spaces: Spaces,
        generator: Generator,
        data: Transitions | None,
        reward: LearnedReward | None,
    ) -> None:
        self._control, self._replay, self._generator = settings.control, replay, generator
        self._reward = reward.reward if reward else None
        self.buffer = ReplayBuffer(spaces, _capacity(settings, replay, spaces), self._control.envs)
        self._data = None if data is None else ReplayBuffer.of_episodes(spaces, data)

    @property
    def is_empty(self) -> bool:
        return self._data is None and not len(self.buffer.steps)

    def sample(self) -> Minibatch:
        n_step, discount = self._replay.n_step, self._control.discount
        chosen = [pair for pair in self._choose(self._control.minibatch) if len(pair[1])]
        options = n_step, discount, self._generator.device, self._reward
        return Minibatch.joined([buffer.read(rows, *options) for buffer, rows in chosen])

    def _choose(self, size: int) -> list[tuple[ReplayBuffer, Rows]]:
        online, data = self.buffer, self._data
        if data is None:
            return [(online, online.steps[self._below(len(online.steps), size)])]
        recorded, made = len(data.steps), len(online.steps)
        if self._replay.data_share and made:
            count = round(self._replay.data_share * size)
            old, new = self._below(recorded, count), self._below(made, size - count)
        else:
            picks = self._below(recorded + made, size)
            old, new = picks[picks < recorded], picks[picks >= recorded] - recorded
        return [(data, data.steps[old]), (online, online.steps[new])]

    def _below(self, limit: int, count: int) -> Rows:
        generator = self._generator
        rows = torch.randint(limit, (count,), generator=generator, device=generator.device)
        return rows.cpu().numpy()


def _capacity(settings: ControlSettings, replay: ReplaySettings, spaces: Spaces) -> int:
    """No more than the run can fill. A step writes two rows at most."""
    envs, steps = settings.control.envs, settings.rollouts * settings.stride
    if not envs:
        return 0
    if replay.capacity < 4 * envs:
        raise UserError(
            f"replay.capacity = {replay.capacity} cannot hold two steps of {envs} environments. "
            f"Raise it to {4 * envs} or more."
        )
    row = spaces.observation.size * spaces.observation.dtype.itemsize
    needed = min(replay.capacity, steps) * row
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise UserError(
            f"The replay buffer would grow to {needed / 1e9:.0f} GB, and this machine has "
            f"{memory / 1e9:.0f} GB. Lower replay.capacity, to {memory // (2 * row)} for example."
        )
    return min(replay.capacity, 2 * steps)
