"""Statistics within groups of any sizes. Rows are matched by group id, never by position."""

from dataclasses import dataclass

import torch
from torch import Tensor

SPREAD_FLOOR = 1e-6


@dataclass(frozen=True)
class Groups:
    """Each method takes [episodes, ...] and gives every episode its own group's value."""

    index: Tensor  # [episodes], from 0 with no gaps

    @property
    def count(self) -> int:
        return int(self.index.max()) + 1

    @property
    def size(self) -> Tensor:
        return self.index.bincount()[self.index, None].double()

    def rows(self) -> list[Tensor]:
        """The rows of each group."""
        return list(self.index.argsort(stable=True).split(self.index.bincount().tolist()))

    def sum(self, x: Tensor) -> Tensor:
        x = x.double()
        return x.new_zeros(self.count, *x.shape[1:]).index_add(0, self.index, x)[self.index]

    def mean(self, x: Tensor) -> Tensor:
        return self.sum(x) / self.size

    def max(self, x: Tensor) -> Tensor:
        index = self.index[:, None].expand_as(x)
        return x.scatter_reduce(0, index, x, "amax", include_self=False)[self.index]

    def center(self, x: Tensor) -> Tensor:
        """x - mean. Shifted first, so that a flat group gives exactly 0."""
        x = x - self.max(x).detach()
        return x - self.mean(x)

    def std(self, x: Tensor, correction: int = 1) -> Tensor:
        return (self.sum(self.center(x) ** 2) / (self.size - correction).clamp(min=1)).sqrt()


def per_spread(centered: Tensor, std: Tensor) -> Tensor:
    """centered / (std + 1e-6), and 0 where the spread is only rounding."""
    return torch.where(std > SPREAD_FLOOR, centered / (std + SPREAD_FLOOR), 0.0)


def spread(x: Tensor) -> Tensor:
    """The std of all of `x`, dividing by n - 1; 0 for fewer than two values."""
    return x.std() if x.numel() > 1 else x.new_zeros(())
