"""What one token costs in each layer, found by passing a few tokens through a model's skeleton.

Architectures name their sizes in many ways, and vary them by layer. Tensors' shapes do neither.
"""

import logging
import types
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from reinforge.models.devices import Hardware
from reinforge.models.layers.linear import has_cpu_kernels

log = logging.getLogger("reinforge")
_ATTENTION = "reinforge_sizes"
_TOKENS = 3
_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")
_CHUNK = 64  # tokens between the states that a recurrence keeps for its backward pass


@dataclass
class LayerSizes:
    """Per token, unless said otherwise."""

    activations: list[int] = field(default_factory=list)  # bytes that each layer keeps for backward
    outside: int = 0  # such bytes before and after the layers
    input_count: int = 0  # numbers that a layer is given
    key_count: int = 0  # numbers in the keys and values of all layers
    state_count: int = 0  # numbers in one row's recurrent state, over all layers
    output_count: int = 0  # numbers that the trunk's linear layers give
    product_count: int = 0  # weights that the token is multiplied by


def measure_layers(model: Any, hardware: Hardware) -> LayerSizes:
    """`model` is on the meta device."""
    try:
        return _Trace(hardware).run(model)
    except Exception as error:  # its code reads values, or is not laid out as transformers' own
        log.debug("The memory plan is rough, as the model could not be traced: %r", error)
        return _rough(model, hardware)


