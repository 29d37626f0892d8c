"""The on-policy heads with their derivatives written out. Outputs are [width, n]."""

from typing import Protocol

import torch
from torch import Tensor

from reinforge.control.heads import Factored, Gaussian, Head, normal_log_density


class ActionLogProb(Protocol):
    logprob: Tensor  # [n], of the actions taken

    def backward(self, to_logprob: Tensor, to_entropy: Tensor | None) -> list[Tensor]:
        """From those two gradients [n], that of the outputs, then of the head's parameters."""


def action_log_prob(head: Head, outputs: Tensor, action: Tensor) -> ActionLogProb:
    if isinstance(head, Gaussian):
        return _Normal(outputs, action, head.log_std.detach())
    if isinstance(head, Factored):
        return _Factors(outputs, action, head.counts)
    return _Categorical(outputs, action)


class _Categorical:
    def __init__(self, logits: Tensor, action: Tensor) -> None:
        self._logs, self._action = logits.log_softmax(0), action[None]
        self.logprob = self._logs.gather(0, self._action)[0]

    def backward(self, to_logprob: Tensor, to_entropy: Tensor | None) -> list[Tensor]:
        """d log p(a) / dz = [a] - p, and dH / dz = -p (log p + H)."""
        p, weight = self._logs.exp(), to_logprob
        if to_entropy is not None:
            weight = weight + to_entropy * (self._logs - (p * self._logs).sum(0))
        return [p.mul_(weight).neg_().scatter_add_(0, self._action, to_logprob[None])]


class _Factors:
    def __init__(self, logits: Tensor, action: Tensor, counts: list[int]) -> None:
        self._each = list(map(_Categorical, logits.split(counts), action.T))
        self.logprob = torch.stack([part.logprob for part in self._each]).sum(0)

    def backward(self, to_logprob: Tensor, to_entropy: Tensor | None) -> list[Tensor]:
        return [torch.cat([part.backward(to_logprob, to_entropy)[0] for part in self._each])]


class _Normal:
    def __init__(self, means: Tensor, action: Tensor, log_std: Tensor) -> None:
        self._std = log_std.exp()[:, None]
        self._noise = (action.T - means) / self._std
        self.logprob = normal_log_density(self._noise.T, log_std)

    def backward(self, to_logprob: Tensor, to_entropy: Tensor | None) -> list[Tensor]:
        """d log p / d mean = noise / std, d log p / d log std = noise^2 - 1, dH / d log std = 1."""
        to_log_std = torch.mv(self._noise.square() - 1, to_logprob)
        if to_entropy is not None:
            to_log_std += to_entropy.sum()
        return [to_logprob * self._noise / self._std, to_log_std]
