"""The forward pass of a layer of experts, as grouped products over tokens sorted by expert.

No shape depends on the routing, so on CUDA it can be captured in a graph. LoRA's factors are
applied to the tokens, B(Ax), where PEFT would build W + BA for every expert in every pass.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reinforge.kernels.grouped import grouped_product
from reinforge.models.layers.experts_weights import projections, stack_of


class Lora(NamedTuple):
    a: Tensor  # [experts, rank, inputs]
    b: Tensor  # [experts, outputs, rank]
    scale: float

    @staticmethod
    def of(a: Tensor, b: Tensor, scale: float, count: int) -> "Lora":
        """From PEFT's layout: [experts x rank, inputs] and [outputs, rank x experts]."""
        b = b.unflatten(1, (-1, count)).permute(2, 0, 1)
        return Lora(a.unflatten(0, (count, -1)), b, scale)


def grouped_forward(
    experts: Any,
    hidden_states: Tensor,  # [tokens, width]
    top_k_index: Tensor,  # [tokens, k]
    top_k_weights: Tensor,  # [tokens, k]
    *,
    triton: bool,
    lora: Mapping[str, Lora] = MappingProxyType({}),
) -> Tensor:
    """A function for transformers' experts interface. `lora` goes by the projection's name."""
    (tokens, k), device = top_k_index.shape, hidden_states.device
    is_cast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if is_cast else hidden_states.dtype
    chosen, order = top_k_index.flatten().sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(tokens * k, device=device))
    each = torch.arange(experts.down_proj.shape[0], device=device)
    ends = torch.searchsorted(chosen, each, right=True, out_int32=True)

    def project(x: Tensor, name: str) -> Tensor:
        x = x.to(dtype)
        y = grouped_product(x, stack_of(experts, name), ends, triton)
        if name in lora:
            a, b, scale = lora[name]
            change = grouped_product(grouped_product(x, a, ends, triton), b, ends, triton)
            y = y.add_(change, alpha=scale)
        if experts.has_bias:
            y = y.add_(getattr(experts, f"{name}_bias").index_select(0, chosen))
        return y

    up, down = projections(experts)
    x = project(_gather(hidden_states.to(dtype), order // k, places), up)
    x = project(experts._apply_gate(x) if experts.has_gate else experts.act_fn(x), down)
    if experts.has_post_expert_norm:
        x = experts._apply_post_expert_norm(x, chosen).to(dtype)
    x = _gather(x, places, order).unflatten(0, (tokens, k))
    return torch.bmm(top_k_weights.to(dtype)[:, None], x)[:, 0].to(hidden_states.dtype)


def factored_forward(wrapper: Any, *inputs: Tensor, **options: Any) -> Tensor:
    """For PEFT's `ParamWrapper`. There is one for each projection, each around the next."""
    if not (wrapper.disable_adapters or wrapper.merged):
        (name,) = wrapper.active_adapters
        a, b = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
        factors = Lora.of(a, b, wrapper.scaling[name], wrapper.num_experts)
        options["lora"] = options.get("lora", {}) | {wrapper.parameter_name: factors}
    return wrapper.base_layer(*inputs, **options)


def _gather(x: Tensor, index: Tensor, places: Tensor) -> Tensor:
    return _Gather.apply(x, index, places) if torch.is_grad_enabled() else x.index_select(0, index)


class _Gather(torch.autograd.Function):
    """x[index], where each row is taken equally often, and `places` says where, row after row.

    So the backward pass is a gather and a sum too, whose order is fixed. A scatter's is not.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        ctx.rows = len(x)
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        grad = grads[0].index_select(0, ctx.saved_tensors[0])
        if len(grad) > ctx.rows:
            grad = grad.unflatten(0, (ctx.rows, -1)).sum(1)
        return grad, None, None
