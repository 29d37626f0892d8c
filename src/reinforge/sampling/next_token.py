"""From logits to tokens, on the logits' own device. The host reads many steps' results at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reinforge.core.errors import ReinforgeError
from reinforge.core.records import Sampling

NOT_FINITE = "The model's outputs are not finite. If this follows an update, lower optim.lr."
_BLOCK = 256


class SampledToken(NamedTuple):
    token: int
    logprob: float
    entropy: float
    temperature: float
    support: np.ndarray | None


class TokenSampler:
    """Tokens of rows that are drawn with the same options, step after step.

    With `masked`, logits may be -inf, and the others are kept as the token's support.
    """

    def __init__(self, sampling: Sampling, masked: bool = False) -> None:
        self._sampling, self._masked = sampling, masked
        self._records: list[Tensor] = []
        self._supports: list[Tensor] = []  # [rows, vocabulary / 8], a bit for each id

    def draw(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        """One token per row, by the inverse of the CDF at that row's own uniform number.

        A greedy token's log-probability is that at temperature 1.
        """
        logprobs, factors = self._distribution(logits)
        probs = logprobs.exp()
        is_greedy = self._sampling.temperature == 0
        tokens = logprobs.argmax(-1) if is_greedy else _invert(probs, uniforms)
        self._record(tokens, logprobs, probs, factors)
        return tokens

    def score(self, logits: Tensor, tokens: Sequence[int]) -> None:
        """Record what `draw` would, had it drawn these tokens."""
        logprobs, factors = self._distribution(logits)
        self._record(torch.tensor(tokens, device=logits.device), logprobs, logprobs.exp(), factors)

    def read(self) -> list[list[SampledToken]]:
        """For each row, its steps. It waits for the device once, or twice if there are supports."""
        records = torch.stack(self._records, 2)  # [fields, rows, steps]
        count, steps = records[0].numel(), records.shape[2]
        supports: Sequence[np.ndarray | None] = [None] * count
        if self._supports:
            bits = torch.stack(self._supports, 1).flatten(0, 1)
            records, supports = _with_supports(records, bits)
        tokens, logprobs, entropies, factors = records.cpu().flatten(1).numpy()
        if not np.isfinite(entropies).all():
            raise ReinforgeError(NOT_FINITE)
        temperatures = factors.astype(np.float64) * (self._sampling.temperature or 1.0)
        columns = tokens.astype(np.int64), logprobs, entropies, temperatures
        drawn = list(map(SampledToken, *(column.tolist() for column in columns), supports))
        return [drawn[start : start + steps] for start in range(0, count, steps)]

    def _distribution(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities, and each row's factor on the temperature."""
        sampling, factors = self._sampling, logits.new_ones(len(logits))
        kept = ~logits.isneginf() if self._masked else None
        if sampling.temperature not in (0, 1):
            logits = logits / sampling.temperature
        if sampling.temperature_rule is not None:
            factors = sampling.temperature_rule(torch.special.entr(logits.softmax(-1)).sum(-1))
            logits = logits / factors[:, None]
        if sampling.truncates:
            kept = _support(logits, sampling) & (True if kept is None else kept)
        if kept is not None:
            logits = logits.masked_fill(~kept, -1e9)
            self._supports.append(_bits(kept))
        return logits.log_softmax(-1), factors

    def _record(self, tokens: Tensor, logprobs: Tensor, probs: Tensor, factors: Tensor) -> None:
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        entropies = -probs.mul_(logprobs).sum(-1)
        # float32 holds every id exactly: there are fewer than 2**24.
        self._records.append(torch.stack([tokens.float(), chosen, entropies, factors.float()]))


def draw(logits: Tensor, sampling: Sampling, uniforms: Sequence[float]) -> list[SampledToken]:
    """One step, read at once."""
    draws = TokenSampler(sampling)
    draws.draw(logits, uniforms_on(logits.device, uniforms))
    return [drawn for (drawn,) in draws.read()]


def uniforms_on(device: torch.device, values: Sequence[Any]) -> Tensor:
    """Where `draw` takes them. MPS has no float64, so there the CDF is inverted on the host."""
    place = "cpu" if device.type == "mps" else device
    return torch.tensor(values, dtype=torch.float64, device=place)


def _support(logits: Tensor, sampling: Sampling) -> Tensor:
    """Top-k, then the fewest of those tokens that hold `top_p` of their mass."""
    values, ids = logits.topk(min(sampling.top_k or logits.shape[1], logits.shape[1]))
    probs = values.softmax(-1)
    # NaN is kept, so that it is found.
    keep = ~(probs.cumsum(-1) - probs >= sampling.top_p) | (sampling.top_p == 1)
    return torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids, keep)


def _bits(kept: Tensor) -> Tensor:
    flags = torch.nn.functional.pad(kept, (0, -kept.shape[1] % 8)).view(torch.uint8)
    places = torch.arange(8, dtype=torch.uint8, device=kept.device)
    return (flags.unflatten(1, (-1, 8)) << places).sum(-1, dtype=torch.uint8)


def _with_supports(records: Tensor, bits: Tensor) -> tuple[Tensor, list[np.ndarray]]:
    """The records on the host, and the ids in each row of `bits`. Empty bytes do not cross."""
    places = bits.flatten().nonzero()[:, 0]
    sent = [records.view(torch.int32).flatten().long(), places, bits.flatten()[places].long()]
    arrived, places, filled = torch.cat(sent).cpu().split([len(part) for part in sent])
    which, bit = np.unpackbits(filled.byte().numpy()[:, None], axis=1, bitorder="little").nonzero()
    rows, ids = np.divmod(8 * places.numpy()[which] + bit, 8 * bits.shape[1])
    supports = np.split(ids.astype(np.int32), np.searchsorted(rows, np.arange(1, len(bits))))
    return arrived.int().view(records.dtype).view(records.shape), supports


def _invert(probs: Tensor, uniforms: Tensor) -> Tensor:
    """Choose a block, then a token in it: two short float64 sums in place of one long one."""
    count = probs.shape[1]
    if spare := -count % _BLOCK:
        probs = torch.nn.functional.pad(probs, (0, spare))
    blocks = probs.unflatten(1, (-1, _BLOCK))
    block, within = _locate(blocks.sum(-1), uniforms)
    offset, _ = _locate(blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0], within)
    return (block * _BLOCK + offset).clamp_(max=count - 1)


def _locate(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The cell that each uniform number falls in, and how far into it. Never an empty cell.

    Masses that are not finite give some cell too: the error waits for the host to read.
    """
    sizes = masses.to(uniforms.device).double()
    ends = sizes.cumsum(-1)
    point = uniforms.clamp(0, 1 - 1e-15)[:, None] * ends[:, -1:]
    cell = torch.searchsorted(ends, point, right=True).clamp_(max=ends.shape[1] - 1)
    within = 1 - (ends.gather(1, cell) - point) / sizes.gather(1, cell)
    return cell[:, 0].to(masses.device), within[:, 0]
