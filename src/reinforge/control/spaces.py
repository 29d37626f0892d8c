"""Observation and action spaces, converted from Gymnasium's and back again.

Inside, a discrete action is an index from 0, or a row of them if it has several factors. A
continuous one is a flat row in which the bounds are -1 and 1.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from reinforge.control.observations import Field, ObservationSpace
from reinforge.core.errors import UserError

UNBOUNDED = 1e8  # a bound so large is a way to write "unbounded", as the largest float32 is


@dataclass(frozen=True)
class DiscreteActions:
    size: int
    start: int = 0

    def to_env(self, action: Tensor) -> Tensor:
        return action + self.start

    def from_env(self, action: Tensor) -> Tensor:
        return action.reshape(-1).long() - self.start

    def __str__(self) -> str:
        return f"one of {self.size}" + (f" from {self.start}" if self.start else "")


@dataclass(frozen=True)
class FactoredActions:
    """Several discrete choices at once."""

    shape: tuple[int, ...]
    starts: tuple[int, ...]
    counts: tuple[int, ...]

    is_bounded: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return sum(self.counts)

    def to_env(self, action: Tensor) -> Tensor:
        return (action + torch.tensor(self.starts, device=action.device)).reshape(-1, *self.shape)

    def from_env(self, action: Tensor) -> Tensor:
        starts = torch.tensor(self.starts, device=action.device)
        return action.reshape(-1, len(starts)).long() - starts

    def __str__(self) -> str:
        starts = f" from {list(self.starts)}" if any(self.starts) else ""
        return f"one each of {list(self.counts)}{starts}"


@dataclass(frozen=True)
class ContinuousActions:
    shape: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    # A policy that was stored without this scaled to any finite bounds, and centred the rest on 0.
    is_anchored: bool = dataclasses.field(default=False, repr=False, compare=False)

    @property
    def size(self) -> int:
        return len(self.low)

    @cached_property
    def ends(self) -> np.ndarray:
        """Rows: the low and high bounds that count."""
        stated = np.array([self.low, self.high])
        return real_bounds(*stated) if self.is_anchored else stated

    @cached_property
    def is_bounded(self) -> bool:
        return bool(np.isfinite(self.ends).all())

    @cached_property
    def _frame(self) -> Tensor:
        """Rows: low, high, centre, radius. An element without both bounds is not rescaled.

        Its centre is the allowed action nearest to 0, or every early sample might be clipped.
        """
        low, high = np.array(self.low), np.array(self.high)
        anchor = np.clip(0, low, high) * self.is_anchored
        ends = np.where(np.isfinite(self.ends).all(0), self.ends, [anchor - 1, anchor + 1])
        radius = np.maximum((ends[1] - ends[0]) / 2, np.finfo(np.float32).tiny)
        with torch.inference_mode(False):
            return torch.tensor(np.stack([low, high, ends.mean(0), radius]), dtype=torch.float32)

    def to_env(self, action: Tensor) -> Tensor:
        low, high, centre, radius = self._frame.to(action.device)
        return (centre + radius * action).clamp(low, high).reshape(-1, *self.shape)

    def from_env(self, action: Tensor) -> Tensor:
        _, _, centre, radius = self._frame.to(action.device)
        return (action.reshape(-1, self.size).float() - centre) / radius

    def __str__(self) -> str:
        return f"{list(self.shape)} numbers from {min(self.low):g} to {max(self.high):g}"


Actions = DiscreteActions | FactoredActions | ContinuousActions


@dataclass(frozen=True)
class Spaces:
    observation: ObservationSpace
    action: Actions
    # From the values in a data set, which does not state them.
    is_guessed: bool = dataclasses.field(default=False, repr=False, compare=False)

    def __str__(self) -> str:
        return f"observations: {self.observation}; actions: {self.action}"


def real_bounds(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Rows: low and high, infinite from UNBOUNDED times the action nearest to 0, or times 1."""
    ends = np.array([low, high], float)
    is_far = np.abs(ends) / UNBOUNDED >= np.abs(np.clip(0, *ends)).clip(min=1)
    return np.where(is_far, np.copysign(np.inf, ends), ends)


def describe_spaces(observation: Any, action: Any) -> Spaces:
    """From the Gymnasium spaces of a single environment."""
    if not (fields := tuple(_fields(observation, ()))):
        raise UserError(f"The observation space {observation} is empty. Give it an array.")
    return Spaces(ObservationSpace(fields), _actions(action))


