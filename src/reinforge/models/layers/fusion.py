"""RMS norms and gated MLPs that keep a quarter less for the backward pass.

A class of module is replaced only if the replacement gives its results on a trial input.
"""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = _inverse_rms(x, eps)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (x, weight, scale) = grads, ctx.saved_tensors
        unit = x * scale
        both = grad * unit
        weight_grad = both.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = (both @ weight)[..., None] / x.shape[-1]
        return (grad * weight).addcmul_(unit, along, value=-1).mul_(scale), weight_grad, None


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        (grad,), (gate, up) = grads, ctx.saved_tensors
        gate_grad = torch.ops.aten.silu_backward(grad, gate).mul_(up)
        return gate_grad, nn.functional.silu(gate).mul_(grad)


def _norm(self: Any, x: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return _Norm.apply(x, self.weight, self.variance_epsilon)
    return (x * _inverse_rms(x, self.variance_epsilon)).mul_(self.weight)


def _mlp(self: Any, x: Tensor) -> Tensor:
    return self.down_proj(_Gate.apply(self.gate_proj(x), self.up_proj(x)))


def fuse(model: nn.Module) -> None:
    """For float32. Parameters and their names stay as they are."""
    verdicts: dict[object, bool] = {}
    module: Any
    for module in model.modules():
        forward: Callable[[Any, Tensor], Tensor]
        is_norm = type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")
        if is_norm and getattr(module, "weight", None) is not None:
            forward, width = _norm, module.weight.shape[-1]
        elif type(module).__name__.endswith("MLP") and hasattr(module, "gate_proj"):
            forward, width = _mlp, getattr(module.gate_proj, "in_features", 0)
        else:
            continue
        # Modules of one class may differ in an option, as Gemma 3n's sparse and dense MLPs do.
        options = {k: v for k, v in vars(module).items() if isinstance(v, bool | float | str)}
        if (kind := (type(module), *options.items())) not in verdicts:
            verdicts[kind] = _agrees(module, forward, width)
        if verdicts[kind]:
            module.forward = types.MethodType(forward, module)


@torch.no_grad()
def _agrees(module: nn.Module, forward: Callable[[Any, Tensor], Tensor], width: int) -> bool:
    x = torch.randn(1, 3, width, generator=torch.Generator().manual_seed(0))
    x *= torch.tensor([[0.01], [1.0], [100.0]])  # so that an epsilon or a clamp shows
    try:
        expected = module(x)
        errors = (forward(module, x) - expected).norm(dim=-1)
        return bool((errors < 1e-5 * expected.norm(dim=-1)).all())
    except Exception:  # it takes other arguments, or has other parts
        return False
