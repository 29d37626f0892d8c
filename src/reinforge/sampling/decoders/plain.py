"""Decoding with the model's own forward and cache, for a model that the fast path does not fit."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reinforge.core import virtual_tokens
from reinforge.models.memory.plan import MAX_ROWS, PREFILL_TOKENS
from reinforge.models.networks.network import Network
from reinforge.models.networks.probe import tolerance
from reinforge.sampling.decoders.interface import Decoder


@dataclass(eq=False)
class _Row:
    ids: list[int]
    size: int  # the most that there will be
    computed: int = 0
    logits: Tensor | None = None
    retired: bool = False


class _Batch:
    """Rows that began together, padded on the left, and so stay in step in one cache."""

    def __init__(self, network: Network, rows: list[_Row]) -> None:
        self._network, self._rows = network, rows
        self._cache: Any = None
        self._width = 0  # of the cache, which keeps its padding when the longest row leaves
        self._attends = any("Attention" in type(m).__name__ for m in network.body.modules())
        self._is_padded = len({len(row.ids) for row in rows}) > 1

    def advance(self) -> int:
        """Give each row its next logits. Returns the number of tokens computed."""
        live = [index for index, row in enumerate(self._rows) if not row.retired]
        if len(live) < len(self._rows) and self._cache is not None:
            self._cache.reorder_cache(self._network.tensor(live))
        rows = self._rows = [self._rows[index] for index in live]
        sequences = [tuple(row.ids) for row in rows]
        if is_first := self._cache is None:  # a model without a cache sees it all each time
            places = {ids: place for place, ids in enumerate(dict.fromkeys(sequences))}
            spread, sequences = self._network.tensor([places[s] for s in sequences]), list(places)
        ids, options = self._inputs(sequences)
        _, logits, self._cache = self._network.plain(ids, use_cache=True, **options)
        if is_first and len(sequences) < len(rows):
            logits = logits[spread]
            if self._cache is not None:
                self._cache.reorder_cache(spread)
        for row, last in zip(rows, logits[:, -1], strict=True):
            row.logits, row.computed = last, len(row.ids)
        return ids.size

    def _inputs(self, sequences: list[tuple[int, ...]]) -> tuple[np.ndarray, dict[str, Any]]:
        lengths = np.array([len(ids) for ids in sequences])
        width = self._width = int(lengths.max()) if self._cache is None else self._width + 1
        options: dict[str, Any] = {}
        if self._cache is None:
            table = np.stack([np.pad(ids, (width - len(ids), 0)) for ids in sequences])
        else:
            table, options["cache"] = np.array([ids[-1:] for ids in sequences]), self._cache
        # A purely recurrent model has left its padding behind, and takes no mask for the past.
        if self._is_padded and (self._cache is None or self._attends):
            positions = np.arange(width) - (width - lengths)[:, None]
            options["attention_mask"] = self._network.tensor(positions >= 0)
            options["position_ids"] = self._network.tensor(positions.clip(0)[:, -table.shape[1] :])
        return table, options


def _prefills(rows: list[_Row]) -> Iterator[list[_Row]]:
    """Rows of like lengths together, with as many distinct prompts as one prefill holds."""
    by_prompt = defaultdict(list)
    for row in sorted(rows, key=lambda row: -len(row.ids)):
        by_prompt[tuple(row.ids)].append(row)
    left = list(by_prompt.values())
    while left:
        count = max(PREFILL_TOKENS // len(left[0][0].ids), 1)
        yield [row for equal in left[:count] for row in equal]
        left = left[count:]


class PlainDecoder(Decoder):
    """Rows that join together form a batch, in which equal prompts are computed once."""

    def __init__(self, network: Network, capacity: int) -> None:
        self.tokens_computed = 0
        self._network, self._capacity = network, capacity
        self._rows: dict[Hashable, _Row] = {}
        self._batches: dict[_Row, _Batch] = {}  # so a batch's cache goes with its last row

    def admit(self, key: Hashable, ids: Sequence[int], room: int) -> bool:
        sizes = [len(ids) + room, *(row.size for row in self._rows.values())]
        if len(sizes) * max(sizes) > self._capacity:  # with padding
            return False
        self._rows[key] = _Row(list(ids), sizes[0])
        return True

    def append(self, key: Hashable, tokens: Sequence[int]) -> None:
        self._rows[key].ids += tokens

    def logits(self, keys: Sequence[Hashable], ahead: int = 0) -> Tensor:
        joining = defaultdict(list)
        for row in (row for row in self._rows.values() if row not in self._batches):
            joining[self._batch_key(row)].append(row)
        for rows in (part for alike in joining.values() for part in _prefills(alike)):
            self._batches |= dict.fromkeys(rows, _Batch(self._network, rows))
        behind = (batch for row, batch in self._batches.items() if row.computed < len(row.ids))
        self.tokens_computed += sum(batch.advance() for batch in dict.fromkeys(behind))
        return torch.stack([x for key in keys if (x := self._rows[key].logits) is not None])

    def logits_along(self, key: Hashable, count: int) -> Iterator[Tensor]:
        ids = self._rows[key].ids
        self.tokens_computed += len(ids)
        hidden = self._network.plain(np.array([ids]))[0][0, -count:]
        return map(self._network.head, hidden.split(MAX_ROWS))

    def retire(self, key: Hashable) -> None:
        row = self._rows.pop(key)
        row.retired = True
        self._batches.pop(row, None)

    def _batch_key(self, row: _Row) -> Hashable:
        if not self._batches_are_exact:
            return row
        return tuple(row.ids) if max(row.ids) >= virtual_tokens.FIRST else None

    @cached_property
    def _batches_are_exact(self) -> bool:
        """Whether the model takes padding, and lets its cache's rows be copied and dropped."""
        network = self._network
        if not network.batches:
            return False
        long, _, short = (ids.tolist() for ids in Network.probe_sequences(network))
        rows = [_Row(list(ids), 0) for ids in (long, short, short, long[:-2])]
        try:
            batch = _Batch(network, rows)
            batch.advance()
            rows[0].retired = True
            for row, token in zip(rows, long, strict=False):
                row.ids.append(token)
            batch.advance()
            found = torch.stack([row.logits for row in rows[1:] if row.logits is not None])
        except torch.OutOfMemoryError:
            raise
        except Exception:  # whatever an unknown architecture makes of our arguments
            return False
        expected = torch.cat([network.plain(np.array([row.ids]))[1][0] for row in rows[1:]])
        found, expected = found.log_softmax(-1), expected.log_softmax(-1)
        return bool((found - expected).abs().mean() <= tolerance(network) * expected.std() + 1e-6)
