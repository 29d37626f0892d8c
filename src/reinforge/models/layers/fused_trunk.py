"""The sampler's forward for Llama's family, in a third of the operators of transformers' own."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from reinforge.kernels import decoding_cpu
from reinforge.models.attention.backend import LayerShape
from reinforge.models.attention.interface import Attend
from reinforge.models.layers.projections import Layers, Projection

Projections = Mapping[Layers, Projection]
LayerShapes = Mapping[nn.Module, LayerShape]
# By exact name: a relative may differ only at positions beyond any trial's.
_BODIES = {"LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model", "Qwen3MoeModel"}


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if weight.ndim == 1:
        return functional.rms_norm(x.to(weight.dtype), weight.shape, weight, eps)
    return functional.rms_norm(x, weight.shape[1:], None, eps) * weight


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return (x * cos).addcmul_(x.roll(x.shape[-1] // 2, -1), sin)


def _gate(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate).mul_(up)


class Operators(NamedTuple):
    """The elementwise operations between a layer's matrix products."""

    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor]
    gate: Callable[[Tensor], Tensor]


IN_PYTORCH = Operators(_rms_norm, _rotate, _gate)
IN_C = Operators(decoding_cpu.rms_norm, decoding_cpu.rotate, decoding_cpu.gate)


class FusedLayer:
    def __init__(
        self, layer: Any, shape: LayerShape, projections: Projections, operators: Operators
    ) -> None:
        self._attention = attention = layer.self_attn
        self._shape, self._mlp, self._operators = shape, layer.mlp, operators
        self._qkv = projections[attention.q_proj, attention.k_proj, attention.v_proj]
        self._out = projections[attention.o_proj,]
        self._norms = [
            (norm.weight, norm.variance_epsilon)
            for norm in (layer.input_layernorm, layer.post_attention_layernorm)
        ]
        self._head_norm: tuple[Tensor, float] | None = None
        if hasattr(attention, "q_norm"):
            queries = attention.q_norm.weight.expand(shape.heads, -1)
            keys = attention.k_norm.weight.expand(shape.key_heads, -1)
            self._head_norm = torch.cat([queries, keys]), attention.q_norm.variance_epsilon
        self._gated: tuple[Projection, Projection] | None = None
        if hasattr(mlp := layer.mlp, "gate_proj") and attention.config.hidden_act == "silu":
            self._gated = projections[mlp.gate_proj, mlp.up_proj], projections[mlp.down_proj,]

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        """Adds to `x`, which is [tokens, width]. `cos` and `sin` are from `rotation`."""
        heads, key_heads, width = self._shape.heads, self._shape.key_heads, self._shape.key_width
        rms_norm, rotate, gate = self._operators
        qkv = self._qkv(rms_norm(x, *self._norms[0])).view(len(x), -1, width)
        qk, v = qkv.split_with_sizes([heads + key_heads, key_heads], 1)
        if self._head_norm:
            qk = rms_norm(qk, *self._head_norm)
        q, k = rotate(qk, cos, sin).to(v.dtype).split_with_sizes([heads, key_heads], 1)
        x.add_(self._out(attend(self._attention, q, k, v, self._shape.rule).flatten(1)))
        normed = rms_norm(x, *self._norms[1])
        if self._gated is None:
            return x.add_(self._mlp(normed[None])[0])
        return x.add_(self._gated[1](gate(self._gated[0](normed))))


def rotation(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """From transformers' [1, tokens, width]. The sign of `rotate_half` goes into the sines."""
    first, second = sin[0, :, None].chunk(2, -1)
    return cos[0, :, None], torch.cat([-first, second], -1)


class FusedTrunk:
    def __init__(
        self, body: Any, shapes: LayerShapes, projections: Projections, operators: Operators
    ) -> None:
        self._body = body
        self.layers = [
            FusedLayer(x, shapes[x.self_attn], projections, operators) for x in body.layers
        ]

    @staticmethod
    def fits(body: Any, projections: Projections) -> bool:
        """Not under an adapter that changes a layer or a norm in another way than LoRA does."""
        if type(body).__name__ not in _BODIES:
            return False
        groups: list[Layers] = []
        for layer in body.layers:
            attention, mlp = layer.self_attn, layer.mlp
            groups += [(attention.q_proj, attention.k_proj, attention.v_proj), (attention.o_proj,)]
            if hasattr(mlp, "gate_proj"):
                groups += [(mlp.gate_proj, mlp.up_proj), (mlp.down_proj,)]
        norms = (m for name, m in body.layers.named_modules() if name.endswith("norm"))
        plain_norms = all(type(norm).__name__.endswith("RMSNorm") for norm in norms)
        return plain_norms and all(group in projections for group in groups)

    def __call__(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        x = self._body.embed_tokens(ids)
        cos, sin = rotation(*self._body.rotary_emb(x, positions))
        for layer in self.layers:
            x = layer(x, cos, sin, attend)
        return self._body.norm(x)