def as_gymnasium(described: Spaces) -> tuple[Space, Space]:
    """The observation and action spaces that it describes. Observations have lost their bounds."""
    observation, action = _nested(described.observation.fields), described.action
    if isinstance(action, DiscreteActions):
        return observation, spaces.Discrete(action.size, start=action.start)
    if isinstance(action, FactoredActions):
        return observation, _multi_discrete(action)
    low, high = action.ends.astype(np.float32).reshape(2, *action.shape)
    return observation, spaces.Box(low, high)


def to_env_array(space: Any, actions: Tensor) -> np.ndarray:
    """Actions in the environment's units as a new array, of its space's type and within bounds."""
    array = actions.numpy(force=True).astype(space.dtype)
    if array.dtype.kind == "f" and array.dtype != np.float32:  # its bounds were rounded
        return array.clip(space.low, space.high)
    return array


def _fields(space: Any, path: tuple[str | int, ...]) -> Iterator[Field]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys: Any = sorted(space.spaces) if isinstance(space, spaces.Dict) else range(len(space))
        for key in keys:
            yield from _fields(space[key], (*path, key))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        yield Field(path, "category", tuple(space.shape or ()), _flat(space.start), _flat(counts))
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        shape = tuple(map(int, space.shape))
        is_bytes = space.dtype == np.uint8 and np.max(getattr(space, "high", 1)) == 255
        is_image = is_bytes and len(shape) in (2, 3) and sorted(shape)[-2] >= 8
        yield Field(path, "image" if is_image else "vector", shape)
    else:
        place = f" at {'.'.join(map(str, path))}" if path else ""
        raise UserError(
            f"The observation space{place} is {space}, which is not supported. Wrap the "
            "environment so that it gives Box, Discrete, MultiDiscrete or MultiBinary, or a Dict "
            "or Tuple of them."
        )


def _actions(space: Any) -> Actions:
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(int(space.n), int(space.start))
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2))
    if isinstance(space, spaces.MultiDiscrete):
        return FactoredActions(tuple(map(int, space.shape)), _flat(space.start), _flat(space.nvec))
    if isinstance(space, spaces.Box) and np.issubdtype(space.low.dtype, np.floating):
        shape = tuple(map(int, space.shape))
        return ContinuousActions(shape, _flat(space.low), _flat(space.high), is_anchored=True)
    raise UserError(
        f"The action space is {space}, which is not supported. Wrap the environment so that it "
        "takes Discrete, MultiDiscrete, MultiBinary, or a Box of floats."
    )


def _flat(values: Any) -> tuple[Any, ...]:
    return tuple(np.ravel(values).tolist())


def _nested(fields: tuple[Field, ...], depth: int = 0) -> Space:
    if len(fields[0].path) == depth:
        return _space(fields[0])
    parts: dict[Any, Space] = {
        key: _nested(tuple(field for field in fields if field.path[depth] == key), depth + 1)
        for key in dict.fromkeys(field.path[depth] for field in fields)
    }
    is_tuple = isinstance(fields[0].path[depth], int)
    return spaces.Tuple(parts.values()) if is_tuple else spaces.Dict(parts)


def _space(field: Field) -> Space:
    if field.kind == "image":
        return spaces.Box(0, 255, field.shape, np.uint8)
    if field.kind == "vector":
        return spaces.Box(-np.inf, np.inf, field.shape)
    if not field.shape:
        return spaces.Discrete(field.counts[0], start=field.starts[0])
    return _multi_discrete(field)


def _multi_discrete(spec: Field | FactoredActions) -> Space:
    counts, starts = (np.reshape(values, spec.shape) for values in (spec.counts, spec.starts))
    return spaces.MultiDiscrete(counts, start=starts)


RETRAIN = "The policy's spaces were guessed from its data. Train it again with --env."


def is_compatible(guessed: Spaces, real: Spaces) -> bool:
    """Whether the environment gives every array that the policy reads, and takes its kind of
    action. Values do not show an array's kind, nor the limits of the actions."""
    sizes = {field.path: math.prod(field.shape) for field in real.observation.fields}
    if any(sizes.get(f.path) != math.prod(f.shape) for f in guessed.observation.fields):
        return False
    if isinstance(guessed.action, DiscreteActions):
        return isinstance(real.action, DiscreteActions)
    return isinstance(real.action, ContinuousActions) and real.action.size == guessed.action.size


def translated(action: Tensor, guessed: Actions, real: Actions) -> Tensor:
    """From the agent's units in one space to those in the other."""
    action = real.from_env(chosen := guessed.to_env(action))
    if isinstance(real, DiscreteActions) and (bad := (action < 0) | (action >= real.size)).any():
        raise UserError(
            f"The policy chose action {chosen[bad][0]}, and the environment takes {real}. {RETRAIN}"
        )
    return action
