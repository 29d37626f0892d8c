"""Small random problems on which a tuned kernel must give the plain kernel's results."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reinforge.models.attention.interface import Attend, DecodeBatch, LayerShape, Rule
from reinforge.models.devices import Hardware
from reinforge.models.tree import Branch

TreeKernel = Callable[[Sequence[Branch], torch.device], Attend]
DecodeKernel = Callable[[DecodeBatch], Attend]
_WINDOW = 150  # a layer's is cut to this, so that it ends within the problem
_NO_LAYER: Any = None


def tree_results(
    kernel: TreeKernel, shape: LayerShape, hardware: Hardware, dtype: torch.dtype
) -> list[Tensor]:
    """The output and all gradients, computed in `dtype`, on a tree with a fork and an image."""
    ahead = np.zeros(270, dtype=np.int64)
    ahead[110:140] = np.arange(30)[::-1]
    fork = np.concatenate([np.arange(141), np.arange(270, 300)])
    branches = [
        Branch(np.arange(270), 270, ahead),
        Branch(fork, 30),
        Branch(np.arange(300, 307), 7),
    ]
    with torch.inference_mode(False), torch.enable_grad():
        q, k, v, upstream, rule = _random(shape, 307, 307, hardware, dtype)
        leaves = [x.requires_grad_() for x in (q, k, v, rule.sinks) if x is not None]
        output = kernel(branches, hardware.device)(_NO_LAYER, q, k, v, rule)
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]


@torch.no_grad()
def decode_results(
    kernel: DecodeKernel, shape: LayerShape, hardware: Hardware, dtype: torch.dtype
) -> list[Tensor]:
    """The output for a group of three, a lone row and a row of padding, in a scattered cache."""
    lengths, shared = [281, 560, 315, 40, 1], [280, 280, 280, 0, 0]
    slots = np.random.default_rng(0).permutation(np.arange(1, 3001)).reshape(5, 600)
    slots[1:3, :280], slots[4] = slots[0, :280], 0
    q, k, v, _, rule = _random(shape, 5, 3001, hardware, dtype)
    unused = np.ones(3001, dtype=bool)
    unused[slots[np.arange(600) < np.array(lengths)[:, None]]] = False
    for x in (k, v):
        x.masked_fill_(torch.from_numpy(unused).to(x.device)[:, None, None], torch.nan)
    arrays = slots, lengths, shared, [3, 0, 0, 1, 1]
    batch = DecodeBatch(*(torch.tensor(x, dtype=torch.int32, device=q.device) for x in arrays))
    return [kernel(batch)(_NO_LAYER, q, k, v, rule)]


def _random(
    shape: LayerShape, queries: int, keys: int, hardware: Hardware, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor, Rule]:
    """q, k, v, a gradient of the output, and a rule. They are the same in every `dtype`."""
    generator, rule = torch.Generator().manual_seed(0), shape.rule

    def draw(*size: int, deviation: float = 1.0) -> Tensor:
        values = torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")
        return (values * deviation).to(hardware.dtype).to(hardware.device, dtype)

    spread = (2 / (rule.scale * shape.key_width**0.5)) ** 0.5  # scores then deviate by 2
    sinks = None if rule.sinks is None else (draw(shape.heads).float() + 4).to(rule.sinks.dtype)
    return (
        draw(queries, shape.heads, shape.key_width, deviation=spread),
        draw(keys, shape.key_heads, shape.key_width, deviation=spread),
        draw(keys, shape.key_heads, shape.value_width),
        draw(queries, shape.heads, shape.value_width),
        replace(rule, window=rule.window and min(rule.window, _WINDOW), sinks=sinks),
    )
