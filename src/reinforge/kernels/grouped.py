"""Grouped matrix products: each run of rows is multiplied by its own matrix of a stack.

PyTorch's `grouped_mm` has a kernel only for bfloat16 on compute capabilities 9 and 10. Elsewhere it
reads the runs' ends on the host, which a CUDA graph cannot hold, and it takes neither 4-bit weights
nor float32 ones under autocast. So CUDA has Triton kernels, and the plain kernel is a loop.

Both are behind operators of PyTorch's, so fake tensors and dispatch modes see on any device the
operations that a GPU runs.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from reinforge.kernels.four_bit import FourBit

Stack = Tensor | FourBit  # [groups, outputs, inputs]

_MOST_ROWS_WITHOUT_TENSOR_CORES = 4096  # more than decoding has


def grouped_product(x: Tensor, stack: Stack, ends: Tensor, triton: bool) -> Tensor:
    """x[start:end] @ stack[group].T for each group, computed in x's precision.

    `ends` is int32, and its last is the number of rows. With `triton` the host reads nothing.
    """
    if torch.is_grad_enabled():
        return _GroupedProduct.apply(x, stack, ends, triton)
    return _multiply(x, stack, ends, False, triton)


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, stack: Stack, ends: Tensor, triton: bool) -> Tensor:
        dense, ctx.four_bit = (stack, None) if isinstance(stack, Tensor) else (None, stack)
        ctx.triton = triton
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, dense, ends)
        return _multiply(x, stack, ends, False, triton)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad, (x, dense, ends) = grads[0].contiguous(), ctx.saved_tensors
        x_grad = stack_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = _multiply(grad, ctx.four_bit or dense, ends, True, ctx.triton)
        if ctx.needs_input_grad[1]:
            stack_grad = torch.ops.reinforge.grouped_gradient(grad, x, ends, dense, ctx.triton)
        return x_grad, stack_grad, None, None


def _multiply(x: Tensor, stack: Stack, ends: Tensor, backward: bool, triton: bool) -> Tensor:
    """`backward` goes from the stack's outputs to its inputs."""
    parts = (stack, None, None, stack.shape[2]) if isinstance(stack, Tensor) else stack
    return torch.ops.reinforge.grouped_product(x.contiguous(), ends, *parts, backward, triton)


def _product(
    x: Tensor,
    ends: Tensor,
    weight: Tensor,
    scales: Any,
    levels: Any,
    columns: int,
    backward: bool,
    triton: bool,
) -> Tensor:
    stack: Stack = weight if scales is None else FourBit(weight, scales, levels, columns)
    if not triton and _suits_pytorch(x, weight):
        return torch.nn.functional.grouped_mm(x, weight if backward else weight.mT, offs=ends)
    out = x.new_empty(len(x), columns if backward else weight.shape[1])
    if triton and _suits_triton(x):
        from reinforge.kernels import grouped_triton

        grouped_triton.multiply(x, stack, ends, backward, out)
        return out
    for group, rows in _runs(ends):
        matrix = (stack[group] if isinstance(stack, Tensor) else stack.matrix(group)).to(x.dtype)
        torch.mm(x[rows], matrix if backward else matrix.T, out=out[rows])
    return out


def _gradient(grad: Tensor, x: Tensor, ends: Tensor, like: Tensor, triton: bool) -> Tensor:
    """grad[start:end].T @ x[start:end] for each group, in the layout and precision of `like`."""
    if triton and _suits_triton(x):
        from reinforge.kernels import grouped_triton

        grouped_triton.gradient(grad, x.contiguous(), ends, out := torch.empty_like(like))
        return out
    out = torch.zeros_like(like)
    for group, rows in _runs(ends):
        out[group] = grad[rows].T @ x[rows]
    return out


def _runs(ends: Tensor) -> Iterator[tuple[int, slice]]:
    start = 0
    for group, end in enumerate(ends.tolist()):
        if end > start:
            yield group, slice(start, end)
        start = end


def _suits_pytorch(x: Tensor, weight: Tensor) -> bool:
    """On a CPU `grouped_mm` is the same loop in C++, for rows that are multiples of 16 bytes."""
    is_dense = weight.is_contiguous() or weight.mT.is_contiguous()
    is_aligned = not any(size * x.itemsize % 16 for size in weight.shape[1:])
    return x.is_cpu and x.dtype == weight.dtype and is_dense and is_aligned


def _suits_triton(x: Tensor) -> bool:
    """Where Triton has no tensor cores, cuBLAS in a loop is faster on many rows."""
    from reinforge.kernels.grouped_triton import has_tensor_cores

    return len(x) <= _MOST_ROWS_WITHOUT_TENSOR_CORES or has_tensor_cores(x)


def _fake_product(x: Tensor, ends: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    *_, columns, backward, _ = rest
    return x.new_empty(x.shape[0], columns if backward else weight.shape[1])


def _fake_gradient(grad: Tensor, x: Tensor, ends: Tensor, like: Tensor, triton: bool) -> Tensor:
    return torch.empty_like(like)


_library = torch.library.Library("reinforge", "FRAGMENT")
_library.define(
    "grouped_product(Tensor x, Tensor ends, Tensor weight, Tensor? scales, Tensor? levels, "
    "int columns, bool backward, bool triton) -> Tensor"
)
_library.define(
    "grouped_gradient(Tensor grad, Tensor x, Tensor ends, Tensor like, bool triton) -> Tensor"
)
_library.impl("grouped_product", _product, "CompositeExplicitAutograd")
_library.impl("grouped_gradient", _gradient, "CompositeExplicitAutograd")
torch.library.register_fake("reinforge::grouped_product", _fake_product, lib=_library)
torch.library.register_fake("reinforge::grouped_gradient", _fake_gradient, lib=_library)
