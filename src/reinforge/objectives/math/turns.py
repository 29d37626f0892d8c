"""Values within turns. Observations are not among the trained tokens, so they take no time."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from reinforge.objectives.math import masked


@dataclass(frozen=True)
class Turns:
    """Each method takes [episodes, tokens] and gives every token its own turn's value."""

    index: Tensor  # [episodes, tokens], from 0 with no gaps
    mask: Tensor

    @cached_property
    def start(self) -> Tensor:
        """True at each turn's first token."""
        before = torch.nn.functional.pad(self.index[:, :-1], (1, 0), value=-1)
        return self.mask & (self.index != before)

    @cached_property
    def end(self) -> Tensor:
        """True at each turn's last token."""
        goes_on = masked.following(self.mask & ~self.start)
        return self.mask & ~goes_on

    @property
    def count(self) -> Tensor:
        """[episodes, 1]: the number of turns."""
        return self.start.sum(1, keepdim=True).double()

    @property
    def is_last(self) -> Tensor:
        """True throughout each episode's last turn."""
        return self.mask & (self.index == self.count - 1)

    def sum(self, x: Tensor) -> Tensor:
        return self.at_tokens(self.table(x))

    def mean(self, x: Tensor) -> Tensor:
        return self.sum(x) / self.sum(self.mask).clamp(min=1)

    def first(self, x: Tensor) -> Tensor:
        return self.sum(x.where(self.start, 0.0))

    def next(self, x: Tensor) -> Tensor:
        """x at the first token of the next turn, and 0 after the last."""
        firsts = self.table(x.where(self.start, 0.0))
        return self.at_tokens(masked.following(firsts))

    def to_go(self, x: Tensor, discount: float = 1.0) -> Tensor:
        """Of one value per turn: the sum over this and later turns, discounted once a turn."""
        return self.at_tokens(masked.to_go(self.table(x.where(self.start, 0.0)), discount))

    def total(self, x: Tensor) -> Tensor:
        """[episodes, 1]. Of one value per turn: the sum over the episode's turns."""
        return masked.row_sum(x, self.start)

    def table(self, x: Tensor) -> Tensor:
        """[episodes, turns]: the sum over each turn's tokens, and 0 after an episode's last."""
        x = x.double().where(self.mask, 0.0)
        most = int(self.index.max()) + 1 if self.index.numel() else 1
        return x.new_zeros(len(x), most).scatter_add(1, self.index, x)

    def at_tokens(self, table: Tensor) -> Tensor:
        return table.gather(1, self.index).where(self.mask, 0.0)

    def rewards(self, reward: Tensor, turn_reward: Tensor, token_reward: Tensor) -> Tensor:
        """All that each turn earned: the environment's reward, those placed on its tokens, and at
        the last turn the rest of `reward`. So the total is the same however it is split.
        """
        rest = reward - self.total(turn_reward)
        return turn_reward + self.sum(token_reward) + rest * self.is_last