class _Trace:
    def __init__(self, hardware: Hardware) -> None:
        self._low, self._fused = hardware.dtype.itemsize, has_cpu_kernels(hardware)
        self._sizes, self._kept = LayerSizes(), 0
        self._seen: dict[int, Tensor] = {}  # held, so that no id is used twice

    @torch.no_grad()
    def run(self, model: Any) -> LayerSizes:
        ids = torch.zeros(1, _TOKENS, dtype=torch.long, device="meta")
        inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        with ExitStack() as stack:
            stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
            transformers.logging.set_verbosity_error()  # it warns of kernels that are not run here
            self._add_hooks(model, stack)
            output = model(input_ids=ids, use_cache=True, **inputs)
        sizes = self._sizes
        cache = next(x for x in output.values() if isinstance(x, transformers.Cache))
        keys, sizes.state_count = _cached(cache)
        sizes.key_count = sizes.key_count or keys  # some models call no attention function
        sizes.outside += self._kept
        states = 4 * sizes.state_count // _CHUNK // len(sizes.activations)
        sizes.activations = [kept + states for kept in sizes.activations]
        return sizes

    def _add_hooks(self, model: Any, stack: ExitStack) -> None:
        transformers.AttentionInterface.register(_ATTENTION, self._attention)
        stack.callback(transformers.AttentionInterface.register, _ATTENTION, None)
        if model._supports_attention_backend:
            config = model.config.get_text_config()
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = _ATTENTION
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                stack.enter_context(module.register_forward_pre_hook(self._enter_layer))
                stack.enter_context(module.register_forward_hook(self._leave_layer))
            elif type(module).__name__.endswith("Experts") and _matrices(module):
                stack.callback(setattr, module, "forward", module.forward)
                module.forward = types.MethodType(self._experts, module)  # its own reads values
            elif module is not model.get_output_embeddings():
                stack.enter_context(module.register_forward_hook(self._count))

    def _enter_layer(self, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        sizes = self._sizes
        sizes.outside, self._kept = sizes.outside + self._kept, 0
        sizes.input_count = max(sizes.input_count, _per_token(*inputs[:1]))

    def _leave_layer(self, *_: Any) -> None:
        self._sizes.activations.append(self._kept)
        self._kept = 0

    def _count(self, module: Any, inputs: tuple[Any, ...], output: Any) -> None:
        low, kind = self._low, type(module)
        if isinstance(module, nn.Linear | Conv1D) and inputs:
            self._sizes.output_count += _per_token(output)
            self._sizes.product_count += module.weight.numel()
            # A weight's gradient needs its input. Under autocast each layer casts its own copy.
            if module.weight.requires_grad and (low < 4 or self._is_new(inputs[0])):
                self._kept += low * _per_token(inputs[0])
        elif "Norm" in kind.__name__:
            # Its input in float32, and for a trained weight the normalised form. A gate adds three.
            trained = any(parameter.requires_grad for parameter in module.parameters())
            copies = 1 + (trained and not self._fused) + 3 * ("Gated" in kind.__name__)
            self._kept += 4 * copies * _per_token(output)
        elif kind.__module__ in _ACTIVATIONS:  # its input, its output, and what that multiplies
            self._kept += low * (3 - self._fused) * _per_token(output)
        for child in module.children():
            if isinstance(child, nn.Conv1d):  # a recurrent layer, which works in float32
                self._kept += (2 * low + 2 * 4) * child.in_channels

    def _attention(
        self, _: nn.Module, q: Tensor, k: Tensor, v: Tensor, *__: Any, **___: Any
    ) -> tuple[Tensor, None]:
        output = q.new_empty(1, q.shape[2], q.shape[1], v.shape[-1])
        keys = _per_token(k, v) * self._is_new(k)  # a layer may use an earlier one's
        self._sizes.key_count += keys
        self._kept += self._low * (_per_token(q, output) + keys)
        return output, None

    def _experts(self, module: nn.Module, hidden: Tensor, *args: Any, **options: Any) -> Tensor:
        tensors = (x for x in (*args, *options.values()) if isinstance(x, Tensor))
        chosen = next(x for x in tensors if not x.is_floating_point()).shape[-1]
        for weight in _matrices(module):
            _, rows, columns = weight.shape
            self._sizes.product_count += chosen * rows * columns
            self._kept += chosen * self._low * (rows + columns + min(rows, columns) // 2)
        return torch.empty_like(hidden)

    def _is_new(self, tensor: Tensor) -> bool:
        known = id(tensor) in self._seen
        self._seen[id(tensor)] = tensor
        return not known


def _per_token(*tensors: Any) -> int:
    return sum(x.numel() for x in tensors if isinstance(x, Tensor)) // _TOKENS


def _matrices(experts: nn.Module) -> list[Tensor]:
    """While PEFT runs an adapter on one, it lies in a child module."""
    return [weight for weight in experts.parameters() if weight.ndim == 3]


def _cached(cache: Any) -> tuple[int, int]:
    """The numbers in one token's keys and values, and in one row's recurrent state."""
    keys = state = 0
    if isinstance(cache, transformers.EncoderDecoderCache):
        layers = [*cache.self_attention_cache.layers, *cache.cross_attention_cache.layers]
    else:
        layers = cache.layers
    for layer in layers:
        for tensor in (getattr(layer, "keys", None), getattr(layer, "values", None)):
            if isinstance(tensor, Tensor) and tensor.numel():
                keys += tensor.numel() // tensor.shape[-2]
        for name in ("conv_states", "recurrent_states"):
            state += sum(x.numel() for x in getattr(layer, name, {}).values() if x is not None)
    return keys, state


def _rough(model: Any, hardware: Hardware) -> LayerSizes:
    """As if every layer were Llama's."""
    config = model.config.get_text_config()
    width = model.get_output_embeddings().weight.shape[1]
    layers = sum(isinstance(module, GradientCheckpointingLayer) for module in model.modules())
    layers = layers or config.num_hidden_layers  # which would leave out a decoder's
    heads = getattr(config, "num_attention_heads", None) or 1
    keys = 2 * width * (getattr(config, "num_key_value_heads", None) or heads) // heads
    return LayerSizes(
        activations=[(16 + 22 * hardware.dtype.itemsize) * width] * layers,
        input_count=width,
        key_count=layers * keys,
        output_count=layers * (11 * width + keys),
        product_count=layers * 12 * width**2,
    )
