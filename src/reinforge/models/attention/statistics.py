"""Tree attention that also summarises where each token looked."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from reinforge.core.protocols import Attention
from reinforge.models.attention.interface import Rule, scores_of
from reinforge.models.attention.tiles import TreeAttention, operands_of
from reinforge.models.tree import Branch

SOURCES = 32  # kept for each token


class AttentionWithStats(TreeAttention):
    """Holds one map, summed over heads and layers, and one tile of one layer's heads at a time."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        super().__init__(branches, device)
        self._layers: set[nn.Module] = set()
        self._maps = [torch.zeros((), device=device) for _ in self._tiles]
        self._entropies = [torch.zeros((), device=device) for _ in self._tiles]

    def __call__(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        if layer not in self._layers:  # a recomputed layer comes here twice
            self._layers.add(layer)
            self._accumulate(q, k, v, rule)
        return super().__call__(layer, q, k, v, rule)

    def summary(self) -> Attention:
        weights, distances = [], []
        for tile, total in zip(self._tiles, self._maps, strict=True):
            earlier = total * (tile.key_positions <= tile.query_positions)  # images look ahead
            top, columns = earlier.topk(min(SOURCES, total.shape[1]))
            back = (tile.query_positions + 1 - tile.key_positions[columns]).clamp(min=1)
            padding = (0, SOURCES - top.shape[1])
            weights.append(nn.functional.pad(top, padding))
            distances.append(nn.functional.pad(back, padding, value=1))
        layers = len(self._layers)
        entropy = torch.cat(self._entropies) / layers
        return Attention(entropy, torch.cat(weights) / layers, torch.cat(distances))

    @torch.no_grad()
    def _accumulate(self, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> None:
        for index, (tile, mask) in enumerate(self.tiles(rule, q.dtype)):
            queries, keys, _ = operands_of(tile, q, k, v)
            keys = keys.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
            # Sinks are no tokens, so this is how the weight that they leave is divided.
            heads = scores_of(queries, keys, mask, rule)[0].softmax(-1)
            self._maps[index] = self._maps[index] + heads.mean(0)
            entropy = torch.special.entr(heads).sum(-1).mean(0)
            self._entropies[index] = self._entropies[index] + entropy
