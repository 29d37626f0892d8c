"""Stretches of episodes, and comparisons of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Generator, Tensor

from reinforge.control.protocols import Transitions


@dataclass(frozen=True)
class Segments:
    """Each is [n, steps, ...]. After an episode's end `present` is false, and all else is 0."""

    observation: Tensor
    action: Tensor
    present: Tensor
    reward: Tensor  # the true one, for a scripted teacher
    info: Mapping[str, Tensor] = field(default_factory=dict)

    def __getitem__(self, rows: Tensor) -> "Segments":
        columns = self.observation, self.action, self.present, self.reward
        observation, action, present, reward = (tensor[rows] for tensor in columns)
        info = {key: values[rows] for key, values in self.info.items()}
        return Segments(observation, action, present, reward, info)


@dataclass(frozen=True)
class Comparisons:
    """All that the ensemble learns from. It holds no reward."""

    observation: Tensor  # [n, 2, steps, size]
    action: Tensor
    present: Tensor
    answer: Tensor  # [n]: 1 where the first is better, 0 where the second is, 0.5 for a tie

    @classmethod
    def of(cls, first: Segments, second: Segments, answer: Tensor) -> "Comparisons":
        def paired(name: str) -> Tensor:
            return torch.stack([getattr(first, name), getattr(second, name)], 1)

        return cls(paired("observation"), paired("action"), paired("present"), answer)

    def __len__(self) -> int:
        return len(self.answer)

    def __getitem__(self, rows: Tensor) -> "Comparisons":
        return Comparisons(*(tensor[rows] for tensor in vars(self).values()))

    def __add__(self, other: "Comparisons") -> "Comparisons":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Comparisons(*map(torch.cat, pairs))


def cut(steps: Transitions, starts: Tensor, length: int) -> Segments:
    """`steps` are in the order of their episodes, and the last is marked as an end."""
    rows = starts[:, None] + torch.arange(length, device=starts.device)
    last = _last_steps(steps)[starts, None]
    present, rows = rows <= last, rows.minimum(last)

    def taken(values: Tensor) -> Tensor:
        return values[rows] * present.reshape(*present.shape, *[1] * (values.ndim - 1))

    info = {key: taken(values) for key, values in steps.info.items()}
    observation, action, reward = map(taken, (steps.observation, steps.action, steps.reward))
    return Segments(observation, action, present, reward, info)


def fair_starts(steps: Transitions, length: int) -> Tensor:
    """Whether a segment may start at each step.

    One may run into a true ending, after which it earns nothing: that is how the worth of staying
    alive is learned. One that a time limit cuts would look worse, or better, than it was.
    """
    last = _last_steps(steps)
    room = last - torch.arange(len(last), device=last.device) + 1
    return steps.valid & ((room >= length) | steps.terminated[last])


def draw_pairs(
    steps: Transitions, count: int, length: int, generator: Generator
) -> tuple[Segments, Segments] | None:
    starts = fair_starts(steps, length).nonzero()[:, 0]
    if len(starts) < 2:
        return None
    drawn = torch.randint(len(starts), (2, count), generator=generator, device=starts.device)
    return cut(steps, starts[drawn[0]], length), cut(steps, starts[drawn[1]], length)


def _last_steps(steps: Transitions) -> Tensor:
    """For each step, the row at which its episode ends."""
    ended = steps.terminated | steps.truncated
    return ended.nonzero()[:, 0][ended.cumsum(0) - ended.long()]
