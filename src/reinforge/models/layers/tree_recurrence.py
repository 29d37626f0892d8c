"""Recurrent layers over a tree of segments, each starting from its parent's final state."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.kernels.recurrent.recurrence import Recurrence
from reinforge.models.layers.recurrent import ScanInputs
from reinforge.models.tree import Branch

NO_PARENT = -1


def segments_of(branches: Sequence[Branch]) -> tuple[np.ndarray, np.ndarray]:
    """The lengths and parents of a whole tree's branches, cut wherever another branch leaves."""
    ends = np.cumsum([branch.new for branch in branches])
    before = np.array([b.path[-b.new - 1] if b.new < len(b.path) else -1 for b in branches])
    cuts = np.union1d(ends, before[before >= 0] + 1)
    parents = np.arange(len(cuts)) - 1
    firsts = np.searchsorted(cuts, ends - [branch.new for branch in branches], side="right")
    parents[firsts] = np.where(before < 0, NO_PARENT, np.searchsorted(cuts, before, side="right"))
    return np.diff(cuts, prepend=0), parents


class TreeRecurrence:
    """A `Recur` for segments that lie one after another, each after its parent.

    All segments at one depth are scanned together. Roots start from zeros.
    """

    def __init__(
        self, lengths: np.ndarray, parents: np.ndarray, kernels: Recurrence, device: torch.device
    ) -> None:
        self._lengths, self._parents = lengths, parents
        self._kernels, self._device = kernels, device
        self._tokens = np.split(np.arange(lengths.sum()), np.cumsum(lengths)[:-1])
        depths = np.zeros(len(lengths), dtype=np.int64)
        for segment in np.flatnonzero(parents != NO_PARENT):
            depths[segment] = depths[parents[segment]] + 1
        self._levels = [np.flatnonzero(depths == depth) for depth in range(depths.max() + 1)]
        # For each level below the roots, where its parents are in the level above.
        self._parent_rows = [
            self._tensor(np.searchsorted(above, parents[level]))
            for above, level in zip(self._levels, self._levels[1:], strict=False)
        ]
        order = np.concatenate([self._tokens[s] for s in np.concatenate(self._levels)])
        self._order, self._inverse = self._tensor(order), self._tensor(np.argsort(order))
        self._layouts: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def convolve(self, conv: nn.Conv1d, x: Tensor) -> Tensor:
        weight = conv.weight[:, 0].t().float()  # [taps, channels]
        reach = len(weight) - 1
        if reach not in self._layouts:
            self._layouts[reach] = self._layout(reach)
        layout, places, last = self._layouts[reach]
        history = self._initial(conv, (reach, x.shape[1]))
        if history is None:
            history = x.new_zeros(len(self._levels[0]), reach, x.shape[1])
        inputs = torch.cat([x, history.flatten(0, 1).to(x.dtype)])
        self._finished(conv, [inputs[last]])
        padded = inputs.index_select(0, layout)
        total = padded[reach:] * weight[reach]
        for tap in range(reach):
            total = torch.addcmul(total, padded[tap : tap - reach], weight[tap])
        if conv.bias is not None:
            total = total + conv.bias
        return total.to(x.dtype).index_select(0, places)

    def scan(self, layer: nn.Module, inputs: ScanInputs) -> Tensor:
        _, k, v, _, beta = inputs
        lengths = [self._lengths[level].tolist() for level in self._levels]
        sizes = list(map(sum, lengths))
        qs, ks, vs, decays = (x.index_select(0, self._order).split(sizes) for x in inputs[:4])
        betas = None if beta is None else beta.index_select(0, self._order).split(sizes)
        states = self._initial(layer, (v.shape[1], k.shape[2], v.shape[2]))
        outputs, finals = [], list[Tensor]()
        for depth, operands in enumerate(zip(qs, ks, vs, decays, strict=True)):
            if depth:
                states = finals[-1].index_select(0, self._parent_rows[depth - 1])
            strengths = betas[depth] if betas else None
            output, final = self._kernels.scan(*operands, strengths, states, lengths[depth])
            outputs.append(output)
            finals.append(final)
        self._finished(layer, finals)
        return torch.cat(outputs).index_select(0, self._inverse)

    def _initial(self, name: Hashable, shape: tuple[int, ...]) -> Tensor | None:
        """[roots, *shape]: the states that the roots start from, or None for zeros."""
        return None

    def _finished(self, name: Hashable, states: Sequence[Tensor]) -> None:
        """Hear of the segments' final states, in pieces, in the order of the levels."""

    def _layout(self, reach: int) -> tuple[Tensor, Tensor, Tensor]:
        """Rows of the inputs, with the roots' histories after them, for a plain convolution.

        Gives each segment's rows behind the `reach` that precede it, where the segments' outputs
        then are, and each segment's last `reach` rows.
        """
        count, roots = int(self._lengths.sum()), 0
        rows: list[np.ndarray] = []
        for parent, tokens in zip(self._parents, self._tokens, strict=True):
            if parent == NO_PARENT:
                before, roots = count + reach * roots + np.arange(reach), roots + 1
            else:
                before = rows[parent][-reach:]
            rows.append(np.concatenate([before, tokens]))
        places = np.arange(count) + reach * np.repeat(np.arange(len(rows)), self._lengths)
        last = np.stack([rows[segment][-reach:] for segment in np.concatenate(self._levels)])
        return self._tensor(np.concatenate(rows)), self._tensor(places), self._tensor(last)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device)
