"""Adam on one flat buffer. With small networks, the number of operations is what takes time."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from reinforge.config.settings.control import ControlOptimSettings
from reinforge.control.state import State


def flatten(parameters: Iterable[nn.Parameter]) -> Tensor:
    """Make the parameters views of one new buffer, and return it. Move them to their device first.

    A target network follows another by one `lerp_` of their buffers.
    """
    parameters = list(parameters)
    flat = torch.cat([parameter.detach().reshape(-1) for parameter in parameters])
    for parameter, view in zip(parameters, _views(flat, parameters), strict=True):
        parameter.data = view
    return flat


def _views(flat: Tensor, like: list[nn.Parameter]) -> list[Tensor]:
    pieces = flat.split([parameter.numel() for parameter in like])
    return [piece.view(parameter.shape) for piece, parameter in zip(pieces, like, strict=True)]


class FlatAdam:
    def __init__(self, parameters: Iterable[nn.Parameter], settings: ControlOptimSettings) -> None:
        self._parameters, self._settings = list(parameters), settings
        self.flat = flatten(self._parameters)
        self._gradient = torch.zeros_like(self.flat)
        self._gradients = _views(self._gradient, self._parameters)
        self._mean, self._square = torch.zeros_like(self.flat), torch.zeros_like(self.flat)
        self._updates = self.flat.new_zeros(())

    def minimize(self, loss: Tensor, lr: float) -> Tensor:
        """One step, and the gradient's norm before clipping. No other weights get gradients."""
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        torch._foreach_copy_(self._gradients, gradients)
        return self.step(lr)

    @property
    def gradients(self) -> dict[nn.Parameter, Tensor]:
        """Where to write each parameter's gradient, before a `step`."""
        return dict(zip(self._parameters, self._gradients, strict=True))

    def step(self, lr: float) -> Tensor:
        norm, settings = torch.linalg.vector_norm(self._gradient), self._settings
        excess = (norm / settings.max_grad_norm).clamp_(min=1) if settings.max_grad_norm else None
        # What torch.optim.AdamW(fused=True) calls. That class takes seconds to import.
        torch._fused_adamw_(
            [self.flat],
            [self._gradient],
            [self._mean],
            [self._square],
            [],
            [self._updates.add_(1)],
            lr=lr,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            weight_decay=settings.weight_decay,
            eps=settings.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=excess,
        )
        return norm

    def state_dict(self) -> State:
        return {"mean": self._mean, "square": self._square, "updates": self._updates}

    def load_state_dict(self, state: State) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
