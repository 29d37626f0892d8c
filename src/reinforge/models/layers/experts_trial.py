"""Puts a model's experts on the fastest forward pass that gives transformers' own results."""

import copy
import inspect
import types
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from reinforge.kernels.four_bit import quantize
from reinforge.kernels.trial import passes_trial
from reinforge.models.devices import Hardware
from reinforge.models.layers import experts_weights
from reinforge.models.layers.experts import Lora, factored_forward, grouped_forward
from reinforge.models.layers.experts_weights import experts_in, is_quantized, projections, stack_of

LOOP, TRITON = "reinforge_loop", "reinforge_triton"  # names in transformers' experts interface
ALL_EXPERTS_FUNCTIONS.register(LOOP, partial(grouped_forward, triton=False))
ALL_EXPERTS_FUNCTIONS.register(TRITON, partial(grouped_forward, triton=True))

_COUNT, _WIDTH, _INNER = 4, 128, 192  # of the experts in a trial
_TOKENS = (5, 70)  # the kernels have other tiles for decoding than for the update


def install_experts(model: nn.Module, hardware: Hardware) -> None:
    """It reads no weights. Parameters and their names stay as they are."""
    layers = experts_in(model)
    if not layers:
        return
    wrappers: list[Any] = [m for m in model.modules() if type(m).__name__ == "ParamWrapper"]
    wrappers = [w for w in wrappers if w.parameter_name in projections(w.get_base_layer())]
    if form := _best_form(layers, wrappers, hardware):
        for experts in layers:
            experts.config._experts_implementation = form
        for wrapper in wrappers:
            wrapper.forward = types.MethodType(factored_forward, wrapper)


def _best_form(layers: list[Any], wrappers: list[Any], hardware: Hardware) -> str | None:
    """None leaves them to transformers and PEFT, which cannot read 4-bit experts."""
    ranks = {w.parameter_name: w.r[w.active_adapters[0]] for w in wrappers}
    kinds = {type(experts): experts for experts in layers}.values()
    if hardware.tuned:
        for form in (TRITON, LOOP) if hardware.device.type == "cuda" else (LOOP,):
            if all(agrees(experts, form, ranks, hardware) for experts in kinds):
                return form
    return LOOP if any(map(is_quantized, layers)) else None


@torch.enable_grad()
def agrees(experts: Any, form: str, ranks: Mapping[str, int], hardware: Hardware) -> bool:
    """Outputs and gradients, on a small layer of this one's class and precision."""

    def results(tuned: bool) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            values = torch.randn(shape, generator=generator) / 8
            return values.to(hardware.device, dtype).requires_grad_()

        small = _small(experts, random)
        lora, leaves = {}, [p for p in small._parameters.values() if p.requires_grad]
        for name, rank in ranks.items():
            _, outputs, inputs = stack_of(small, name).shape  # type: ignore[union-attr]
            leaves += [a := random(_COUNT * rank, inputs), b := random(outputs, rank * _COUNT)]
            lora[name] = Lora.of(a, b, rank**-0.5, _COUNT)
        if is_quantized(experts):
            for name in projections(small):
                rounded = quantize(stack_of(small, name), "nf4")  # type: ignore[arg-type]
                experts_weights.register_four_bit(small, name, rounded)
        found = []
        for tokens in _TOKENS:
            x, shares = random(tokens, _WIDTH, dtype=hardware.dtype), random(tokens, 2)
            index = torch.rand(tokens, _COUNT - 1, generator=generator).topk(2).indices + 1
            routed = x, index.to(hardware.device), shares  # the first expert gets no token
            with hardware.autocast():
                if tuned:
                    y = ALL_EXPERTS_FUNCTIONS[form](small, *routed, lora=lora)
                else:
                    y = _eager(small, lora, routed)
            slope = random(*y.shape, dtype=y.dtype)
            found += [y.detach(), *torch.autograd.grad(y, [x, shares, *leaves], slope)]
        return found

    name = "experts" if form == LOOP else "experts in Triton"
    return passes_trial(name, partial(results, True), partial(results, False), hardware.dtype)


def _small(experts: Any, random: Callable[..., Tensor]) -> Any:
    small = copy.copy(experts)
    small._parameters, small._buffers, small._non_persistent_buffers_set = {}, {}, set()
    small.num_experts = _COUNT
    up, down = projections(experts)
    sizes = {up: (_INNER * (1 + small.has_gate), _WIDTH), down: (_WIDTH, _INNER)}
    shapes = {name: size[:: -1 if small.is_transposed else 1] for name, size in sizes.items()}
    shapes |= {f"{name}_bias": size[:1] for name, size in sizes.items() if small.has_bias}
    for name, shape in shapes.items():
        real = getattr(experts, name)
        weight = random(_COUNT, *shape, dtype=real.dtype)
        small._parameters[name] = weight.requires_grad_(real.requires_grad)
    return small


def _eager(small: Any, lora: Mapping[str, Lora], routed: tuple[Tensor, ...]) -> Tensor:
    """The class's own loop over experts, with W + BA as its weights."""
    experts_weights.expand_experts(small)
    whole = copy.copy(small)
    whole._parameters = small._parameters.copy()
    for name, (a, b, scale) in lora.items():
        change = scale * (a.mT @ b.mT if small.is_transposed else b @ a)
        whole._parameters[name] = getattr(small, name) + change
    return inspect.unwrap(type(whole).forward)(whole, *routed)
