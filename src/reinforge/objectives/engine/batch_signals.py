"""Asking a learner for the signals of one batch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from reinforge.core.protocols import Signal
from reinforge.core.records import Episode
from reinforge.objectives.frame import Frame

Measure = Callable[[Sequence[Episode], Mapping[str, Signal]], Mapping[str, Tensor]]


@dataclass(frozen=True)
class BatchSignals:
    measure: Measure
    signal: Callable[[str], Signal]  # by name

    def __call__(self, frame: Frame, names: Collection[str], needed: Tensor | None = None) -> Frame:
        """The frame with these signals; they are 0 in rows that are not `needed`."""
        count = len(frame.episodes)
        rows = torch.arange(count) if needed is None else needed.nonzero()[:, 0]
        if not names or not len(rows):
            return frame
        episodes, found = [frame.episodes[row] for row in rows.tolist()], {}
        signals = {name: self.signal(name) for name in sorted(names)}
        for name, value in self.measure(episodes, signals).items():
            value = fitted(frame, signals[name], value)
            found[name] = value.new_zeros(count, *value.shape[1:]).index_copy_(0, rows, value)
        return frame.having(**found)


def fitted(frame: Frame, signal: Signal, value: Tensor) -> Tensor:
    """A learner's value in the frame's shape and precision."""
    if signal.per_episode:
        return value.double() if value.is_floating_point() else value
    return frame.widened(value)
