"""Samples a small policy's actions in NumPy, whose calls cost a fifth of PyTorch's."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Generator, Tensor

from reinforge.control.heads import Factored, Gaussian
from reinforge.control.policy import Policy

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
}
_MOST_PRODUCTS = 250_000  # in a step. Beyond that, arithmetic outweighs the calls


def is_small(policy: Policy, envs: int) -> bool:
    network, size = policy.policy_spec.network, sum(p.numel() for p in policy.parameters())
    is_plain = network.activation in _ACTIVATIONS and not network.layer_norm
    is_plain &= policy.device.type == "cpu" and not policy.encoder.has_images
    is_plain &= not isinstance(policy.head, Factored)
    return is_plain and size * envs <= _MOST_PRODUCTS


class RolloutActor:
    """Acts for one rollout, during which the policy stands still. Its noise is drawn at once."""

    def __init__(self, policy: Policy, steps: int, envs: int, generator: Generator) -> None:
        # Each layer registers its weight, and then its bias.
        arrays = [values.detach()[0].numpy() for values in policy.mlp.parameters()]
        *self._hidden, (last, bias) = zip(arrays[::2], arrays[1::2], strict=True)
        self._last, self._activate = last.T, _ACTIVATIONS[policy.policy_spec.network.activation]
        self._frame = None
        if (normalizer := policy.normalizer).enabled:
            ends = (normalizer.centre, normalizer.scale, -normalizer.limit, normalizer.limit)
            self._frame = [values.numpy() for values in ends]
        noise, head = torch.empty(steps, envs, policy.head.width), policy.head
        self._is_discrete = not isinstance(head, Gaussian)
        if isinstance(head, Gaussian):
            noise.normal_(generator=generator).mul_(head.log_std.detach().exp())
        else:  # the Gumbel-max trick
            noise.exponential_(generator=generator).log_().neg_()
        self._offsets = iter(noise.numpy() + bias)

    def __call__(self, observation: Tensor) -> Tensor:
        x = observation.numpy()
        if self._frame:
            centre, scale, low, high = self._frame
            x = np.minimum(np.maximum((x - centre) * scale, low), high)
        for weight, bias in self._hidden:
            x = self._activate(x.dot(weight) + bias)
        x = x.dot(self._last) + next(self._offsets)
        return torch.from_numpy(x.argmax(1) if self._is_discrete else x)
