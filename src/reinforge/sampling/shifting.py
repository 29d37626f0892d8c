"""Decoding from a weighted sum of several models' logits."""

from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from reinforge.sampling.decoders import Decoder


class ShiftedDecoder:
    """A `Decoder`. With weights 1, s and -s, a large model takes on what training changed in a
    small one. arXiv:2506.15710
    """

    def __init__(self, decoders: Sequence[Decoder], weights: Sequence[float]) -> None:
        self._decoders, self._weights = decoders, weights
        self.tokens_computed = 0  # by the first model

    def admit(self, key: Hashable, ids: Sequence[int], room: int) -> bool:
        for count, decoder in enumerate(self._decoders):
            if not decoder.admit(key, ids, room):
                for earlier in self._decoders[:count]:
                    earlier.retire(key)
                return False
        return True

    def logits(self, keys: Sequence[Hashable]) -> Tensor:
        return self._sum([decoder.logits(keys) for decoder in self._decoders])

    def logits_along(self, key: Hashable, count: int) -> Iterator[Tensor]:
        pieces = (decoder.logits_along(key, count) for decoder in self._decoders)
        return map(self._sum, zip(*pieces, strict=True))

    def append(self, key: Hashable, token: int) -> None:
        for decoder in self._decoders:
            decoder.append(key, token)

    def retire(self, key: Hashable) -> None:
        for decoder in self._decoders:
            decoder.retire(key)

    def _sum(self, logits: Sequence[Tensor]) -> Tensor:
        self.tokens_computed = self._decoders[0].tokens_computed
        total = torch.zeros_like(logits[0])
        for own, weight in zip(logits, self._weights, strict=True):
            total.add_(own, alpha=weight)
        return total
