"""The Triton kernels, each as an `Attend`. Importing it needs Triton."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.kernels.attention.decode_attention import decode_attention
from reinforge.kernels.attention.masks import TreeMask
from reinforge.kernels.attention.tree_attention import tree_attention
from reinforge.models.attention.interface import DecodeBatch, Rule
from reinforge.models.tree import Branch, positions, shared_length, sort_key


class FusedDecodingAttention:
    """It derives nothing from the batch in advance, so it may be made before a graph's capture."""

    def __init__(self, batch: DecodeBatch) -> None:
        self._batch = batch.slots, batch.lengths, batch.shared, batch.group_sizes

    def __call__(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        return decode_attention(
            q, k, v, *self._batch,
            scale=rule.scale, window=rule.window, softcap=rule.softcap, sinks=rule.sinks,
        )  # fmt: skip


class FusedTreeAttention:
    """The kernel wants keys in depth-first order. An update's are, and a cache's are gathered."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        order = sorted(range(len(branches)), key=lambda index: sort_key(branches[index].path))
        slots, self._keys = _depth_first([branches[index].path for index in order])
        self._is_in_order = np.array_equal(slots, np.arange(len(slots)))
        self._slots = torch.from_numpy(slots).to(device)
        self._ranks = np.argsort(order).repeat([branch.new for branch in branches])
        self._positions = positions(branches)
        ahead = [np.zeros(b.new, dtype=np.int64) if b.ahead is None else b.ahead for b in branches]
        self._ahead = np.concatenate(ahead)
        self._masks: dict[tuple[int | None, bool], TreeMask] = {}

    def __call__(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        if not self._is_in_order or len(k) != len(self._slots):
            k, v = k.index_select(0, self._slots), v.index_select(0, self._slots)
        return tree_attention(
            q, k, v, self.mask(rule), scale=rule.scale, softcap=rule.softcap, sinks=rule.sinks
        )

    def mask(self, rule: Rule) -> TreeMask:
        if (kind := (rule.window, rule.looks_ahead)) not in self._masks:
            at = self._positions
            first = np.maximum(at + 1 - rule.window, 0) if rule.window else np.zeros_like(at)
            queries = np.stack([self._ranks, first, at + self._ahead * rule.looks_ahead])
            self._masks[kind] = TreeMask(queries, self._keys, self._slots.device)
        return self._masks[kind]


def _depth_first(paths: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The distinct slots of sorted paths, and their table for a `TreeMask`."""
    shared = [0, *map(shared_length, paths, paths[1:])]
    slots = np.concatenate([path[n:] for path, n in zip(paths, shared, strict=True)])
    table = np.empty((3, len(slots)), dtype=np.int64)
    columns, count = np.empty(max(map(len, paths)), dtype=np.int64), 0  # of the present path
    for rank, (path, start, kept) in enumerate(zip(paths, shared, [*shared[1:], 0], strict=True)):
        new = np.arange(count, count := count + len(path) - start)
        columns[start : len(path)] = new
        table[0, new], table[1, new] = np.arange(start, len(path)), rank
        table[2, columns[kept : len(path)]] = rank  # no later path has these
    return slots.astype(np.int64), table
