"""An `MLP` with its backward pass written out, for the many small updates on a rollout.

At these sizes autograd's bookkeeping takes longer than the products. Values are [members, width,
n], so that every product has the batch as its long side.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from reinforge.control.networks import MLP

_aten = torch.ops.aten
_MINUS_ONE = torch.tensor(-1.0)


def _tanh(x: Tensor) -> Tensor:
    """2 sigmoid(2x) - 1, in place. On a CPU it takes half the time of `tanh`."""
    return torch.add(_MINUS_ONE, x.add_(x).sigmoid_(), alpha=2, out=x)


# Each function, and the gradient of its input x from that of its output y.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "tanh": (_tanh, lambda g, x, y: _aten.tanh_backward.default(g, y)),
    "relu": (torch.relu_, lambda g, x, y: _aten.threshold_backward.default(g, y, 0)),
    "elu": (functional.elu_, lambda g, x, y: _aten.elu_backward.default(g, 1, 1, 1, True, y)),
    "silu": (functional.silu, lambda g, x, y: _aten.silu_backward.default(g, x)),
}


@dataclass(frozen=True)
class _Layer:
    """Views of a layer's parameters, or of their gradients."""

    weight: Tensor  # [members, outputs, inputs]
    bias: Tensor  # [members, outputs, 1], as are the norm's two
    gain: Tensor | None
    shift: Tensor | None

    @functools.cached_property
    def turned(self) -> Tensor:
        return self.weight.mT


def _layers(named: Mapping[str, Tensor]) -> list[_Layer]:
    count = sum(name.startswith("weight") for name in named)
    turned = {name: values.detach().mT for name, values in named.items()}
    turned[f"weight{count - 1}"] = turned[f"weight{count - 1}"].mT
    return [
        _Layer(*(turned.get(f"{kind}{i}") for kind in ("weight", "bias", "gain", "shift")))  # type: ignore[arg-type]
        for i in range(count)
    ]


class FusedMLP:
    def __init__(self, mlp: MLP, activation: str, gradients: Mapping[nn.Parameter, Tensor]) -> None:
        """`gradients` are where `backward` writes."""
        named = dict(mlp.named_parameters())
        self._members, self._layers = mlp.members, _layers(named)
        self._gradients = _layers({name: gradients[p] for name, p in named.items()})
        self._activate, self._slope = _ACTIVATIONS[activation]
        self._inputs: list[Tensor] = []  # of each layer, in the last forward pass
        self._before: list[Tensor] = []  # of each activation, unless it works in place
        self._norms: list[tuple[Tensor, Tensor]] = []  # normalised values, and 1 / deviation

    def forward(self, features: Tensor) -> Tensor:
        """[n, inputs] to [members, outputs, n]."""
        x = features.detach().T.expand(self._members, -1, -1)
        self._inputs, self._before, self._norms = [x], [], []
        for layer in self._layers[:-1]:
            x = torch.baddbmm(layer.bias, layer.weight, x)
            if layer.gain is not None and layer.shift is not None:
                x = x - x.mean(1, keepdim=True)
                scale = (x.square().mean(1, keepdim=True) + 1e-5).rsqrt()
                self._norms.append((x.mul_(scale), scale))
                x = torch.addcmul(layer.shift, x, layer.gain)
            self._before.append(x)
            self._inputs.append(x := self._activate(x))
        return torch.baddbmm(self._layers[-1].bias, self._layers[-1].weight, x)

    def backward(self, gradient: Tensor, to_features: bool) -> Tensor | None:
        """From the gradient of the last `forward`'s outputs. Gives its features', if asked."""
        last = len(self._layers) - 1
        for i in range(last, -1, -1):
            layer, grads, x = self._layers[i], self._gradients[i], self._inputs[i]
            if i < last:
                gradient = self._slope(gradient, self._before[i], self._inputs[i + 1])
            if layer.gain is not None:
                normal, scale = self._norms[i]
                torch.sum(gradient * normal, 2, True, out=grads.gain)
                torch.sum(gradient, 2, True, out=grads.shift)
                gradient = gradient * layer.gain
                along = normal * (gradient * normal).mean(1, keepdim=True)
                gradient = scale * (gradient - gradient.mean(1, keepdim=True) - along)
            torch.sum(gradient, 2, True, out=grads.bias)
            if i < last:
                torch.bmm(x, gradient.mT, out=grads.turned)
            else:
                torch.bmm(gradient, x.mT, out=grads.weight)
            if i or to_features:
                gradient = torch.bmm(layer.turned, gradient)
        return gradient.sum(0).T if to_features else None
