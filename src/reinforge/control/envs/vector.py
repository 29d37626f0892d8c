"""Vector environments, in arrays or in tensors, whichever way they reset."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from reinforge.control.envs.errors import check_observation, check_step, raise_env_error
from reinforge.control.protocols import Transitions
from reinforge.control.spaces import describe_spaces, to_env_array
from reinforge.control.state import State
from reinforge.core.errors import UserError

log = logging.getLogger("reinforge")


class VectorEnvs:
    """Implements `Envs`. An environment that returns tensors is given tensors, on their device.

    `seeded` makes the environment again with a seed, for those that take one only when made.
    """

    observation: Tensor

    def __init__(
        self, env: Any, device: torch.device, seeded: Callable[[int], Any] | None = None
    ) -> None:
        self._env, self._device, self._seeded = env, device, seeded
        self.count, self._mode = int(env.num_envs), _mode_of(env)
        self.spaces = describe_spaces(env.single_observation_space, env.single_action_space)
        self._env_device: torch.device | None = None  # of its tensors, if it has any
        self._has_warned = False

    def reset(self, seed: int) -> None:
        seed %= 2**30  # each environment adds its index
        try:
            if self._seeded:
                self._env.close()
                self._env = self._seeded(seed)
            seen, _ = self._env.reset(seed=None if self._seeded else seed)
            self.observation = self._rows(seen)
        except Exception as error:
            raise_env_error(error)
        check_observation(self.observation, self.spaces)
        for key in self.spaces.observation.fields[0].path:
            seen = seen[key]
        self._env_device = seen.device if isinstance(seen, Tensor) else None
        self._valid = torch.ones(self.count, dtype=torch.bool, device=self._device)

    def step(self, action: Tensor, reads: Collection[str] = ()) -> Transitions:
        try:
            return self._step(action, reads)
        except Exception as error:
            raise_env_error(error)

    def state_dict(self) -> State:
        return {}

    def restore(self, state: State) -> bool:
        return False

    def close(self) -> None:
        self._env.close()

    def _step(self, action: Tensor, reads: Collection[str]) -> Transitions:
        moved, space = self.spaces.action.to_env(action), self._env.single_action_space
        env_action = moved.to(self._env_device) if self._env_device else to_env_array(space, moved)
        seen, reward, terminated, truncated, info = self._env.step(env_action)
        before, valid, rows = self.observation, self._valid, self._rows(seen)
        terminated = self._column(terminated, torch.bool) & valid
        truncated = self._column(truncated, torch.bool) & valid & ~terminated
        ended, last = terminated | truncated, rows
        reward = self._column(reward, torch.float32).where(valid, 0)
        numbers = self._numbers(info, reads)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._valid = ~ended
        elif ended.any():
            if self._mode is AutoresetMode.SAME_STEP:
                last = self._final_rows(info, rows, ended, truncated)
                if isinstance(final := info.get("final_info"), Mapping):
                    ends = self._numbers(final, reads)
                    for key in {**numbers, **ends}:
                        numbers[key] = ends.get(key, 0) * ended + numbers.get(key, 0) * ~ended
            else:
                mask = (
                    ended.to(self._env_device, copy=True)
                    if self._env_device
                    else ended.cpu().numpy().copy()
                )
                first, _ = self._env.reset(options={"reset_mask": mask})
                rows = self._rows(first).where(ended[:, None], rows)
            check_observation(rows, self.spaces)
        numbers = {key: values.where(valid, 0) for key, values in numbers.items()}
        step = Transitions(before, action, reward, last, terminated, truncated, valid, numbers)
        check_step(step, self.spaces)
        self.observation = rows
        return step

    def _final_rows(self, info: Any, rows: Tensor, ended: Tensor, truncated: Tensor) -> Tensor:
        """The rows, with each ended episode's last observation in place of its reset's."""
        final = info.get("final_obs", info.get("final_observation"))
        if final is None:
            if not self._has_warned and truncated.any():
                self._has_warned = True
                log.warning(
                    "The environment resets in the same step and gives no info['final_obs']. At a "
                    "time limit, the previous observation is used in its place."
                )
            return self.observation.where(ended[:, None], rows)
        if isinstance(final, np.ndarray) and final.dtype == object:
            final_rows = self.spaces.observation.stack(list(final[ended.cpu().numpy()]))
            return rows.index_put((ended,), final_rows.to(self._device))
        return self._rows(final, ended).where(ended[:, None], rows)

    def _numbers(self, info: Any, reads: Collection[str]) -> dict[str, Tensor]:
        keys = [key for key in reads if key in info and _is_numeric(info[key], self.count)]
        return {key: self._column(info[key], torch.float32) for key in keys}

    def _rows(self, batch: Any, meant: Tensor | None = None) -> Tensor:
        return self.spaces.observation.pack(batch, meant).detach().to(self._device)

    def _column(self, values: Any, dtype: torch.dtype) -> Tensor:
        values = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
        return values.detach().to(self._device, dtype, copy=True).reshape(self.count)


def _is_numeric(values: Any, count: int) -> bool:
    if isinstance(values, Tensor):
        return values.numel() == count
    return isinstance(values, np.ndarray) and values.size == count and values.dtype.kind in "biuf"


def _mode_of(env: Any) -> AutoresetMode:
    # Older Gymnasiums share one `metadata` between all vectors of a class, so it comes second.
    metadata = getattr(env, "metadata", {})
    mode = getattr(env, "autoreset_mode", None) or metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise UserError(
            "The vector environment does not say how it resets, and a wrong guess would learn from "
            "resets. Set its metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
        ) from None
