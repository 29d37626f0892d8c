"""What an agent sees and does, and the conversions at the boundary with an environment.

Inside, an observation is one flat row, whatever its structure. A discrete action is an index from
0. A continuous one is a flat row in which the bounds are -1 and 1.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from reinforge.core.errors import UserError


@dataclass(frozen=True)
class Field:
    """One array of an observation."""

    path: tuple[str | int, ...]  # the keys that lead to it in dictionaries and tuples
    kind: Literal["vector", "image", "category"]
    shape: tuple[int, ...]  # as the environment gives it
    starts: tuple[int, ...] = ()  # of a category: each element's least value,
    counts: tuple[int, ...] = ()  # and how many it has

    @property
    def size(self) -> int:
        return sum(self.counts) or math.prod(self.shape)

    def columns(self, batch: Any) -> Tensor:
        try:
            for key in self.path:
                batch = batch[key]
            values = batch if isinstance(batch, Tensor) else torch.from_numpy(np.array(batch))
            values = values.reshape(values.shape[0], math.prod(self.shape))
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise _misfit(error) from error
        if self.kind != "category":
            return values
        ranges = enumerate(zip(self.starts, self.counts, strict=True))
        hot = [
            values[:, [i]] == torch.arange(a, a + n, device=values.device) for i, (a, n) in ranges
        ]
        return torch.cat(hot, 1)


@dataclass(frozen=True)
class ObservationSpace:
    fields: tuple[Field, ...]

    @cached_property
    def size(self) -> int:
        return sum(field.size for field in self.fields)

    @cached_property
    def dtype(self) -> torch.dtype:
        """Images alone stay bytes, which take a quarter of the room."""
        return torch.uint8 if all(f.kind == "image" for f in self.fields) else torch.float32

    @cached_property
    def _plain_type(self) -> type | None:
        """If an observation is one array that is already its row."""
        if self.fields[0].path or self.fields[0].kind == "category":
            return None
        return np.uint8 if self.dtype == torch.uint8 else np.float32

    def pack(self, batch: Any) -> Tensor:
        """A batch as a vector environment gives it, in arrays or tensors, as new rows [n, size]."""
        return torch.cat([field.columns(batch).to(self.dtype) for field in self.fields], 1)

    def stack(self, observations: list[Any]) -> Tensor:
        """The same, from single observations."""
        try:
            if self._plain_type:
                rows: np.ndarray = np.array(observations, self._plain_type)
                return torch.from_numpy(rows.reshape(len(observations), self.size))
            return self.pack(_stacked(observations, [f.path for f in self.fields]))
        except (LookupError, TypeError, ValueError) as error:
            raise _misfit(error) from error

    def __str__(self) -> str:
        return ", ".join(
            f"{'.'.join(map(str, f.path))} {f.kind} {list(f.counts or f.shape)}".lstrip()
            for f in self.fields
        )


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
class ContinuousActions:
    shape: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def is_bounded(self) -> bool:
        return all(map(math.isfinite, self.low + self.high))

    @cached_property
    def _frame(self) -> Tensor:
        """Rows: low, high, centre, radius. An element without both bounds is not rescaled."""
        low, high = np.array(self.low), np.array(self.high)
        ends = np.where(np.isfinite(low) & np.isfinite(high), [low, high], [[-1.0], [1.0]])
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


@dataclass(frozen=True)
class Spaces:
    observation: ObservationSpace
    action: DiscreteActions | ContinuousActions

    def __str__(self) -> str:
        return f"observations: {self.observation}; actions: {self.action}"


def describe_spaces(observation: Any, action: Any) -> Spaces:
    """From the Gymnasium spaces of a single environment."""
    if not (fields := tuple(_fields(observation, ()))):
        raise UserError(f"The observation space {observation} is empty. Give it an array.")
    return Spaces(ObservationSpace(fields), _actions(action))


def within(space: Any, actions: Tensor) -> np.ndarray:
    """Actions in the environment's units as a new array, of its space's type and within bounds."""
    array = actions.numpy(force=True).astype(space.dtype)
    if array.dtype.kind == "f" and array.dtype != np.float32:  # its bounds were rounded
        return array.clip(space.low, space.high)
    return array


def _misfit(error: Exception) -> UserError:
    return UserError(
        f"An observation does not fit its space ({type(error).__name__}: {error}). Make the "
        "environment's observation_space describe what it returns."
    )


def _fields(space: Any, path: tuple[str | int, ...]) -> Iterator[Field]:
    from gymnasium import spaces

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


def _actions(space: Any) -> DiscreteActions | ContinuousActions:
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        return DiscreteActions(int(space.n), int(space.start))
    if isinstance(space, spaces.Box) and np.issubdtype(space.low.dtype, np.floating):
        return ContinuousActions(tuple(map(int, space.shape)), _flat(space.low), _flat(space.high))
    raise UserError(
        f"The action space is {space}, which is not supported. Wrap the environment so that it "
        "takes Discrete, or a Box of floats."
    )


def _flat(values: Any) -> tuple[Any, ...]:
    return tuple(np.ravel(values).tolist())


def _stacked(items: list[Any], paths: list[tuple[str | int, ...]]) -> Any:
    if not paths[0]:
        return np.array(items)
    return {
        key: _stacked([item[key] for item in items], [p[1:] for p in paths if p[0] == key])
        for key in {path[0] for path in paths}
    }
