"""Recurrent layers on a prefix tree: gated delta nets, Mamba-2 and short convolutions.

transformers has an interface for attention and none for these, so each kind gets a forward that
leaves the mixing of tokens to the caller's `Recur`. Without one, the layer's own forward runs.
"""

import logging
import types
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.integrations import hub_kernels

from reinforge.kernels.recurrent.recurrence import RecurrenceShape

# transformers says that its reference code is slow, which only the probe runs.
logging.getLogger(hub_kernels.__name__).addFilter(
    lambda record: "falling back to its reference" not in record.getMessage()
)


class ScanInputs(NamedTuple):
    """The tensors of each token, as `kernels.recurrent.recurrence` defines them."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor | None = None


class Recur(Protocol):
    """Knows which token precedes each one, and the states that the first ones start from."""

    def convolve(self, conv: nn.Conv1d, x: Tensor) -> Tensor:
        """A causal convolution of each channel of [tokens, channels]."""

    def scan(self, layer: nn.Module, inputs: ScanInputs) -> Tensor: ...


def _short_convolution(layer: Any, x: Tensor, recur: Recur) -> Tensor:
    before, after, values = layer.in_proj(x)[0].chunk(3, dim=-1)
    return layer.out_proj((after * recur.convolve(layer.conv, before * values))[None])


def _qwen3_5(layer: Any, x: Tensor, recur: Recur) -> Tensor:
    projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
    return _gated_delta_net(layer, recur, *(projection(x)[0] for projection in projections))


def _qwen3_next(layer: Any, x: Tensor, recur: Recur) -> Tensor:
    parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    q, k, v, gate, strength, rate = (part[0].flatten(1) for part in parts)
    return _gated_delta_net(layer, recur, torch.cat([q, k, v], -1), gate, strength, rate)


def _gated_delta_net(
    layer: Any, recur: Recur, qkv: Tensor, gate: Tensor, strength: Tensor, rate: Tensor
) -> Tensor:
    """arXiv:2412.06464"""
    mixed = _activation(layer.activation)(recur.convolve(layer.conv1d, qkv))
    qk, v = mixed.split([2 * layer.key_dim, layer.value_dim], -1)
    qk = qk.unflatten(1, (-1, layer.head_k_dim)).float()
    q, k = (qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).chunk(2, dim=1)
    log_decay = -layer.A_log.float().exp() * functional.softplus(rate.float() + layer.dt_bias)
    v = v.unflatten(1, (-1, layer.head_v_dim))
    q, k = (q * layer.head_k_dim**-0.5).to(v.dtype), k.to(v.dtype)
    output = recur.scan(layer, ScanInputs(q, k, v, log_decay, strength.sigmoid()))
    gated = layer.norm(*(y.reshape(-1, layer.head_v_dim) for y in (output, gate)))
    return layer.out_proj(gated.reshape(1, len(output), -1))


def _mamba2(layer: Any, x: Tensor, recur: Recur) -> Tensor:
    """arXiv:2405.21060. Its C, B and x are the recurrence's q, k and v."""
    inner, keys = layer.intermediate_size, layer.n_groups * layer.ssm_state_size
    gate, mixed, step = layer.in_proj(x)[0].split([inner, layer.conv_dim, layer.num_heads], -1)
    mixed = _activation(layer.activation)(recur.convolve(layer.conv1d, mixed))
    v, k, q = mixed.split([inner, keys, keys], -1)
    q, k = (y.unflatten(1, (layer.n_groups, -1)) for y in (q, k))
    v = v.unflatten(1, (layer.num_heads, -1))
    step = functional.softplus(step.float() + layer.dt_bias).clamp(*layer.time_step_limit)
    log_decay = -layer.A_log.float().exp() * step
    output = recur.scan(layer, ScanInputs(q, k, (v * step[..., None]).to(v.dtype), log_decay))
    output = torch.addcmul(output.float(), v, layer.D[:, None].float()).flatten(1)
    return layer.out_proj(layer.norm(output[None], gate[None]).to(x.dtype))


def _activation(name: str) -> Callable[[Tensor], Tensor]:
    return functional.silu if name in ("silu", "swish") else ACT2FN[name]


# By exact name: relatives with the same attributes differ in ways that 16 bits would hide.
_FORWARDS: dict[str, Callable[[Any, Tensor, Recur], Tensor]] = {
    "Lfm2ShortConv": _short_convolution,
    "Lfm2MoeShortConv": _short_convolution,
    "Qwen3_5GatedDeltaNet": _qwen3_5,
    "Qwen3_5MoeGatedDeltaNet": _qwen3_5,
    "Qwen3NextGatedDeltaNet": _qwen3_next,
    "BambaMixer": _mamba2,
    "GraniteMoeHybridMambaLayer": _mamba2,
    "NemotronHMamba2Mixer": _mamba2,
}


def _forward(
    layer: Any, hidden_states: Tensor, *args: Any, reinforge_recur: Recur | None = None, **rest: Any
) -> Tensor:
    if reinforge_recur is None:
        # While it believes that it is exported, transformers runs its reference code, and not a
        # library's kernel that has had no trial.
        with mock.patch.object(hub_kernels, "is_torchdynamo_exporting", lambda: True):
            return type(layer).forward(layer, hidden_states, *args, **rest)
    return _FORWARDS[type(layer).__name__](layer, hidden_states, reinforge_recur)


def install_recurrent_layers(body: nn.Module) -> list[nn.Module]:
    """Gives the layers that now take a `Recur`."""
    layers = [module for module in body.modules() if type(module).__name__ in _FORWARDS]
    for layer in layers:
        layer.forward = types.MethodType(_forward, layer)
    return layers


def recurrence_shape(layer: Any) -> RecurrenceShape | None:
    """None for a layer that only convolves."""
    forward = _FORWARDS[type(layer).__name__]
    if forward is _short_convolution:
        return None
    if forward is _mamba2:
        sizes = layer.n_groups, layer.num_heads, layer.ssm_state_size, layer.head_dim
        return RecurrenceShape(*sizes, delta=False)
    sizes = layer.num_k_heads, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim
    return RecurrenceShape(*sizes, delta=True)
