"""Attention over a prefix tree, a tile of queries at a time.

A tile gathers only the keys on its own tokens' paths, so other branches cost nothing, and no mask
is larger than a tile by a path. The backward pass gathers again rather than keep the copies.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.models.attention import interface
from reinforge.models.attention.interface import Rule, additive, scores_of, with_sinks
from reinforge.models.tree import Branch, shared_length

_KEPT_MASK_ENTRIES = 2**23  # below this in all, masks are built once for all layers


@dataclass(frozen=True)
class Tile:
    queries: slice
    keys: Tensor  # [keys]: indices into the store
    key_positions: Tensor  # [keys]
    query_positions: Tensor  # [queries, 1]
    last_positions: Tensor  # [queries, 1]: the last that each sees in a layer that looks ahead
    branch: Tensor  # [queries]: rows of `on_path`
    on_path: Tensor  # [branches, keys]

    def visible(self, rule: Rule) -> Tensor:
        last = self.last_positions if rule.looks_ahead else self.query_positions
        visible = self.on_path[self.branch] & (self.key_positions <= last)
        if rule.window is not None:
            visible &= self.key_positions > self.query_positions - rule.window
        return visible


class _Piece(NamedTuple):
    """Consecutive new tokens of one branch."""

    path: np.ndarray  # as far as any of them sees
    positions: np.ndarray
    last_positions: np.ndarray


class TreeAttention:
    """An `Attend` whose queries are the branches' new tokens, and whose keys are a store."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        self._tiles, start = [], 0
        for pieces in _cut(branches, size=128 if device.type == "cpu" else 1024):
            self._tiles.append(_tile(pieces, start, device))
            start = self._tiles[-1].queries.stop
        entries = sum(len(tile.branch) * len(tile.keys) for tile in self._tiles)
        self._keeps_masks = entries <= _KEPT_MASK_ENTRIES
        self._masks: dict[tuple[int, int | None, bool], Tensor] = {}

    def __call__(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        return _Tiled.apply(q, k, v, rule.sinks, self, rule)

    def tiles(self, rule: Rule, dtype: torch.dtype) -> Iterator[tuple[Tile, Tensor]]:
        for index, tile in enumerate(self._tiles):
            if (mask := self._masks.get(key := (index, rule.window, rule.looks_ahead))) is None:
                mask = additive(tile.visible(rule), dtype)
                if self._keeps_masks:
                    self._masks[key] = mask
            yield tile, mask


def _cut(branches: Sequence[Branch], size: int) -> Iterator[list[_Piece]]:
    """Pieces of branches, `size` new tokens at a time; a far-off context starts a new tile."""
    pieces: list[_Piece] = []
    room = size
    for branch in branches:
        done = first = len(branch.path) - branch.new
        if pieces and done - shared_length(pieces[-1].path, branch.path) > size:
            yield pieces
            pieces, room = [], size
        while done < len(branch.path):
            take = min(room, len(branch.path) - done)
            positions = last = np.arange(done, done + take)
            if branch.ahead is not None:
                last = positions + branch.ahead[positions - first]
            pieces.append(_Piece(branch.path[: last.max() + 1], positions, last))
            done, room = done + take, room - take
            if room == 0:
                yield pieces
                pieces, room = [], size
    if pieces:
        yield pieces


def _tile(pieces: list[_Piece], start: int, device: torch.device) -> Tile:
    keys = np.unique(np.concatenate([piece.path for piece in pieces]))
    on_path = np.zeros((len(pieces), len(keys)), dtype=bool)
    key_positions = np.zeros(len(keys), dtype=np.int64)
    for row, piece in enumerate(pieces):
        columns = np.searchsorted(keys, piece.path)
        on_path[row, columns] = True
        key_positions[columns] = np.arange(len(piece.path))
    branch = np.repeat(np.arange(len(pieces)), [len(piece.positions) for piece in pieces])
    positions = np.concatenate([piece.positions for piece in pieces])[:, None]
    last_positions = np.concatenate([piece.last_positions for piece in pieces])[:, None]
    arrays = keys, key_positions, positions, last_positions, branch, on_path
    tensors = (torch.from_numpy(array).to(device) for array in arrays)
    return Tile(slice(start, start + len(branch)), *tensors)


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def _tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


def operands_of(tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    gathered = q[tile.queries], k.index_select(0, tile.keys), v.index_select(0, tile.keys)
    return [_heads_first(x) for x in gathered]


def _portable(
    mask: Tensor, rule: Rule, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None
) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if rule.softcap is None and sinks is None:
        return nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=rule.scale)
    scores = scores_of(q, k, mask, rule)
    result = scores.softmax(-1).to(v.dtype) @ v
    return result if sinks is None else with_sinks(result, scores.logsumexp(-1), sinks[:, None])


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        tree: TreeAttention,
        rule: Rule,
    ) -> Tensor:
        out, normalisers = q.new_empty(*q.shape[:2], v.shape[2]), []
        for tile, mask in tree.tiles(rule, q.dtype):
            tile_q, tile_k, tile_v = operands_of(tile, q, k, v)
            if interface.is_fused(q, v, rule):
                result, normaliser = interface.attend(tile_q, tile_k, tile_v, mask, rule)
                if sinks is not None:
                    result = with_sinks(result, normaliser, sinks[:, None])
                    # The kernel's backward pass is then right, as if a sink were one more key.
                    normaliser = torch.logaddexp(normaliser, sinks.float()[:, None])
                normalisers.append(normaliser)
            else:
                result = _portable(mask, rule, tile_q, tile_k, tile_v, sinks)
            out[tile.queries] = _tokens_first(result)
        ctx.save_for_backward(q, k, v, sinks, out, *normalisers)
        ctx.tree, ctx.rule = tree, rule
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (q, k, v, sinks, out, *normalisers), rule = grads, ctx.saved_tensors, ctx.rule
        grad_q = torch.empty_like(q)
        grad_k, grad_v = (x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v))
        grad_sinks = q.new_zeros(q.shape[1], dtype=torch.float32)
        for index, (tile, mask) in enumerate(ctx.tree.tiles(rule, q.dtype)):
            operands, upstream = operands_of(tile, q, k, v), _heads_first(grad[tile.queries])
            if normalisers:
                result = _heads_first(out[tile.queries])
                parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    upstream, *operands, result, normalisers[index], 0.0, False,
                    attn_mask=mask, scale=rule.scale,
                )  # fmt: skip
                if sinks is not None:
                    share = torch.exp(sinks.float()[:, None] - normalisers[index])
                    grad_sinks -= (share * (upstream.float() * result).sum(-1)).sum((0, 2))
            else:
                with torch.enable_grad():
                    inputs = operands if sinks is None else [*operands, sinks]
                    leaves = [x.detach().requires_grad_() for x in inputs]
                    result = _portable(mask, rule, *leaves)
                parts = torch.autograd.grad(result, leaves, upstream)
                if sinks is not None:
                    grad_sinks += parts[3]
            grad_q[tile.queries] = _tokens_first(parts[0])
            grad_k.index_add_(0, tile.keys, _tokens_first(parts[1]).float())
            grad_v.index_add_(0, tile.keys, _tokens_first(parts[2]).float())
        to_sinks = None if sinks is None else grad_sinks.to(sinks.dtype)
        return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype), to_sinks, None, None
