"""Plain environments, stepped in turn."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reinforge.control.envs.errors import check_observation, check_step, raise_env_error
from reinforge.control.protocols import Transitions
from reinforge.control.spaces import DiscreteActions, describe_spaces, to_env_array
from reinforge.control.state import State, pack_json, unpack_json
from reinforge.core.errors import UserError
from reinforge.core.seeds import derive_seed

_LONGEST_LOG = 100_000  # steps of one episode


@dataclass
class _ActionLog:
    """How to replay the current episode: an environment's state cannot be saved without pickle."""

    seed: int
    random: dict[str, Any] | None = None  # its generator before the reset, after the first episode
    actions: list[Any] = field(default_factory=list)


class SequentialEnvs:
    """Implements `Envs` as a loop, and can restore unfinished episodes on a resume."""

    observation: Tensor

    def __init__(self, envs: Sequence[Any], device: torch.device) -> None:
        self._envs, self._device, self.count = envs, device, len(envs)
        self._action_space = envs[0].action_space
        self.spaces = describe_spaces(envs[0].observation_space, self._action_space)
        self._is_discrete = isinstance(self.spaces.action, DiscreteActions)
        self._all_valid = torch.ones(self.count, dtype=torch.bool, device=device)
        self._none = ~self._all_valid
        self._logs: list[_ActionLog] = []

    def reset(self, seed: int) -> None:
        # Some environments hand their seed to libraries that take only 31 bits.
        self._logs = [_ActionLog(derive_seed(seed, i) % 2**31) for i in range(self.count)]
        try:
            pairs = zip(self._envs, self._logs, strict=True)
            first = [env.reset(seed=history.seed) for env, history in pairs]
        except Exception as error:
            raise_env_error(error)
        self.observation = self._first_rows(first)

    def step(self, action: Tensor, reads: Collection[str] = ()) -> Transitions:
        space = self.spaces.action
        if isinstance(space, DiscreteActions):
            actions: Any = [space.start + index for index in action.tolist()]
        else:
            actions = to_env_array(self._action_space, space.to_env(action))
        try:
            results = []
            for env, history, move in zip(self._envs, self._logs, actions, strict=True):
                if len(history.actions) < _LONGEST_LOG:
                    history.actions.append(move if self._is_discrete else move.tolist())
                results.append(env.step(move))
            seen, rewards, terminated, truncated, infos = zip(*results, strict=True)
            ended = [i for i in range(self.count) if terminated[i] or truncated[i]]
            over = self._column(terminated, np.bool_) if ended else self._none
            step = Transitions(
                self.observation,
                action,
                self._column(rewards, np.float32),
                self.spaces.observation.stack(list(seen)).to(self._device),  # before any reset
                over,
                self._column(truncated, np.bool_) & ~over if ended else self._none,
                self._all_valid,
                {
                    key: self._column([info.get(key, 0) for info in infos], np.float32)
                    for key in reads
                    if any(key in info and _is_number(info[key]) for info in infos)
                },
            )
            check_step(step, self.spaces)
            self.observation = step.next_observation
            if ended:
                self.observation = self.observation.clone()
                self.observation[ended] = self._first_rows([self._begin(i) for i in ended])
        except Exception as error:
            raise_env_error(error)
        return step

    def state_dict(self) -> State:
        trails = pack_json([asdict(history) for history in self._logs])
        return {"trails": trails, "observation": self.observation}

    def restore(self, state: State) -> bool:
        """Play each episode again from its reset, and see whether that leads to the same place."""
        self._logs = [_ActionLog(**history) for history in unpack_json(state["trails"])]
        try:
            seen = [self._replay_log(*pair) for pair in zip(self._envs, self._logs, strict=True)]
        except Exception as error:
            raise_env_error(error)
        if any(observation is None for observation in seen):
            return False
        self.observation = self.spaces.observation.stack(seen).to(self._device)
        return torch.equal(self.observation.cpu(), state["observation"].cpu())

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _begin(self, index: int) -> Any:
        env = self._envs[index]
        random = bits.state if (bits := _bits_of(env)) else None
        self._logs[index] = _ActionLog(self._logs[index].seed, random)
        return env.reset()

    def _replay_log(self, env: Any, history: _ActionLog) -> Any:
        if len(history.actions) == _LONGEST_LOG:
            return None
        observation, _ = env.reset(seed=history.seed)
        if history.random and (bits := _bits_of(env)):
            bits.state = history.random
            observation, _ = env.reset()
        for action in history.actions:
            move = action if self._is_discrete else np.array(action, self._action_space.dtype)
            observation, _, terminated, truncated, _ = env.step(move)
            if terminated or truncated:
                return None
        return observation

    def _first_rows(self, resets: list[Any]) -> Tensor:
        if not all(isinstance(reset, tuple) and len(reset) == 2 for reset in resets):
            raise UserError("The environment's reset must return (observation, info).")
        rows = self.spaces.observation.stack([observation for observation, _ in resets])
        check_observation(rows, self.spaces)
        return rows.to(self._device)

    def _column(self, values: Sequence[Any], dtype: type) -> Tensor:
        return torch.from_numpy(np.array(values, dtype).reshape(self.count)).to(self._device)


def _bits_of(env: Any) -> Any:
    bits = getattr(env.unwrapped.np_random, "bit_generator", None)
    return bits if isinstance(bits, np.random.PCG64) else None


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | np.bool_) or (isinstance(value, np.ndarray) and value.size == 1)
