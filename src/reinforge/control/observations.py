"""Packing an observation of any structure into the flat row that the networks read."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from reinforge.core.errors import UserError


class ObservationError(UserError):
    """An observation is not in its space. By default the message blames the environment."""

    def __init__(self, finding: str) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return f"{self.finding}. Make the environment's observation_space describe what it returns."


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

    @property
    def label(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    def values(self, batch: Any) -> Tensor:
        """Its own array in a batch of observations, as [n, elements]."""
        try:
            for key in self.path:
                batch = batch[key]
            values = batch if isinstance(batch, Tensor) else torch.from_numpy(np.array(batch))
            return values.reshape(values.shape[0], math.prod(self.shape))
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise _not_in_space(error) from error

    def columns(self, values: Tensor) -> Tensor:
        if self.kind != "category":
            return values
        ranges = zip(self.starts, self.counts, strict=True)
        levels = [torch.arange(a, a + n, device=values.device) for a, n in ranges]
        return torch.cat([values[:, [i]] == level for i, level in enumerate(levels)], 1)

    def checked_columns(self, batch: Any, meant: Tensor | None) -> Tensor:
        columns = self.columns(values := self.values(batch))
        if self.kind == "category" and columns.sum().item() != values.numel():
            is_known = torch.stack([hot.any(1) for hot in columns.split(list(self.counts), 1)], 1)
            for row, i in (~is_known).nonzero().tolist():
                if meant is None or meant[row]:
                    place = f"Element {i} of the" if self.shape else "The"
                    raise ObservationError(
                        f"{place} {self.label} is {values[row, i].item()}, and its space has "
                        f"{self.starts[i]} to {self.starts[i] + self.counts[i] - 1}"
                    )
        return columns


@dataclass(frozen=True)
class ObservationSpace:
    fields: tuple[Field, ...]

    @cached_property
    def size(self) -> int:
        return sum(field.size for field in self.fields)

    @property
    def has_images(self) -> bool:
        return any(field.kind == "image" for field in self.fields)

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

    def pack(self, batch: Any, meant: Tensor | None = None) -> Tensor:
        """A batch as a vector environment gives it, in arrays or tensors, as new rows [n, size].

        Where `meant` [n] is false, the batch may hold padding that is outside the space.
        """
        return torch.cat([f.checked_columns(batch, meant).to(self.dtype) for f in self.fields], 1)

    def stack(self, observations: list[Any]) -> Tensor:
        """Rows [n, size] from a list of single observations."""
        try:
            if self._plain_type:
                rows: np.ndarray = np.array(observations, self._plain_type)
                return torch.from_numpy(rows.reshape(len(observations), self.size))
            return self.pack(_stacked(observations, [f.path for f in self.fields]))
        except (LookupError, TypeError, ValueError) as error:
            raise _not_in_space(error) from error

    def __str__(self) -> str:
        return ", ".join(
            f"{'.'.join(map(str, f.path))} {f.kind} {list(f.counts or f.shape)}".lstrip()
            for f in self.fields
        )


def _not_in_space(error: Exception) -> ObservationError:
    return ObservationError(
        f"An observation does not fit its space ({type(error).__name__}: {error})"
    )


def _stacked(items: list[Any], paths: list[tuple[str | int, ...]]) -> Any:
    if not paths[0]:
        return np.array(items)
    return {
        key: _stacked([item[key] for item in items], [p[1:] for p in paths if p[0] == key])
        for key in {path[0] for path in paths}
    }
