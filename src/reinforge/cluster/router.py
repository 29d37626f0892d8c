"""Which sampler gets a request: the one that has its prefix cached, or else the least busy."""

import zlib
from array import array
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


@dataclass
class _Assignment(Generic[T]):
    sampler: T
    requests: int = 0


class Router(Generic[T]):
    """`together` requests for one context stay together. More of them are another group's."""

    def __init__(self, together: int) -> None:
        self._together = together
        # By the length of a context, and then by its checksum.
        self._assignments: dict[int, dict[int, _Assignment[T]]] = defaultdict(dict)

    def choose(self, ids: Sequence[int], loads: Mapping[T, int]) -> T:
        """`loads` has each sampler that can serve, and how many requests it has."""
        if len(loads) == 1:
            return next(iter(loads))
        tokens = array("q", ids)
        length, assigned = self._longest_known(tokens, loads)
        if assigned is None or (length == len(ids) and assigned.requests >= self._together):
            assigned = self.remember(ids, min(loads, key=loads.__getitem__))
        elif length < len(ids):
            assigned = self.remember(ids, assigned.sampler)
        assigned.requests += 1
        return assigned.sampler

    def remember(self, ids: Sequence[int], sampler: T) -> _Assignment[T]:
        self._assignments[len(ids)][zlib.crc32(array("q", ids))] = assigned = _Assignment(sampler)
        return assigned

    def forget(self) -> None:
        """Call this when the samplers have emptied their caches."""
        self._assignments.clear()

    def _longest_known(
        self, tokens: "array[int]", loads: Mapping[T, int]
    ) -> tuple[int, _Assignment[T] | None]:
        found: tuple[int, _Assignment[T] | None] = 0, None
        checksum = start = 0
        for length in sorted(length for length in self._assignments if length <= len(tokens)):
            checksum, start = zlib.crc32(tokens[start:length], checksum), length
            if (assigned := self._assignments[length].get(checksum)) and assigned.sampler in loads:
                found = length, assigned
        return found
