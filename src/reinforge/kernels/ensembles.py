"""The linear layers of an ensemble: [members, n, inputs] to [members, n, outputs].

A bias is [members, 1, outputs].
"""

from typing import Any

import torch
from torch import Tensor

from reinforge.kernels import products

# A call to oneDNN costs about 20 microseconds more than one to the BLAS. It makes that up from this
# many multiplications on, if no side is thin.
_LEAST_WORK, _LEAST_SIDE = 2**21, 32


def wide(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """With weights of [members, inputs, outputs]."""
    if not _suits_onednn(x, weight):
        return torch.baddbmm(bias, x, weight)
    if not torch.is_grad_enabled():
        return _each(x, weight, bias)
    fixed = (x, weight, bias)  # in a tuple, autograd does not take them for inputs
    return _ToInput.apply(x, _ToParameters.apply(weight, bias, fixed), fixed)


def narrow(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """With weights of [members, outputs, inputs], for few outputs."""
    return (_Narrow.apply if x.requires_grad else _turned)(x, weight, bias)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_exporting() or not x.is_cpu or x.dtype != torch.float32:
        return False
    (_, rows, inputs), outputs = x.shape, weight.shape[2]
    is_large = rows * inputs * outputs >= _LEAST_WORK and min(rows, inputs, outputs) >= _LEAST_SIDE
    return is_large and products.prefers_onednn()


def _each(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b + bias, a member at a time."""
    if torch.is_grad_enabled():  # a gradient that will be differentiated, as for a penalty on it
        return a.bmm(b)
    biases = [None] * len(a) if bias is None else bias[:, 0].unbind()
    each = [products.product(*args) for args in zip(a.unbind(), b.mT.unbind(), biases, strict=True)]
    return torch.stack(each) if len(each) > 1 else each[0].unsqueeze_(0)


# A function of our own is asked for all its gradients, wanted or not. So a layer is two functions,
# and a policy's loss passes through a critic without the products for the critic's weights.
class _ToParameters(torch.autograd.Function):
    """Its output holds no values. It only receives the gradient of the layer's output."""

    @staticmethod
    def forward(context: Any, weight: Tensor, bias: Tensor, fixed: tuple[Tensor, ...]) -> Tensor:
        x = fixed[0]
        context.save_for_backward(x)
        return x.new_zeros(()).expand(*x.shape[:2], weight.shape[2])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (x,) = context.saved_tensors
        return _each(x.mT, gradient), gradient.sum(1, keepdim=True), None


class _ToInput(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, link: Tensor, fixed: tuple[Tensor, ...]) -> Tensor:
        context.save_for_backward(fixed[1])
        return _each(*fixed)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        (weight,) = context.saved_tensors
        return _each(gradient, weight.mT) if context.needs_input_grad[0] else None, gradient, None


def _turned(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The BLAS is many times faster with the narrow side of a product as its rows."""
    return torch.baddbmm(bias.mT, weight, x.mT).mT


class _Narrow(torch.autograd.Function):
    """`_turned`, with a gradient that is laid out as `x` is."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return _turned(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = context.saved_tensors
        product = torch.mul if weight.shape[1] == 1 else torch.bmm
        laid_out = None if torch.is_grad_enabled() else x.new_empty(x.shape)
        to_x = product(gradient, weight, out=laid_out)
        return to_x, gradient.mT.bmm(x), gradient.sum(1, keepdim=True)
