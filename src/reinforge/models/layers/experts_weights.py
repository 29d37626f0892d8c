"""The weights of a layer of experts: one 3-D parameter for each projection, or its 4-bit form."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch import Tensor, nn

from reinforge.kernels.four_bit import Format, FourBit, quantize
from reinforge.kernels.grouped import Stack

_BUFFERS = ("codes", "scales", "levels")


def projections(module: Any) -> tuple[str, ...]:
    """The names of its stacked weights, in order. It has none unless it is a layer of experts."""
    if not {"has_gate", "is_transposed"} <= vars(module).keys():  # as transformers marks them
        return ()
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    return names if module._parameters.keys() >= set(names) else ()


def experts_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if projections(module)]


def stack_of(experts: Any, name: str) -> Stack:
    """[experts, outputs, inputs]"""
    weight = _outputs_first(experts, getattr(experts, name))
    if f"{name}_codes" not in experts._buffers:
        return weight
    codes, scales, levels = (experts._buffers[f"{name}_{part}"] for part in _BUFFERS)
    return FourBit(codes, scales, levels, weight.shape[2])


def is_quantized(experts: Any) -> bool:
    return "down_proj_codes" in experts._buffers


@contextmanager
def quantizing_experts(kind: Format) -> Iterator[None]:
    """Experts that `from_pretrained` loads in here are rounded to 4 bits, each stack as it arrives.

    The parameter keeps its name and shape, which PEFT reads, and holds a single NaN.
    """
    rounded: list[tuple[nn.Module, str, FourBit]] = []

    def replace(module: nn.Module, name: str, weight: Tensor | None) -> Any:
        if weight is None or weight.is_meta or name not in projections(module):
            return None
        rounded.append((module, name, quantize(_outputs_first(module, weight), kind)))
        blank: Any = nn.Parameter(weight.new_full((), math.nan).expand_as(weight), False)
        blank._is_hf_initialized = True
        return blank

    with (
        nn.modules.module.register_module_parameter_registration_hook(replace),
        # Otherwise transformers reserves room for every weight in 16 bits, and reads ahead.
        mock.patch("transformers.modeling_utils.caching_allocator_warmup", lambda *_: None),
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
    ):
        yield
    for module, name, stack in rounded:  # only now, since loading ends by emptying such buffers
        register_four_bit(module, name, stack)


def register_four_bit(experts: nn.Module, name: str, stack: FourBit) -> None:
    """Let `stack` stand for the parameter."""
    for part in _BUFFERS:
        experts.register_buffer(f"{name}_{part}", getattr(stack, part), persistent=False)


def expand_experts(model: nn.Module) -> None:
    """Turn 4-bit experts back into float32 parameters."""
    for experts in experts_in(model):
        for name in projections(experts):
            if isinstance(stack := stack_of(experts, name), FourBit):
                weight = stack.levels.new_empty(getattr(experts, name).shape)
                for index, matrix in enumerate(_outputs_first(experts, weight)):
                    matrix.copy_(stack.matrix(index))
                setattr(experts, name, nn.Parameter(weight, requires_grad=False))
                for part in _BUFFERS:
                    delattr(experts, f"{name}_{part}")


def _outputs_first(experts: Any, weight: Tensor) -> Tensor:
    return weight.mT if experts.is_transposed else weight
