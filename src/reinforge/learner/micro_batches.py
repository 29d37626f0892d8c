"""Cutting work into micro-batches, each a prefix tree under a token budget."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from reinforge.core.records import Segment
from reinforge.models.tree import shared_length, sort_key

T = TypeVar("T")
TurnsOf = Callable[[T], Iterable[Segment]]


class Budget(NamedTuple):
    """The tokens of a micro-batch."""

    tokens: int
    shared: bool = True  # a prefix counts once; else each sequence counts as much as the longest


def inputs_of(turn: Segment) -> np.ndarray:
    """The ids that the model reads to predict a turn. Its last token is only ever a target."""
    return np.array(turn.path_ids[:-1], dtype=np.int64)


class _TokenCount:
    """The distinct tokens of a growing set of sequences."""

    def __init__(self, sequences: Iterable[np.ndarray] = ()) -> None:
        self.tokens = self.longest = 0
        self._sorted: list[tuple[bytes, np.ndarray]] = []
        self.add(sequences)

    def add(self, sequences: Iterable[np.ndarray]) -> None:
        for sequence in sequences:
            key = sort_key(sequence)
            index = bisect.bisect(self._sorted, key, key=lambda entry: entry[0])
            neighbours = self._sorted[max(index - 1, 0) : index + 1]
            shared = max((shared_length(sequence, other) for _, other in neighbours), default=0)
            self.tokens += len(sequence) - shared
            self.longest = max(self.longest, len(sequence))
            self._sorted.insert(index, (key, sequence))

    def fits(self, budget: Budget) -> bool:
        """A sequence is never split, so one always fits."""
        tokens = self.tokens if budget.shared else len(self._sorted) * self.longest
        return tokens <= max(budget.tokens, self.longest)


def fit_together(turns: Sequence[Segment], budget: Budget) -> bool:
    return len(turns) == 1 or _TokenCount(map(inputs_of, turns)).fits(budget)


def pack(items: Sequence[T], turns_of: TurnsOf[T], budget: Budget) -> list[list[T]]:
    """Micro-batches of whole items, with those that share prefixes side by side.

    An item above the budget gets a micro-batch to itself. Items with one prompt are parted only
    if they cannot fit together, since each micro-batch computes the prompt again.
    """
    turns = [list(turns_of(item)) for item in items]
    sequences = [[inputs_of(turn) for turn in of_item] for of_item in turns]

    def fits(indices: Iterable[int]) -> bool:
        return _TokenCount(s for index in indices for s in sequences[index]).fits(budget)

    pieces: list[list[int]] = []
    for run in _by_prompt(turns, sequences):
        full = _filled([[index] for index in run], sequences, budget)
        even = [part.tolist() for part in np.array_split(run, len(full))]  # a lower peak
        pieces += even if even == full or all(map(fits, even)) else full
    return [[items[index] for index in batch] for batch in _filled(pieces, sequences, budget)]


def divide(items: Sequence[T], turns_of: TurnsOf[T], count: int) -> list[list[T]]:
    """So many shares of whole items, with about the same number of distinct tokens.

    Items with one prompt stay together, unless they would be more than one and a half shares.
    """
    turns = [list(turns_of(item)) for item in items]
    sequences = [[inputs_of(turn) for turn in of_item] for of_item in turns]

    def tokens(indices: Iterable[int]) -> int:
        return _TokenCount(s for index in indices for s in sequences[index]).tokens

    runs = [(tokens(run), run) for run in _by_prompt(turns, sequences)]
    fair = max(sum(size for size, _ in runs), 1) / count
    pieces: list[tuple[int, list[int]]] = []
    for size, run in runs:
        parts = [part.tolist() for part in np.array_split(run, max(round(size / fair), 1))]
        pieces += [(tokens(part), part) for part in parts] if parts[1:] else [(size, run)]
    shares, loads = [list[T]() for _ in range(count)], [0] * count
    for size, piece in sorted(pieces, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest] += [items[index] for index in piece]
        loads[lightest] += size
    return shares


def _by_prompt(turns: list[list[Segment]], sequences: list[list[np.ndarray]]) -> list[list[int]]:
    """The items' indices, in the order of their ids, in runs that have one prompt."""
    order = sorted(range(len(turns)), key=lambda i: min(map(sort_key, sequences[i]), default=b""))
    runs = itertools.groupby(order, lambda i: turns[i] and turns[i][0].path[0].ids)
    return [list(run) for _, run in runs]


def _filled(
    pieces: list[list[int]], sequences: list[list[np.ndarray]], budget: Budget
) -> list[list[int]]:
    """Whole pieces in order, as many to a batch as fit."""
    batches: list[list[int]] = []
    count = _TokenCount()
    for piece in pieces:
        added = [sequence for index in piece for sequence in sequences[index]]
        count.add(added)
        if not batches or not count.fits(budget):
            batches.append([])
            count = _TokenCount(added)
        batches[-1] += piece
    return batches
