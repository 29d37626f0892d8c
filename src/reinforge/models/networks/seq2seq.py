"""An encoder-decoder model. A sequence is the encoder's input, `DECODER`, and the decoder's.

Each distinct input is encoded once, and the decoder's layers make its keys and values once: the
replies to it attend to them together.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from reinforge.core.errors import UserError
from reinforge.core.protocols import Attention
from reinforge.core.virtual_tokens import DECODER, for_encoder
from reinforge.models.attention.interface import MASKED
from reinforge.models.attention.statistics import SOURCES
from reinforge.models.devices import Hardware
from reinforge.models.networks.network import Network, Outputs, PlainOutputs, Routes, Sequences

NAME = "reinforge_seq2seq"
Ids = tuple[int, ...]

# transformers says this of every FLAN-T5, whose config already holds what it advises.
logging.getLogger("transformers.modeling_utils").addFilter(
    lambda record: "to tie shared.weight to lm_head.weight" not in record.getMessage()
)


@dataclass(frozen=True)
class Encoded:
    states: Tensor  # [inputs, tokens, width]
    mask: Tensor  # [inputs, tokens]: false in the padding

    @staticmethod
    def of(states: Sequence[Tensor]) -> "Encoded":
        padded = nn.utils.rnn.pad_sequence(list(states), batch_first=True)
        lengths = torch.tensor([len(x) for x in states], device=padded.device)
        positions = torch.arange(padded.shape[1], device=padded.device)
        return Encoded(padded, positions < lengths[:, None])


class Seq2SeqNetwork(Network):
    attention_name = NAME

    def __init__(self, model: Any, wrapper: Any, hardware: Hardware, vocabulary: int) -> None:
        super().__init__(model, wrapper, hardware, vocabulary)
        self.batches = False  # on the plain path

    def split(self, sequence: Sequence[int] | np.ndarray) -> tuple[Ids, Ids]:
        """The encoder's tokens, and the decoder's."""
        ids = np.asarray(sequence).tolist()
        if DECODER not in ids:
            raise UserError(
                "An encoder-decoder model needs a prompt for its encoder, and this text has none. "
                "Give the data as prompts and replies."
            )
        end = ids.index(DECODER)
        return tuple(ids[1:end]), (self._start, *ids[end + 1 :])

    def encode(self, inputs: Sequence[Ids]) -> list[Tensor]:
        """[tokens, width] for each."""
        padded = Encoded.of([self.tensor(ids) for ids in inputs])
        with self.hardware.autocast():
            states = self.model.get_encoder()(input_ids=padded.states, attention_mask=padded.mask)
        return [row[: len(ids)] for row, ids in zip(states[0], inputs, strict=True)]

    def decode(
        self, ids: Tensor, encoded: Encoded, input_of: np.ndarray, **options: Any
    ) -> tuple[Tensor, Any]:
        """[rows, tokens, width], and any cache. `input_of` rises, and leaves no input out."""
        counts = np.bincount(input_of)
        firsts = np.cumsum(counts) - counts
        grid = firsts[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
        cell_of = input_of * counts.max() + np.arange(len(input_of)) - firsts[input_of]
        with self.hardware.autocast():
            output = self.model.get_decoder()(
                input_ids=ids,
                encoder_hidden_states=encoded.states,
                encoder_attention_mask=encoded.mask,
                reinforge_rows=(self.tensor(grid), self.tensor(cell_of)),
                **{"use_cache": False} | options,
            )
        scaled = getattr(self._config, "scale_decoder_outputs", False)
        return output[0] * (self._config.hidden_size**-0.5 if scaled else 1), output.get("cache")

    def head(self, hidden: Tensor) -> Tensor:
        bias = getattr(self.model, "final_logits_bias", None)
        return super().head(hidden) if bias is None else super().head(hidden) + self._known(bias)

    def plain(self, ids: np.ndarray, all_logits: bool = False, **options: Any) -> PlainOutputs:
        """One row, with no cache. The encoder's tokens get the outputs of the decoder's first."""
        source, target = self.split(ids[0])
        decoder = self.tensor(target)[None]
        hidden, logits, _ = super().plain(np.array([source]), all_logits, decoder_input_ids=decoder)
        path = self.tensor(_path(ids.shape[1], len(target)))
        return hidden[:, path], logits[:, path] if all_logits else logits, None

    def probe_sequences(self) -> list[np.ndarray]:
        ids = np.random.default_rng(0).integers(self.vocabulary, size=20).tolist()
        first, second = for_encoder(ids[:6]), for_encoder(ids[6:9])
        replies = (first, ids[9:13]), (first, ids[13:15]), (second, ids[15:])
        return [np.array([*prompt, *reply]) for prompt, reply in replies]

    def _shared(self, sequences: Sequences, with_stats: bool, routes: Routes | None) -> Outputs:
        pairs = [self.split(sequence) for sequence in sequences]
        rows = {pair: row for row, pair in enumerate(sorted(set(pairs)))}
        inputs = {ids: index for index, ids in enumerate(dict.fromkeys(ids for ids, _ in rows))}
        input_of = np.array([inputs[ids] for ids, _ in rows])
        encoded = Encoded.of(self.encode(list(inputs)))
        # The decoder is causal, so padding on the right needs no mask.
        targets = Encoded.of([self.tensor(target) for _, target in rows]).states
        stats = _AttentionStats(encoded.mask, self.tensor(input_of)) if with_stats else None
        hidden, _ = self.decode(targets, encoded, input_of, reinforge_stats=stats)
        paths = [
            rows[pair] * targets.shape[1] + _path(len(sequence), len(pair[1]))
            for pair, sequence in zip(pairs, sequences, strict=True)
        ]
        return Outputs(hidden.flatten(0, 1), None, stats.summary() if stats else None, paths)

    @property
    def _start(self) -> int:
        start = getattr(self.model.config, "decoder_start_token_id", None)
        return self.model.generation_config.decoder_start_token_id if start is None else start


def _path(length: int, decoded: int) -> np.ndarray:
    return np.arange(decoded - length, decoded).clip(min=0)


class _AttentionStats:
    """Where the decoder looked: at the input, which lies before its start, and at itself."""

    def __init__(self, mask: Tensor, input_of: Tensor) -> None:
        self._mask, self._input_of = mask[input_of], input_of
        self._layers: set[nn.Module] = set()
        self._maps: dict[bool, Tensor] = {}
        self._entropy = torch.zeros((), device=mask.device)

    @torch.no_grad()
    def __call__(self, layer: Any, q: Tensor, k: Tensor, options: dict[str, Any]) -> None:
        if layer in self._layers:  # a recomputed layer comes here twice
            return
        self._layers.add(layer)
        visible = self._mask[:, None, None]
        if layer.is_causal:
            visible = q.new_ones(q.shape[2], q.shape[2], dtype=torch.bool).tril()
        keys = k if layer.is_causal else k[self._input_of]
        keys = keys.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
        scores = (q @ keys.mT).float() * (options.get("scaling") or q.shape[-1] ** -0.5)
        if (bias := options.get("position_bias")) is not None:
            scores = scores + bias
        heads = scores.masked_fill(~visible, MASKED).softmax(-1)
        self._maps[layer.is_causal] = self._maps.get(layer.is_causal, 0) + heads.mean(1)
        self._entropy = self._entropy + torch.special.entr(heads).sum(-1).mean(1)

    def summary(self) -> Attention:
        total = torch.cat([self._maps[False], self._maps[True]], -1) / len(self._layers)
        top, columns = total.topk(min(SOURCES, total.shape[-1]))
        width, lengths = self._mask.shape[1], self._mask.sum(1)[:, None, None]
        positions = columns - torch.where(columns < width, lengths, width)
        queries = torch.arange(total.shape[1], device=total.device)[:, None]
        padding = (0, SOURCES - top.shape[-1])
        weights = nn.functional.pad(top, padding).flatten(0, 1)
        back = nn.functional.pad((queries + 1 - positions).clamp(min=1), padding, value=1)
        return Attention(self._entropy.flatten() / len(self._layers), weights, back.flatten(0, 1))


def _attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    reinforge_rows: tuple[Tensor, Tensor] | None = None,
    reinforge_stats: _AttentionStats | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if reinforge_stats:
        reinforge_stats(layer, query, key, options)
    if reinforge_rows is None or len(key) == len(query):
        return sdpa_attention_forward(layer, query, key, value, attention_mask, **options)
    # The replies to an input become one long row of queries. [inputs, heads, rows x tokens, width]
    grid, cell_of = reinforge_rows
    together = query[grid].transpose(1, 2).flatten(2, 3)
    mask = None if attention_mask is None else attention_mask[:, :, :1]
    options |= {"position_bias": None, "is_causal": False}
    output, _ = sdpa_attention_forward(layer, together, key, value, mask, **options)
    return output.unflatten(1, (grid.shape[1], -1)).flatten(0, 1)[cell_of], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
