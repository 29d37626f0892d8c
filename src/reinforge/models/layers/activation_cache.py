"""The linear layers' outputs from sampling, kept so that the update need not compute them again.

A token's outputs depend only on the weights and on the tokens before it. So the cache is a trie of
tokens, stamped with the weights that made it, and a pass over tokens that are all in it, with those
same weights, looks the outputs up. Its graph and gradient are the same as if it had multiplied.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.models.layers.linear import Outputs, uses_cpu_kernel
from reinforge.models.layers.projections import Layers, projection_groups
from reinforge.models.tree import Branch

_START, MISSING = -1, -2  # in place of a row: before a first token; not in the cache


class ActivationCache:
    def __init__(self, model: Any, groups: Sequence[Layers], rows: int, budget: int) -> None:
        """Keeps, of `groups` and the output layer, what saves the most arithmetic in `budget`."""
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._rows, self._head = rows, model.get_output_embeddings()
        # A group's array is written whole, and each layer reads its own columns.
        self._arrays: dict[Hashable, Tensor] = {}
        candidates: list[Any] = [*groups, *[(self._head,)] * uses_cpu_kernel(self._head)]
        self.layers: list[nn.Module] = []
        for group in sorted(candidates, key=lambda group: -group[0].in_features):
            sizes = [layer.out_features for layer in group]
            if (size := 4 * rows * sum(sizes)) <= budget:
                budget -= size
                self._arrays[group] = array = torch.empty(rows, sum(sizes))
                self._arrays.update(zip(group, array.split(sizes, 1), strict=True))
                self.layers += group
        self.clear()

    def clear(self) -> None:
        self._children: dict[tuple[int, int], int] = {}  # (parent's row, token) -> row
        self._has_logits = np.zeros(self._rows, dtype=bool)
        self._used = 0
        self._stamp: object = None

    def recording(
        self, ids: Sequence[int], slots: np.ndarray, before: np.ndarray, rows: np.ndarray
    ) -> Outputs | None:
        """For a pass of the sampler over tokens in `slots`, which follow those in `before`.

        `rows` has the row of each of the sampler's slots, and is updated.
        """
        weights = self._weights()
        self._stamp = self._stamp or weights
        start, end = self._used, self._used + len(ids)
        if end > self._rows or self._stamp != weights:
            rows[slots] = MISSING
            return None
        for row, edge in enumerate(zip(before.tolist(), ids, strict=True), start):
            parent = int(rows[edge[0]]) if edge[0] else _START
            rows[slots[row - start]] = self._children.setdefault((parent, edge[1]), row)
        self._used = end

        def record(group: Hashable, compute: Callable[[], Tensor]) -> Tensor:
            output = compute()
            if (array := self._arrays.get(group)) is not None:
                array[start:end] = output
            return output

        return record

    def recording_logits(self, rows: np.ndarray) -> Outputs | None:
        """For the sampler's output layer, at tokens with these rows."""
        if self._head not in self._arrays or (rows < 0).any():
            return None

        def record(_: Hashable, compute: Callable[[], Tensor]) -> Tensor:
            output = compute()
            self._arrays[self._head].index_copy_(0, torch.from_numpy(rows), output)
            self._has_logits[rows] = True
            return output

        return record

    def rows_of(self, ids: np.ndarray, branches: Sequence[Branch]) -> np.ndarray | None:
        """The rows of a tree's tokens, if all of them are in the cache."""
        if self._stamp != self._weights():
            return None
        rows: list[int] = []
        for branch in branches:
            row = rows[branch.path[-branch.new - 1]] if branch.new < len(branch.path) else _START
            for token in ids[len(rows) : len(rows) + branch.new].tolist():
                if (row := self._children.get((row, token), MISSING)) == MISSING:
                    return None
                rows.append(row)
        return np.array(rows)

    def replaying(self, rows: np.ndarray) -> Outputs:
        """For a pass of the trunk over tokens with these rows."""
        index = torch.from_numpy(rows)

        def replay(layer: Hashable, compute: Callable[[], Tensor]) -> Tensor:
            array = self._arrays.get(layer)
            return compute() if array is None else array.index_select(0, index)[None]

        return replay

    def replaying_logits(self, rows: np.ndarray) -> Outputs | None:
        if not self._has_logits[rows].all():
            return None
        return lambda *_: self._arrays[self._head].index_select(0, torch.from_numpy(rows))

    def _weights(self) -> object:
        """Changes with every update, and while another model's weights are swapped in."""
        return [(parameter.data_ptr(), parameter._version) for parameter in self._parameters]


def groups_by_token(body: nn.Module, forward: Callable[[], object], tokens: int) -> list[Layers]:
    """The groups of layers that a pass runs once on all its tokens, unlike routed experts."""
    groups = [group for group in projection_groups(body) if all(map(uses_cpu_kernel, group))]
    inputs = defaultdict[nn.Module, list[Tensor]](list)
    with torch.no_grad(), ExitStack() as hooks:
        for layer in (layer for group in groups for layer in group):
            hooks.enter_context(layer.register_forward_pre_hook(lambda m, x: inputs[m].extend(x)))
        forward()

    def suits(group: Any) -> bool:
        seen = [x for layer in group for x in inputs[layer]]
        once = all(len(inputs[layer]) == 1 for layer in group)
        # Copying a wide output costs more than computing it from a narrow input.
        narrow = any(16 * layer.in_features <= layer.out_features for layer in group)
        is_whole = all(x is seen[0] and x.shape[:-1] == (1, tokens) for x in seen)
        return once and not narrow and is_whole

    return list(filter(suits, groups))
