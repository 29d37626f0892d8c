"""The linear recurrence of gated delta nets and of Mamba-2, in plain PyTorch.

Each value head has a float32 state S of [K, V]. For each token:

    S <- exp(log_decay) S
    u  = v if beta is None else beta (v - S^T k)
    S <- S + k u^T
    out = S^T q

q and k are [tokens, key_heads, K], and each of their heads serves consecutive value heads. v is
[tokens, heads, V]; log_decay and beta are [tokens, heads]. Nothing here scales q or k.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_CHUNK = 64  # tokens of a sequence that are computed at once
_ROUND_TOKENS = 1024  # the most in one round, which is one chunk from each sequence of a batch
_SPAN_TOKENS = 2048  # the most in the rounds that the backward pass recomputes together
_NEGLIGIBLE_LOG_DECAY = -30.0  # smaller factors become zero, since denormals are slow on a CPU


class RecurrenceShape(NamedTuple):
    key_heads: int
    heads: int
    key_width: int
    value_width: int
    delta: bool  # whether beta is given


class _Batch(NamedTuple):
    """Sequences that advance together, longest first, so that those still running are a prefix."""

    sequences: list[int]
    chunk: int
    spans: list[list[int]]  # for each round of each span, how many sequences are still running


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    initial: Tensor | None,
    lengths: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """Outputs and final states of sequences that are packed one after another.

    States are [sequences, heads, K, V]; `initial` is None for zeros. The backward pass keeps the
    inputs and the states between spans, and recomputes the rest one span at a time.
    """
    batches = list(_batches(lengths))
    sizes = [sum(span) * batch.chunk for batch in batches for span in batch.spans]
    places = torch.tensor(_places(batches, lengths), device=v.device)
    order = torch.tensor([i for batch in batches for i in batch.sequences], device=v.device)

    def by_span(x: Tensor | None) -> Sequence[Tensor | None]:
        if x is None:
            return [None] * len(sizes)
        # A token of zeros leaves the state as it is.
        return x.new_zeros(sum(sizes), *x.shape[1:]).index_put_((places,), x).split(sizes)

    with torch.autocast(v.device.type, enabled=False):
        inputs = zip(*map(by_span, (q, k, v, log_decay, beta)), strict=True)
        if initial is None:
            shape = (len(lengths), v.shape[1], k.shape[2], v.shape[2])
            states = v.new_zeros((), dtype=torch.float32).expand(shape)
        else:
            states = initial.float().index_select(0, order)
        starts = states.split([len(batch.sequences) for batch in batches])
        outputs, finals = [], []
        for batch, state in zip(batches, starts, strict=True):
            ended: list[Tensor] = []
            for span in batch.spans:
                if span[0] < len(state):
                    state, rest = state.split([span[0], len(state) - span[0]])
                    ended.append(rest)
                out, state = _recomputed(_scan_span, *next(inputs), state, span)
                outputs.append(out)
            finals += [state, *reversed(ended)]
        final = torch.cat(finals).index_select(0, order.argsort())
        return torch.cat(outputs).index_select(0, places), final


def _batches(lengths: Sequence[int]) -> Iterator[_Batch]:
    waiting = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    while waiting:
        longest = lengths[waiting[0]]
        rounds = -(-longest // _CHUNK)
        chunk = -(-longest // rounds)
        # A sequence that would be mostly padding waits for a batch with a shorter chunk.
        sequences = [i for i in waiting[: _ROUND_TOKENS // chunk] if 4 * lengths[i] >= chunk]
        spans: list[list[int]] = [[]]
        for start in range(0, longest, chunk):
            running = sum(lengths[i] > start for i in sequences)
            if (sum(spans[-1]) + running) * chunk > _SPAN_TOKENS:
                spans.append([])
            spans[-1].append(running)
        yield _Batch(sequences, chunk, spans)
        waiting = waiting[len(sequences) :]


def _places(batches: Sequence[_Batch], lengths: Sequence[int]) -> np.ndarray:
    """Where each token goes when chunks are ordered by batch, then round, then sequence."""
    places, start = {}, 0
    for sequences, chunk, spans in batches:
        round_starts = start + chunk * np.cumsum([0, *itertools.chain(*spans)], dtype=np.int64)
        for rank, i in enumerate(sequences):
            rounds, offsets = np.divmod(np.arange(lengths[i]), chunk)
            places[i] = round_starts[rounds] + rank * chunk + offsets
        start = round_starts[-1]
    return np.concatenate([places[i] for i in range(len(lengths))])


def _recomputed(function: Callable[..., tuple[Tensor, Tensor]], *inputs: object) -> tuple:
    if not torch.is_grad_enabled():
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


def _scan_span(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    state: Tensor,
    running: list[int],
) -> tuple[Tensor, Tensor]:
    """The chunked form of Yang et al. 2024 (arXiv:2412.06464), section 3.

    With S the state before a chunk, g_i the decay from there to token i, and D_ij that from j to i:
        u_i   = beta_i (v_i - g_i S^T k_i - sum_{j<i} D_ij (k_i . k_j) u_j), a triangular system
        out_i = g_i S^T q_i + sum_{j<=i} D_ij (q_i . k_j) u_j
    Only the terms in S need a loop.
    """
    dtype, (tokens, heads, _), key_heads = v.dtype, v.shape, k.shape[1]
    chunks, chunk = sum(running), tokens // sum(running)

    def chunked(x: Tensor) -> Tensor:
        """[chunks, key_heads, heads per key head or 1, chunk, width]"""
        x = x.view(chunks, chunk, key_heads, x.shape[1] // key_heads, -1).permute(0, 2, 3, 1, 4)
        return x.float().contiguous()

    def by_round(x: Tensor) -> Sequence[Tensor]:
        return x.flatten(0, 2).split([count * heads for count in running])

    q, k, v, log_decay = map(chunked, (q, k, v, log_decay))
    later = torch.ones(chunk, chunk, dtype=torch.bool, device=v.device).tril(-1)
    # Each D_ij is summed by itself: a difference of running sums would round a weak decay away
    # after a strong one.
    between = _decay(log_decay.where(later, 0).cumsum(-2), later.T)
    from_start = _decay(log_decay.cumsum(-2))
    reads, writes = by_round(q * from_start), by_round(k * between[..., -1, :, None])
    kept = by_round(from_start[..., -1:, :])
    erases = None
    if beta is not None:
        beta = chunked(beta)
        system = (k @ k.mT) * between * beta  # only the part below the diagonal is read
        identity = torch.eye(chunk, dtype=torch.float32, device=v.device)
        mix = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        mix = mix * beta.mT
        v, erases = mix @ v, by_round((mix * from_start.mT) @ k)

    state = state.flatten(0, 1)
    ended, updates, outputs = [], [], []
    for i, u in enumerate(by_round(v)):
        if len(u) < len(state):
            state, rest = state.split([len(u), len(state) - len(u)])
            ended.append(rest)
        if erases is not None:
            u = torch.baddbmm(u, erases[i], state, alpha=-1)
            updates.append(u)
        outputs.append(torch.bmm(reads[i], state))
        state = (state * kept[i]).baddbmm_(writes[i].mT, u)
    u = torch.cat(updates) if updates else v.flatten(0, 2)
    out = torch.cat(outputs).baddbmm_(((q @ k.mT) * between).flatten(0, 2), u)
    out = out.view(chunks, heads, chunk, -1).transpose(1, 2).to(dtype).reshape(tokens, heads, -1)
    return out, torch.cat([state, *reversed(ended)]).unflatten(0, (-1, heads))


def _decay(log_decay: Tensor, hidden: Tensor | None = None) -> Tensor:
    zero = log_decay < _NEGLIGIBLE_LOG_DECAY
    return log_decay.masked_fill(zero if hidden is None else zero | hidden, -torch.inf).exp()


@torch.no_grad()
def step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    states: Tensor,
    slots: Tensor,
) -> Tensor:
    """Outputs for one token of each row, whose state `states[slots[row]]` advances in place.

    Rows that share a slot get meaningless results, and do not affect the others.
    """
    heads = v.shape[1]
    with torch.autocast(v.device.type, enabled=False):
        q, k = (x.float().repeat_interleave(heads // x.shape[1], 1)[:, :, None] for x in (q, k))
        state = states.index_select(0, slots).mul_(log_decay.float().exp()[..., None, None])
        u = v.float()[:, :, None]
        if beta is not None:
            u = (u - k @ state) * beta[..., None, None]
        states.index_copy_(0, slots, state.addcmul_(k.mT, u))
        return (q @ state)[:, :, 0].to(v.dtype)


@dataclass(frozen=True)
class Recurrence:
    """The kernels that serve a model's recurrent layers."""

    scan: Callable[..., tuple[Tensor, Tensor]] = scan
    step: Callable[..., Tensor] = step
