"""Decoding from several models in step."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from reinforge.config.settings.objective import MaskSettings
from reinforge.models.networks.network import Network
from reinforge.sampling.decoders.choice import Capacity, make_decoder
from reinforge.sampling.decoders.interface import Decoder
from reinforge.sampling.decoders.prefix import LEAST_STATES


class CombinedDecoder(Decoder):
    """Its logits are a function of theirs. Its count of tokens and its routes are the first's."""

    def __init__(self, decoders: Sequence[Decoder], combine: Callable[..., Tensor]) -> None:
        self._decoders, self._combine = decoders, combine
        self.tokens_computed = 0
        self.runs_ahead = all(decoder.runs_ahead for decoder in decoders)

    def admit(self, key: Hashable, ids: Sequence[int], room: int) -> bool:
        for count, decoder in enumerate(self._decoders):
            if not decoder.admit(key, ids, room):
                for earlier in self._decoders[:count]:
                    earlier.retire(key)
                return False
        return True

    def has_room(self, tokens: int) -> bool:
        return all(decoder.has_room(tokens) for decoder in self._decoders)

    def logits(self, keys: Sequence[Hashable], ahead: int = 0) -> Tensor:
        return self._combined(*(decoder.logits(keys, ahead) for decoder in self._decoders))

    def advance(self, tokens: Tensor) -> Tensor:
        return self._combined(*(decoder.advance(tokens) for decoder in self._decoders))

    def append(self, key: Hashable, tokens: Sequence[int]) -> None:
        for decoder in self._decoders:
            decoder.append(key, tokens)

    def logits_along(self, key: Hashable, count: int) -> Iterator[Tensor]:
        return map(self._combined, *(d.logits_along(key, count) for d in self._decoders))

    def routes(self, key: Hashable) -> np.ndarray | None:
        return self._decoders[0].routes(key)

    def retire(self, key: Hashable) -> None:
        for decoder in self._decoders:
            decoder.retire(key)

    def _combined(self, *logits: Tensor) -> Tensor:
        self.tokens_computed = self._decoders[0].tokens_computed
        return self._combine(*logits)


def weighted_sum(weights: Sequence[float], *logits: Tensor) -> Tensor:
    """With weights 1, s and -s, a large model takes on what training changed in a small one.

    arXiv:2506.15710
    """
    total = torch.zeros_like(logits[0])
    for term, weight in zip(logits, weights, strict=True):
        total.add_(term, alpha=weight)
    return total


@dataclass(frozen=True)
class Masker:
    """Makes a decoder whose logits are -inf outside the tokens that a second model finds likely.

    The two models halve the cache, down to the longest sequence.
    """

    network: Network
    mask: MaskSettings
    longest: int

    def __call__(self, policy: Network, capacity: Capacity) -> Decoder:
        tokens = max(capacity.tokens // 2, min(self.longest, capacity.tokens))
        half = Capacity(tokens, max(capacity.states // 2, LEAST_STATES))
        decoders = [make_decoder(network, half) for network in (policy, self.network)]
        return CombinedDecoder(decoders, self._masked)

    def _masked(self, logits: Tensor, other: Tensor) -> Tensor:
        probs, ids = other.softmax(-1).sort(-1, descending=True)
        outside = (probs.cumsum(-1) - probs >= self.mask.top_p) & (self.mask.top_p < 1)
        outside[:, : self.mask.least] = False
        return logits.masked_fill(outside.scatter(1, ids, outside), -torch.inf)
