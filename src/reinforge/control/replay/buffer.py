"""Transitions to replay, with each observation held once.

A row is an observation. If a step was taken from it, the row also has that step and the number of
the row that it led to. So an episode is a chain, whose last row has no step. Links point to newer
rows and the oldest are overwritten first, so none dangles.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reinforge.control.protocols import Transitions
from reinforge.control.spaces import DiscreteActions, Spaces
from reinforge.control.state import State

Rows = NDArray[np.int64]
Reward = Callable[[Tensor, Tensor], Tensor]
_NONE = -1


@dataclass(frozen=True, slots=True)
class Minibatch:
    """Each row spans k steps: `n_step`, or fewer where its episode's record ends."""

    observation: Tensor
    action: Tensor
    reward: Tensor  # the discounted sum of k rewards
    discount: Tensor  # of what follows them: gamma^k, or 0 after a true ending
    next_observation: Tensor  # k steps on
    next_action: Tensor  # the one taken there,
    has_next_action: Tensor  # if one was

    @staticmethod
    def joined(batches: Sequence["Minibatch"]) -> "Minibatch":
        if len(batches) == 1:
            return batches[0]
        names = [field.name for field in fields(Minibatch)]
        return Minibatch(*(torch.cat([getattr(b, name) for b in batches]) for name in names))


class ReplayBuffer:
    """It lives in the host's memory, as arrays: on a few rows they are faster than tensors."""

    def __init__(self, spaces: Spaces, capacity: int, envs: int) -> None:
        is_discrete = isinstance(spaces.action, DiscreteActions)
        kind = np.uint8 if spaces.observation.dtype == torch.uint8 else np.float32
        shape = (capacity,) if is_discrete else (capacity, spaces.action.size)
        self._observation = np.empty((capacity, spaces.observation.size), kind)
        self._action = np.zeros(shape, np.int64 if is_discrete else np.float32)
        self._reward = np.zeros(capacity, np.float32)
        self._terminated = np.zeros(capacity, bool)
        self._next = np.full(capacity, _NONE)
        self._open = np.full(envs, _NONE)  # the row at which each environment stands
        self._capacity, self._written = capacity, 0
        self._steps: Rows | None = None

    @classmethod
    def of_episodes(cls, spaces: Spaces, data: Transitions) -> "ReplayBuffer":
        """From whole episodes, one after another."""
        ended = _array(data.terminated | data.truncated)
        rows = np.arange(len(ended)) + np.cumsum(ended) - ended
        buffer = cls(spaces, len(ended) + int(ended.sum()), 0)
        buffer._written = buffer._capacity
        buffer._observation[rows] = _array(data.observation)
        buffer._observation[rows[ended] + 1] = _array(data.next_observation)[ended]
        buffer._link(rows, rows + 1, data, slice(None))
        return buffer

    def add(self, transitions: Transitions) -> None:
        """One step of each environment."""
        envs = np.flatnonzero(_array(transitions.valid))
        if len(starting := envs[self._open[envs] == _NONE]):
            self._open[starting] = self._append(_array(transitions.observation)[starting])
        reached = self._append(_array(transitions.next_observation)[envs])
        self._link(self._open[envs], reached, transitions, envs)
        ended = _array(transitions.terminated) | _array(transitions.truncated)
        self._open[envs] = np.where(ended[envs], _NONE, reached)

    def abandon_episodes(self) -> None:
        self._open[:] = _NONE

    @property
    def steps(self) -> Rows:
        """The rows that can be replayed."""
        if self._steps is None:
            self._steps = np.flatnonzero(self._next[: self._written] != _NONE)
        return self._steps

    def read(
        self,
        rows: Rows,
        n_step: int,
        discount: float,
        device: torch.device,
        reward: Reward | None = None,
    ) -> Minibatch:
        """`reward`, a function of observation and action, stands in for the rewards kept."""

        def tensor(values: NDArray[np.generic]) -> Tensor:
            return torch.from_numpy(values).to(device)

        def reward_at(at: Rows) -> NDArray[np.float32]:
            if reward is None:
                return self._reward[at]
            return _array(reward(tensor(self._observation[at]), tensor(self._action[at])))

        total, last, reached = reward_at(rows), rows, self._next[rows]
        weight = np.full(len(rows), discount, np.float32)
        for _ in range(n_step - 1):
            goes_on = self._next[reached] != _NONE
            last = np.where(goes_on, reached, last)
            total = total + goes_on * weight * reward_at(last)
            weight[goes_on] *= discount
            reached = self._next[last]
        return Minibatch(
            observation=tensor(self._observation.take(rows, 0)),
            action=tensor(self._action.take(rows, 0)),
            reward=tensor(total),
            discount=tensor(weight * ~self._terminated[last]),
            next_observation=tensor(self._observation.take(reached, 0)),
            next_action=tensor(self._action.take(reached, 0)),
            has_next_action=tensor(self._next[reached] != _NONE),
        )

    def state_dict(self) -> State:
        state = {name: torch.from_numpy(a[: self._written]) for name, a in self._columns().items()}
        return state | {"open": torch.tensor(self._open), "written": torch.tensor(self._written)}

    def load_state_dict(self, state: State) -> None:
        self._written, self._steps = int(state["written"]), None
        self._open[:] = _array(state["open"])
        for name, column in self._columns().items():
            column[: self._written] = _array(state[name])

    def _columns(self) -> dict[str, NDArray[np.generic]]:
        names = ("observation", "action", "reward", "terminated", "next")
        return {name: getattr(self, f"_{name}") for name in names}

    def _append(self, observations: NDArray[np.generic]) -> Rows:
        rows = np.arange(self._written, self._written + len(observations)) % self._capacity
        self._observation[rows], self._next[rows] = observations, _NONE
        self._written += len(rows)
        return rows

    def _link(self, rows: Rows, reached: Rows, steps: Transitions, chosen: Rows | slice) -> None:
        self._action[rows] = _array(steps.action)[chosen]
        self._reward[rows] = _array(steps.reward)[chosen]
        self._terminated[rows] = _array(steps.terminated)[chosen]
        self._next[rows], self._steps = reached, None


def _array(tensor: Tensor) -> NDArray[Any]:
    return tensor.numpy(force=True)
