"""The tensors behind the pool of recurrent states, and the layers' access to them."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.kernels.recurrent.recurrence import Recurrence
from reinforge.models.layers.recurrent import ScanInputs
from reinforge.models.layers.tree_recurrence import NO_PARENT, TreeRecurrence
from reinforge.sampling.cache.state_pool import RESERVED


class StateCache:
    """For each recurrent layer and each convolution, a float32 array with a row for each slot."""

    def __init__(self, capacity: int, kernels: Recurrence, device: torch.device) -> None:
        self.kernels, self.device = kernels, device
        self._slots = RESERVED + capacity
        self._arrays: dict[Hashable, Tensor] = {}

    def array(self, name: Hashable, shape: Sequence[int]) -> Tensor:
        if name not in self._arrays:
            self._arrays[name] = torch.empty(self._slots, *shape, device=self.device)
            self._arrays[name][:RESERVED] = 0
        return self._arrays[name]

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        for array in self._arrays.values():
            array.index_copy_(0, targets, array.index_select(0, sources))

    def clear(self, slot: int) -> None:
        for array in self._arrays.values():
            array[slot] = 0


class PrefillRecurrence(TreeRecurrence):
    """Each segment goes on from the state in its source slot, and leaves its own in its target."""

    def __init__(
        self, cache: StateCache, lengths: list[int], sources: list[int], targets: list[int]
    ) -> None:
        written: dict[int, int] = {}  # within this pass
        parents = np.empty(len(lengths), dtype=np.int64)
        for segment, (source, target) in enumerate(zip(sources, targets, strict=True)):
            parents[segment], written[target] = written.get(source, NO_PARENT), segment
        super().__init__(np.array(lengths), parents, cache.kernels, cache.device)
        self._cache = cache
        self._sources = self._tensor(np.array(sources)[self._levels[0]])
        self._targets = self._tensor(np.array(targets)[np.concatenate(self._levels)])

    def _initial(self, name: Hashable, shape: tuple[int, ...]) -> Tensor:
        return self._cache.array(name, shape).index_select(0, self._sources)

    def _finished(self, name: Hashable, states: Sequence[Tensor]) -> None:
        final = torch.cat(list(states)).float()
        self._cache.array(name, final.shape[1:]).index_copy_(0, self._targets, final)


class DecodeRecurrence:
    """A `Recur` for one token of each row, which advances the states in `slots` in place."""

    def __init__(self, cache: StateCache, slots: Tensor) -> None:
        self._cache, self._slots = cache, slots

    def convolve(self, conv: nn.Conv1d, x: Tensor) -> Tensor:
        history = self._cache.array(conv, (conv.weight.shape[2] - 1, x.shape[1]))
        window = torch.cat([history.index_select(0, self._slots), x[:, None]], 1)
        history.index_copy_(0, self._slots, window[:, 1:])
        total = window.mul_(conv.weight[:, 0].t()).sum(1)
        return (total if conv.bias is None else total.add_(conv.bias)).to(x.dtype)

    def scan(self, layer: nn.Module, inputs: ScanInputs) -> Tensor:
        states = self._cache.array(layer, (inputs.v.shape[1], inputs.k.shape[2], inputs.v.shape[2]))
        return self._cache.kernels.step(*inputs, states, self._slots)
