"""What a policy's outputs [n, width] mean. Actions are in the agent's units."""

import math
from typing import ClassVar

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

_LOG_ROOT_TAU = 0.5 * math.log(math.tau)


class Head(nn.Module):
    """Without a distribution of its own, a head always takes its `mode`."""

    is_discrete: ClassVar[bool] = False
    is_squashed: ClassVar[bool] = False  # its actions stay within the bounds, so it needs some
    is_stochastic: ClassVar[bool] = True  # it has a `log_prob`

    def __init__(self, size: int) -> None:
        super().__init__()
        self.width = size

    def mode(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def sample(self, outputs: Tensor, generator: Generator | None) -> Tensor:
        return self.mode(outputs)

    def log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        raise NotImplementedError

    def entropy(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError


class Greedy(Head):
    """The outputs are the actions' values."""

    is_discrete, is_stochastic = True, False

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(-1)


class Categorical(Greedy):
    """The outputs are logits."""

    is_stochastic = True

    def sample(self, outputs: Tensor, generator: Generator | None) -> Tensor:
        waits = torch.empty_like(outputs).exponential_(generator=generator)
        return (outputs - waits.log_()).argmax(-1)  # the Gumbel-max trick

    def log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        return -functional.cross_entropy(outputs, action, reduction="none")

    def entropy(self, outputs: Tensor) -> Tensor:
        logs = outputs.log_softmax(-1)
        return -(logs.exp() * logs).sum(-1)


class Gaussian(Head):
    """The outputs are means, and the deviations are learned apart from the observation."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.log_std = nn.Parameter(torch.zeros(size))

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs

    def sample(self, outputs: Tensor, generator: Generator | None) -> Tensor:
        return torch.addcmul(outputs, noise_like(outputs, generator), self.log_std.exp())

    def log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        return normal_log_density((action - outputs) / self.log_std.exp(), self.log_std)

    def entropy(self, outputs: Tensor) -> Tensor:
        return (self.log_std + (0.5 + _LOG_ROOT_TAU)).sum().expand(outputs.shape[:-1])


class Deterministic(Head):
    """The action is tanh of the outputs."""

    is_squashed, is_stochastic = True, False

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs.tanh()


def noise_like(like: Tensor, generator: Generator | None) -> Tensor:
    return torch.randn(like.shape, generator=generator, device=like.device)


def normal_log_density(noise: Tensor, log_std: Tensor) -> Tensor:
    """Of independent normals, `noise` deviations from their means."""
    return (-0.5 * noise.square() - (log_std + _LOG_ROOT_TAU)).sum(-1)


HEADS: dict[str, type[Head]] = {
    "greedy": Greedy,
    "categorical": Categorical,
    "gaussian": Gaussian,
    "deterministic": Deterministic,
}
