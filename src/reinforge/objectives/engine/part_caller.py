"""Calling a part on a frame, and checking what it gives."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reinforge.config.parts import Part
from reinforge.core.errors import UserError
from reinforge.core.seeds import derive_seed
from reinforge.objectives.frame import Frame


@dataclass
class PartCaller:
    """Calls parts for one scope, and totals their metrics as (sum, count) over tokens."""

    step: int
    key: tuple[int, ...]  # the logical path of this scope's random draws
    states: dict[str, Any] | None = None
    metrics: dict[str, tuple[float, float]] = field(default_factory=dict)

    def __call__(self, part: Part, frame: Frame) -> Tensor:
        """The part's value as [episodes, tokens], with 0 at padding."""
        return self._at_tokens(part, self._value(part, frame), frame["mask"]).double()

    def statistic(self, part: Part, frame: Frame) -> Tensor:
        """The same, but it keeps its type, and may have further dimensions."""
        value, mask = self._value(part, frame), frame["mask"]
        if isinstance(value, Tensor) and value.ndim > 2 and value.shape[:2] == mask.shape:
            return value
        return self._at_tokens(part, value, mask)

    def _at_tokens(self, part: Part, value: Any, mask: Tensor) -> Tensor:
        if isinstance(value, int | float):
            value = torch.tensor(value, dtype=torch.float64)
        shapes = (), mask.shape, (len(mask), 1)
        if not isinstance(value, Tensor) or value.shape not in shapes:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise UserError(
                f"{part} returned {found}. Return a tensor of shape [episodes, tokens] or "
                f"[episodes, 1]: here {list(mask.shape)} or [{len(mask)}, 1]."
            )
        return torch.where(mask, value, value.new_zeros(()))

    def _value(self, part: Part, frame: Frame) -> Any:
        def lookup(name: str) -> Any:
            if name == "noise":
                return _noise(frame, derive_seed(*self.key, part.key))
            return self.step if name == "step" else frame[name]

        result = part(lookup, self.step, self.states)
        self.record(result.metrics, frame["mask"])
        return result.value

    def record(self, metrics: Mapping[str, Any], mask: Tensor) -> None:
        """A metric is averaged over the mask's tokens, unless it is given as (sum, count)."""
        for name, value in metrics.items():
            if isinstance(value, tuple):
                self.metrics[name] = float(value[0]), float(value[1])
                continue
            at_tokens = torch.as_tensor(value).detach().double().expand(mask.shape)[mask]
            self.metrics[name] = at_tokens.sum().item(), len(at_tokens)


def _noise(frame: Frame, seed: int) -> Tensor:
    """Uniform numbers that follow an episode's content, so that the order of rows plays no part."""
    table, copies = np.zeros((len(frame.episodes), frame.width)), Counter[int]()
    for row, episode in zip(table, frame.episodes, strict=True):
        ids = hash(tuple(turn.ids for turn in episode.turns))
        key = derive_seed(episode.task.id, ids, str(episode.reward))
        copies[key] += 1
        rng = np.random.default_rng([seed, key, copies[key]])
        row[: episode.length] = rng.random(episode.length)
    return torch.from_numpy(table)
