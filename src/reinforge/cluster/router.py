"""Which sampler gets a request: the one that has its prefix cached, or else the least busy."""

import zlib
from array import array
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


@dataclass
class _Home(Generic[T]):
    sampler: T
    requests: int = 0


class Router(Generic[T]):
    """`together` requests for one context stay together. More of them are another group's."""

    def __init__(self, together: int) -> None:
        self._together = together
        self._homes: dict[int, dict[int, _Home[T]]] = defaultdict(dict)  # by length, then checksum

    def choose(self, ids: Sequence[int], loads: Mapping[T, int]) -> T:
        """`loads` has each sampler that can serve, and how many requests it has."""
        if len(loads) == 1:
            return next(iter(loads))
        tokens = array("q", ids)
        length, home = self._longest_known(tokens, loads)
        if home is None or (length == len(ids) and home.requests >= self._together):
            home = self.remember(ids, min(loads, key=loads.__getitem__))
        elif length < len(ids):
            home = self.remember(ids, home.sampler)
        home.requests += 1
        return home.sampler

    def remember(self, ids: Sequence[int], sampler: T) -> _Home[T]:
        self._homes[len(ids)][zlib.crc32(array("q", ids))] = home = _Home(sampler)
        return home

    def forget(self) -> None:
        """The caches have been emptied."""
        self._homes.clear()

    def _longest_known(
        self, tokens: "array[int]", loads: Mapping[T, int]
    ) -> tuple[int, _Home[T] | None]:
        found: tuple[int, _Home[T] | None] = 0, None
        checksum = start = 0
        for length in sorted(length for length in self._homes if length <= len(tokens)):
            checksum, start = zlib.crc32(tokens[start:length], checksum), length
            if (home := self._homes[length].get(checksum)) and home.sampler in loads:
                found = length, home
        return found
