"""From rows of observations to outputs: normalisation, convolutions, and ensembles of MLPs."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reinforge.config.settings.control import NetworkSettings
from reinforge.control.observations import ObservationSpace
from reinforge.kernels.ensembles import narrow, wide

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh_,
    "relu": torch.relu_,
    "elu": functional.elu,
    "silu": functional.silu,
}
_CLIP = 10.0  # deviations


class Moments(nn.Module):
    """The mean and variance of all the rows seen, merged a batch at a time in float64."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def update(self, rows: Tensor) -> None:
        if len(rows):
            variance, mean = torch.var_mean(rows.double(), 0, correction=0)
            share, shift = len(rows) / self.count.add_(len(rows)), mean - self.mean
            self.variance.lerp_(variance, share).add_(share * (1 - share) * shift**2)
            self.mean.add_(share * shift)


class Normalizer(nn.Module):
    """Standardises the vectors in a row, if asked to. Only `update` changes it."""

    columns: Tensor
    centre: Tensor
    scale: Tensor
    limit: Tensor

    def __init__(self, space: ObservationSpace, enabled: bool) -> None:
        super().__init__()
        is_vector = torch.cat([torch.full((f.size,), f.kind == "vector") for f in space.fields])
        self.enabled = enabled and bool(is_vector.any())
        if self.enabled:
            self.moments = Moments(int(is_vector.sum()))
            self.register_buffer("columns", is_vector.nonzero()[:, 0], persistent=False)
            self.register_buffer("limit", torch.where(is_vector, _CLIP, 255.0), persistent=False)
            self.register_buffer("centre", torch.zeros(space.size))
            self.register_buffer("scale", torch.ones(space.size))

    @property
    def is_unset(self) -> bool:
        return self.enabled and not self.moments.count

    def update(self, rows: Tensor) -> None:
        if self.enabled:
            self.moments.update(rows[:, self.columns])
            self.centre[self.columns] = self.moments.mean.float()
            self.scale[self.columns] = (self.moments.variance + 1e-8).rsqrt().float()

    def forward(self, rows: Tensor) -> Tensor:
        if not self.enabled:
            return rows
        return ((rows - self.centre) * self.scale).clamp(-self.limit, self.limit)


class Convolutions(nn.Module):
    """Features of a flat image of bytes. Its channels are the shorter of its outer axes."""

    def __init__(self, shape: tuple[int, ...], features: int) -> None:
        super().__init__()
        self._shape = (1, *shape) if len(shape) == 2 else shape
        self._channels_last = self._shape[2] < self._shape[0]
        channels, *sides = (shape[2], *shape[:2]) if self._channels_last else self._shape
        # Width, kernel and stride: those of the DQN paper, or smaller where they would not fit.
        large = min(sides) >= 36
        plan = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(16, 3, 1), (32, 3, 2)]
        layers: list[nn.Module] = []
        for width, kernel, stride in plan:
            layers += [nn.Conv2d(channels, width, kernel, stride), nn.ReLU()]
            channels, sides = width, [(side - kernel) // stride + 1 for side in sides]
        last = nn.Linear(channels * math.prod(sides), features)
        self.layers = nn.Sequential(*layers, nn.Flatten(), last, nn.ReLU())
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def forward(self, columns: Tensor) -> Tensor:
        images = columns.reshape(-1, *self._shape) / 255
        return self.layers(images.permute(0, 3, 1, 2) if self._channels_last else images)


class Encoder(nn.Module):
    """Rows [n, space.size] to features [n, size]. Without images it passes them through."""

    def __init__(self, space: ObservationSpace, image_features: int) -> None:
        super().__init__()
        self.has_images = space.has_images
        self.size = sum(image_features if f.kind == "image" else f.size for f in space.fields)
        self._sizes = [field.size for field in space.fields]
        self.fields = nn.ModuleList(
            Convolutions(field.shape, image_features) if field.kind == "image" else nn.Identity()
            for field in space.fields
        )

    def forward(self, rows: Tensor) -> Tensor:
        if not self.has_images:
            return rows
        pieces = zip(self.fields, rows.split(self._sizes, 1), strict=True)
        return torch.cat([encode(columns) for encode, columns in pieces], 1)


class MLP(nn.Module):
    """An ensemble, a batched product a layer: [(members,) n, inputs] to [members, n, outputs].

    Weights start uniform within 1 / sqrt(inputs), as those of `nn.Linear` do. Hidden layers' are
    [members, inputs, outputs], and the last layer's [members, outputs, inputs]. So every gradient
    comes in the layout of what it meets: one that is turned costs more than the product itself.
    """

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        *,
        members: int = 1,
        activation: str = "relu",
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.members, self._activation = members, _ACTIVATIONS[activation]
        self._names: list[tuple[str, str, tuple[str, str] | None]] = []
        for i, (a, b) in enumerate(itertools.pairwise([inputs, *hidden, outputs])):
            bound = a**-0.5
            shape = (a, b) if i < len(hidden) else (b, a)
            layer = {
                f"weight{i}": torch.empty(members, *shape).uniform_(-bound, bound),
                f"bias{i}": torch.empty(members, 1, b).uniform_(-bound, bound),
            }
            norm = (f"gain{i}", f"shift{i}") if layer_norm and i < len(hidden) else None
            if norm:
                layer |= {norm[0]: torch.ones(members, 1, b), norm[1]: torch.zeros(members, 1, b)}
            for name, values in layer.items():
                self.register_parameter(name, nn.Parameter(values))
            self._names.append((f"weight{i}", f"bias{i}", norm))

    @classmethod
    def of(cls, network: NetworkSettings, inputs: int, outputs: int, **options: Any) -> "MLP":
        options = {"activation": network.activation, "layer_norm": network.layer_norm} | options
        return cls(inputs, network.hidden, outputs, **options)

    @torch.no_grad()
    def make_orthogonal(self, output_gains: Sequence[float]) -> None:
        """Start again with orthogonal weights and no biases. Each member has an output gain."""
        for member, last in enumerate(output_gains):
            gains = [math.sqrt(2)] * (len(self._names) - 1) + [last]
            for (weight, bias, _), gain in zip(self._names, gains, strict=True):
                nn.init.orthogonal_(self.get_parameter(weight)[member], gain)
                self.get_parameter(bias)[member].zero_()

    def forward(self, x: Tensor, members: slice | Tensor | None = None) -> Tensor:
        """With `members`, only those are computed."""
        named: dict[str, Tensor] = self._parameters  # type: ignore[assignment]
        if members is not None:
            named = {name: values[members] for name, values in named.items()}
        x = x.expand(named["bias0"].shape[0], -1, -1)
        for weight, bias, norm in self._names[:-1]:
            x = wide(x, named[weight], named[bias])
            if norm:
                gain, shift = named[norm[0]], named[norm[1]]
                x = torch.addcmul(shift, functional.layer_norm(x, x.shape[-1:]), gain)
            x = self._activation(x)
        weight, bias, _ = self._names[-1]
        return narrow(x, named[weight], named[bias])
