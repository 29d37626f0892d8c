"""What a policy's outputs [n, width] mean. Actions are in the agent's units."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Generator, Tensor, nn

_LOG_ROOT_TAU = 0.5 * math.log(math.tau)
_LOG_STD_RANGE = (-5.0, 2.0)
_EDGE = 0.999  # recorded actions often lie on a bound, which tanh never reaches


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

    def draw(self, outputs: Tensor, generator: Generator | None) -> tuple[Tensor, Tensor]:
        """A sample and its log-probability. Gradients pass through a continuous sample."""
        action = self.sample(outputs, generator)
        return action, self.log_prob(outputs, action)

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
        return self.mode(_with_gumbel_noise(outputs, generator))

    def log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        return outputs.log_softmax(-1).gather(-1, action.unsqueeze(-1)).squeeze(-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        logs = outputs.log_softmax(-1)
        return -(logs.exp() * logs).sum(-1)


class Factored(Head):
    """Independent choices, whose logits stand side by side. Actions are [n, choices]."""

    is_discrete = True

    def __init__(self, counts: Sequence[int]) -> None:
        super().__init__(sum(counts))
        self.counts, self._each = list(counts), Categorical(0)

    def mode(self, outputs: Tensor) -> Tensor:
        return torch.stack([self._each.mode(logits) for logits in self._split(outputs)], -1)

    def sample(self, outputs: Tensor, generator: Generator | None) -> Tensor:
        return self.mode(_with_gumbel_noise(outputs, generator))

    def log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        each = map(self._each.log_prob, self._split(outputs), action.unbind(-1))
        return torch.stack(list(each)).sum(0)

    def entropy(self, outputs: Tensor) -> Tensor:
        return torch.stack([self._each.entropy(logits) for logits in self._split(outputs)]).sum(0)

    def _split(self, outputs: Tensor) -> Sequence[Tensor]:
        return outputs.split(self.counts, -1)


def _with_gumbel_noise(logits: Tensor, generator: Generator | None) -> Tensor:
    """The largest of these is a sample."""
    return logits - torch.empty_like(logits).exponential_(generator=generator).log_()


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


class BoundedGaussian(Gaussian):
    """The means are tanh of the outputs. A sample beyond the bounds is clipped when it is taken."""

    is_squashed = True

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs.tanh()

    def sample(self, outputs: Tensor, generator: Generator | None) -> Tensor:
        return super().sample(outputs.tanh(), generator)

    def log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        return super().log_prob(outputs.tanh(), action)


class SquashedGaussian(Head):
    """The action is tanh of a normal draw. The outputs are its means, then its log-deviations."""

    is_squashed = True

    def __init__(self, size: int) -> None:
        super().__init__(2 * size)

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs[..., : self.width // 2].tanh()

    def sample(self, outputs: Tensor, generator: Generator | None) -> Tensor:
        mean, log_std = _normal(outputs)
        return torch.addcmul(mean, noise_like(mean, generator), log_std.exp()).tanh()

    def log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        mean, log_std = _normal(outputs)
        raw = action.clamp(-_EDGE, _EDGE).atanh()
        return _squashed_log_density(raw, (raw - mean) / log_std.exp(), log_std)

    def draw(self, outputs: Tensor, generator: Generator | None) -> tuple[Tensor, Tensor]:
        if outputs.requires_grad:
            return _SquashedDraw.apply(outputs, generator)
        return _squashed_draw(outputs, generator)[:2]


def _normal(outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_std = outputs.chunk(2, -1)
    return mean, log_std.clamp(*_LOG_STD_RANGE)


def _squashed_log_density(raw: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
    """The slope of tanh is 4 / (e^x + e^-x)^2, a form that stays exact where tanh rounds to 1."""
    terms = torch.addcmul(log_std, noise, noise, value=0.5).sub(raw.logaddexp(-raw), alpha=2)
    return -raw.shape[-1] * (_LOG_ROOT_TAU + math.log(4)) - terms.sum(-1)


def _squashed_draw(outputs: Tensor, generator: Generator | None) -> tuple[Tensor, Tensor, Tensor]:
    """The action, its log-probability, and how far the normal draw fell from its mean."""
    mean, log_std = _normal(outputs)
    noise = noise_like(mean, generator)
    offset = log_std.exp().mul_(noise)
    raw = mean + offset
    return raw.tanh(), _squashed_log_density(raw, noise, log_std), offset


class _SquashedDraw(torch.autograd.Function):
    """Its derivative is written out, since autograd takes four times as many operations."""

    @staticmethod
    def forward(context: Any, outputs: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        action, log_prob, offset = _squashed_draw(outputs, generator)
        context.save_for_backward(outputs.chunk(2, -1)[1], action, offset)
        return action, log_prob

    @staticmethod
    def backward(context: Any, to_action: Tensor, to_log_prob: Tensor) -> tuple[Tensor, None]:
        log_std, action, offset = context.saved_tensors
        to_log_prob, aten = to_log_prob.unsqueeze(-1), torch.ops.aten
        to_mean = aten.tanh_backward(to_action, action).addcmul_(to_log_prob, action, value=2)
        to_clamped = (to_mean * offset).sub_(to_log_prob)
        to_log_std = aten.hardtanh_backward(to_clamped, log_std, *_LOG_STD_RANGE)
        return torch.cat([to_mean, to_log_std], -1), None


class Deterministic(Head):
    """The action is tanh of the outputs."""

    is_squashed, is_stochastic = True, False

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs.tanh()


def noise_like(like: Tensor, generator: Generator | None) -> Tensor:
    return torch.randn(like.shape, generator=generator, device=like.device)


def normal_log_density(noise: Tensor, log_std: Tensor) -> Tensor:
    """The log-density of independent normals at `noise` deviations from their means."""
    return (-0.5 * noise.square() - (log_std + _LOG_ROOT_TAU)).sum(-1)


HEADS: dict[str, type[Head]] = {
    "greedy": Greedy,
    "categorical": Categorical,
    "gaussian": Gaussian,
    "bounded_gaussian": BoundedGaussian,
    "squashed_gaussian": SquashedGaussian,
    "deterministic": Deterministic,
}
