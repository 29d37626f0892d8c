"""Which keys each query of a prefix tree sees, in space that is linear in tokens or in blocks.

With the branches sorted by their paths, those that pass through a key have consecutive ranks. So a
query sees a key if its branch's rank is in the key's range, and the key's position in the query's.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

LARGEST_BLOCK = 128  # tables are padded to a multiple of this


class Schedule(NamedTuple):
    """A program holds one block of one side, and visits the blocks of the other that it meets."""

    # [programs, 4], the longest first: its block, and where in `visits` its wholly visible blocks
    # start, its partly visible ones start, and those end.
    programs: Tensor
    visits: Tensor


class TreeMask:
    def __init__(self, queries: np.ndarray, keys: np.ndarray, device: torch.device) -> None:
        """`queries` is [3, count]: rank, first and last position seen. `keys` is [3, count]:
        position, first and last rank.
        """
        self._queries, self._keys, self._device = queries, keys, device
        self.queries, self.keys = (self._tensor(_padded(table)) for table in (queries, keys))
        self._schedules: dict[tuple[int, int, bool], Schedule] = {}

    def schedule(self, held: int, visited: int, holds_keys: bool = False) -> Schedule:
        """For programs that hold `held` queries, or keys, and visit `visited` at a time."""
        if (kind := (held, visited, holds_keys)) not in self._schedules:
            if holds_keys:
                some, whole = (x.T for x in self.blocks(visited, held))
            else:
                some, whole = self.blocks(held, visited)
            kinds = np.stack([whole, some & ~whole], 1)
            counts = kinds.sum(2)
            ends = counts.sum(1).cumsum()
            starts = ends - counts.sum(1)
            programs = np.stack([np.arange(len(ends)), starts, starts + counts[:, 0], ends], 1)
            programs = programs[np.argsort(starts - ends, kind="stable")]
            visits = np.nonzero(kinds)[2]
            self._schedules[kind] = Schedule(self._tensor(programs), self._tensor(visits))
        return self._schedules[kind]

    def blocks(self, queries: int, keys: int) -> tuple[np.ndarray, np.ndarray]:
        """[query blocks, key blocks]: whether some pair may be visible, and whether all are."""
        # A run is the queries of one block that are on one branch.
        ranks = self._queries[0]
        is_first = np.arange(len(ranks)) % queries == 0
        runs = np.flatnonzero(is_first | (np.diff(ranks, prepend=-1) != 0))
        (rank, first_min, last_min), (_, first_max, last_max) = (
            extreme.reduceat(self._queries, runs, axis=1)[..., None]
            for extreme in (np.minimum, np.maximum)
        )
        count = self._keys.shape[1]
        (position_min, from_min, to_min), (position_max, from_max, to_max) = (
            extreme.reduceat(self._keys, np.arange(0, count, keys), axis=1)
            for extreme in (np.minimum, np.maximum)
        )
        some = (from_min <= rank) & (rank <= to_max)
        some &= (first_min <= position_max) & (position_min <= last_max)
        whole = (from_max <= rank) & (rank <= to_min)
        whole &= (first_max <= position_min) & (position_max <= last_min)
        whole[:, count // keys :] = False  # that block ends in padding
        blocks = np.flatnonzero(is_first[runs])
        return np.logical_or.reduceat(some, blocks), np.logical_and.reduceat(whole, blocks)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array, np.int32)).to(self._device)


def _padded(table: np.ndarray) -> np.ndarray:
    """With ranges that hold nothing."""
    padding = np.tile([[0], [1], [0]], -table.shape[1] % LARGEST_BLOCK)
    return np.concatenate([table, padding], 1)
