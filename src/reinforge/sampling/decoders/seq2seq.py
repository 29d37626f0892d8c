"""The next token's logits from an encoder-decoder model."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reinforge.models.memory.plan import MAX_ROWS, PREFILL_TOKENS
from reinforge.models.networks.seq2seq import Encoded, Ids, Seq2SeqNetwork
from reinforge.sampling.decoders.interface import Decoder

_WAVES = 4  # of admissions at once: rows that trickle in would each cost a pass of their own


@dataclass(eq=False)
class _Row:
    source: Ids
    target: list[int]  # the decoder's tokens
    size: int  # the most that there will be
    computed: int = 0
    batch: "_Batch | None" = None
    hidden: Tensor | None = None
    retired: bool = False

    @property
    def pending(self) -> list[int]:
        return self.target[self.computed :]


@dataclass(eq=False)
class _Batch:
    """Rows that began together at the same length, and so stay in step in the model's own cache."""

    wave: int
    rows: list[_Row]  # by their input
    encoded: Encoded
    input_of: np.ndarray
    cache: Any = None


class Seq2SeqDecoder(Decoder):
    """Encodes each distinct input once, and holds its keys and values once for all its replies."""

    def __init__(self, network: Seq2SeqNetwork, capacity: int) -> None:
        self.tokens_computed = 0
        self._network, self._capacity = network, capacity
        self._rows: dict[Hashable, _Row] = {}
        self._states: OrderedDict[Ids, Tensor] = OrderedDict()  # the encoder's, the latest last
        self._wave = 0

    def admit(self, key: Hashable, ids: Sequence[int], room: int) -> bool:
        source, target = self._network.split(ids)
        rows = [*self._rows.values(), row := _Row(source, list(target), len(target) + room)]
        held = sum(r.size for r in rows) + sum(map(len, {r.source for r in rows}))
        if held > self._capacity or len({r.batch.wave for r in rows if r.batch}) >= _WAVES:
            return False
        self._rows[key] = row
        return True

    def append(self, key: Hashable, tokens: Sequence[int]) -> None:
        self._rows[key].target += tokens

    def logits(self, keys: Sequence[Hashable], ahead: int = 0) -> Tensor:
        self._form_batches()
        for batch in dict.fromkeys(r.batch for r in self._rows.values() if r.pending):
            assert batch is not None
            self._advance(batch)
        hidden = [state for key in keys if (state := self._rows[key].hidden) is not None]
        return self._network.head(torch.stack(hidden))

    def logits_along(self, key: Hashable, count: int) -> Iterator[Tensor]:
        network, row = self._network, self._rows[key]
        encoded = Encoded.of([*self._encode([row.source]).values()])
        hidden, _ = network.decode(network.tensor(row.target)[None], encoded, np.array([0]))
        self.tokens_computed += len(row.target)
        yield from map(network.head, hidden[0, -count:].split(MAX_ROWS))

    def retire(self, key: Hashable) -> None:
        row = self._rows.pop(key)
        row.retired, row.batch = True, None  # so that a batch's cache goes with its last row

    def _form_batches(self) -> None:
        new = sorted((r for r in self._rows.values() if not r.batch), key=lambda r: r.source)
        if not new:
            return
        self._wave += 1
        states = self._encode([*dict.fromkeys(row.source for row in new)])
        for length in sorted({len(row.pending) for row in new}):
            rows = [row for row in new if len(row.pending) == length]
            inputs = {ids: i for i, ids in enumerate(dict.fromkeys(row.source for row in rows))}
            encoded = Encoded.of([states[ids] for ids in inputs])
            batch = _Batch(self._wave, rows, encoded, np.array([inputs[r.source] for r in rows]))
            for row in rows:
                row.batch = batch

    def _encode(self, inputs: list[Ids]) -> dict[Ids, Tensor]:
        new = sorted((ids for ids in inputs if ids not in self._states), key=len, reverse=True)
        while new:  # like lengths go together, so that there is little padding
            count = max(PREFILL_TOKENS // len(new[0]), 1)
            chunk, new = new[:count], new[count:]
            self._states.update(zip(chunk, self._network.encode(chunk), strict=True))
            self.tokens_computed += sum(map(len, chunk))
        for ids in inputs:
            self._states.move_to_end(ids)
        states = {ids: self._states[ids] for ids in inputs}
        while sum(map(len, self._states)) > self._capacity:
            self._states.popitem(last=False)
        return states

    def _advance(self, batch: _Batch) -> None:
        network = self._network
        live = np.flatnonzero([not row.retired for row in batch.rows])
        if len(live) < len(batch.rows):
            batch.rows = [batch.rows[index] for index in live]
            batch.cache.self_attention_cache.batch_select_indices(network.tensor(live))
            inputs, batch.input_of = np.unique(batch.input_of[live], return_inverse=True)
            if len(inputs) < len(batch.encoded.mask):
                kept = network.tensor(inputs)
                batch.cache.cross_attention_cache.batch_select_indices(kept)
                batch.encoded = Encoded(batch.encoded.states[kept], batch.encoded.mask[kept])
        ids = network.tensor(np.array([row.pending for row in batch.rows]))
        cached = {"use_cache": True, "cache": batch.cache}
        hidden, batch.cache = network.decode(ids, batch.encoded, batch.input_of, **cached)
        for row, state in zip(batch.rows, hidden[:, -1], strict=True):
            row.hidden, row.computed = state, len(row.target)
        self.tokens_computed += ids.numel()
