"""Flash attention under a `TreeMask`, with its gradients. It needs Triton.

Blocks that are not visible are never visited, and wholly visible ones are not masked. No length is
compiled in, so the kernels that were tried at load are the very ones that serve every batch. That
is why this is not flex attention, which compiles again as shapes change, and whose backward pass
cannot be tested without a GPU. Nothing is added atomically, so results repeat.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from reinforge.kernels.attention.blocks import (
    LOG2_E,
    LOWEST,
    Limits,
    accumulate,
    limits_of,
    load_rows,
    padded,
    scores_of,
    stages_for,
    store_rows,
)
from reinforge.kernels.attention.masks import TreeMask

_COUNTS = ["query_count", "key_count"]


def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: TreeMask,
    *,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """q is [queries, heads, width], and k and v are [keys, key heads, width]."""
    sinks = None if sinks is None else sinks.float().contiguous()
    launcher = _Launcher(mask, float(scale), softcap, limits_of(q.device))
    return _Attention.apply(q.contiguous(), k.contiguous(), v.contiguous(), sinks, launcher)


class _Blocks(NamedTuple):
    held: int
    visited: int
    warps: int
    depth: int  # how many visited blocks are loaded ahead


# The best first.
_BLOCKS = [(128, 64, 8, 2), (128, 32, 8, 2), (64, 64, 4, 2), (64, 32, 4, 2), (64, 32, 8, 2)]
_BLOCKS += [(32, 32, 8, 2), (32, 32, 8, 1), (32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 0)]


class _Launcher(NamedTuple):
    mask: TreeMask
    scale: float
    softcap: float | None
    limits: Limits

    def __call__(self, kernel: Any, q: Tensor, k: Tensor, v: Tensor, *more: Tensor | None) -> None:
        key_padded, value_padded = padded(k.shape[2]), padded(v.shape[2])
        blocks = self._blocks(kernel, q.dtype, key_padded, value_padded)
        schedule = self.mask.schedule(blocks.held, blocks.visited, kernel is _key_gradients)
        with torch.cuda.device_of(q):
            kernel[q.shape[1], len(schedule.programs)](
                q, k, v, *more, *schedule, self.mask.queries, self.mask.keys,
                self.mask.queries.shape[1], self.mask.keys.shape[1], len(q), len(k), self.scale,
                SOFTCAP=self.softcap, HEADS=q.shape[1], KEY_HEADS=k.shape[1],
                KEY_WIDTH=k.shape[2], KEY_PADDED=key_padded,
                VALUE_WIDTH=v.shape[2], VALUE_PADDED=value_padded,
                HELD=blocks.held, VISITED=blocks.visited,
                num_warps=blocks.warps, num_stages=stages_for(blocks.depth),
            )  # fmt: skip

    def _blocks(self, kernel: Any, dtype: torch.dtype, key: int, value: int) -> _Blocks:
        """The first whose operands fit shared memory, and whose sums fit half of the registers."""
        held = key if kernel is _outputs else key + value
        summed = {_outputs: value, _query_gradients: key, _key_gradients: key + value}[kernel]
        choices = _BLOCKS if self.limits.capability >= 80 else _BLOCKS[-1:]
        spare = self.limits.capability // 10 in (9, 10, 11)  # their products are asynchronous
        for blocks in map(_Blocks._make, choices):
            entries = blocks.held * (held + blocks.visited)
            entries += max(1, blocks.depth + spare) * blocks.visited * (key + value)
            fits = entries * dtype.itemsize + 2048 <= self.limits.shared_memory
            if fits and blocks.held * summed <= 128 * 32 * blocks.warps:
                break
        return blocks


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, launch: _Launcher
    ) -> Tensor:
        output = q.new_empty(*q.shape[:2], v.shape[2])
        normalisers = q.new_zeros(q.shape[1], launch.mask.queries.shape[1], dtype=torch.float32)
        launch(_outputs, q, k, v, sinks, output, normalisers)
        ctx.save_for_backward(q, k, v, sinks, output, normalisers)
        ctx.launch = launch
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, output, normalisers = ctx.saved_tensors
        grad, grad_q = grads[0].contiguous(), torch.empty_like(q)
        means = torch.zeros_like(normalisers)  # of the weights' gradients, under the weights
        ctx.launch(_query_gradients, q, k, v, output, grad, normalisers, means, grad_q)
        # A program for each query head, and a sum after: all of a group's queries visit its
        # prompt, and with a program for each key head the rest of the GPU would wait for those.
        by_head = [x.new_empty(*x.shape[:2], q.shape[1] // x.shape[1], x.shape[2]) for x in (k, v)]
        ctx.launch(_key_gradients, q, k, v, grad, normalisers, means, *by_head)
        sums = [x.sum(2, dtype=x.dtype) if x.shape[2] > 1 else x[:, :, 0] for x in by_head]
        grad_sinks = None
        if sinks is not None:
            shares = torch.exp2(sinks[:, None] * LOG2_E.value - normalisers[:, : len(q)])
            grad_sinks = -(shares * means[:, : len(q)]).sum(1)
        return grad_q, *sums, grad_sinks, None


@triton.jit
def _rows(
    x: tl.tensor, block: tl.tensor, head: tl.tensor,
    SIZE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers to one head of a block of tokens."""
    start = x + (block.to(tl.int64) * (SIZE * HEADS) + head) * WIDTH
    return start + tl.arange(0, SIZE) * (HEADS * WIDTH)


@triton.jit
def _load(
    x: tl.tensor, block: tl.tensor, head: tl.tensor, count: tl.tensor,
    SIZE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    is_real = block * SIZE + tl.arange(0, SIZE) < count
    return load_rows(_rows(x, block, head, SIZE, HEADS, WIDTH), is_real, WIDTH, PADDED)


@triton.jit
def _masked(
    scores: tl.tensor, held: tl.tensor, held_stride: tl.tensor,
    visited: tl.tensor, visited_stride: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Each side's table has a number that must lie in the other's range, and then its range."""
    a, b = tl.load(held)[:, None], tl.load(visited)[None, :]
    visible = tl.load(held + held_stride)[:, None] <= b
    visible &= b <= tl.load(held + 2 * held_stride)[:, None]
    visible &= tl.load(visited + visited_stride)[None, :] <= a
    visible &= a <= tl.load(visited + 2 * visited_stride)[None, :]
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def _through_cap(gradients: tl.tensor, scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP is not None:
        tanh = tl.maximum(scores * (1 / (SOFTCAP * LOG2_E)), -1.0)  # masked ones are -infinity
        gradients *= 1 - tanh * tanh
    return gradients


@triton.jit(do_not_specialize=_COUNTS)
def _outputs(
    q: tl.tensor, k: tl.tensor, v: tl.tensor,
    sinks: tl.tensor, outputs: tl.tensor, normalisers: tl.tensor,
    programs: tl.tensor, visits: tl.tensor, query_table: tl.tensor, key_table: tl.tensor,
    query_stride: tl.tensor, key_stride: tl.tensor, query_count: tl.tensor, key_count: tl.tensor,
    scale: tl.tensor, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr, KEY_PADDED: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, VALUE_PADDED: tl.constexpr,
    HELD: tl.constexpr, VISITED: tl.constexpr,
) -> None:  # fmt: skip
    head, program = tl.program_id(0), programs + 4 * tl.program_id(1)
    key_head, block = head // (HEADS // KEY_HEADS), tl.load(program)
    tokens = block * HELD + tl.arange(0, HELD)
    queries = _load(q, block, head, query_count, HELD, HEADS, KEY_WIDTH, KEY_PADDED)
    top = tl.full([HELD], LOWEST, tl.float32)
    total = tl.zeros([HELD], tl.float32)
    output = tl.zeros([HELD, VALUE_PADDED], tl.float32)
    for is_partial in tl.static_range(2):
        for visit in range(tl.load(program + 1 + is_partial), tl.load(program + 2 + is_partial)):
            other = tl.load(visits + visit)
            keys = _load(k, other, key_head, key_count, VISITED, KEY_HEADS, KEY_WIDTH, KEY_PADDED)
            scores = scores_of(queries, keys, scale, SOFTCAP)
            if is_partial:
                entries = key_table + other * VISITED + tl.arange(0, VISITED)
                scores = _masked(scores, query_table + tokens, query_stride, entries, key_stride)
            values = _load(
                v, other, key_head, key_count, VISITED, KEY_HEADS, VALUE_WIDTH, VALUE_PADDED
            )
            top, total, output = accumulate(scores, values, top, total, output)
    normaliser = top + tl.log2(total)
    if sinks is not None:
        sink = tl.load(sinks + head) * LOG2_E
        larger = tl.maximum(normaliser, sink)
        normaliser = larger + tl.log2(tl.exp2(normaliser - larger) + tl.exp2(sink - larger))
        output *= tl.exp2(top - normaliser)[:, None]
    else:
        output /= total[:, None]
    is_real = tokens < query_count
    store_rows(_rows(outputs, block, head, HELD, HEADS, VALUE_WIDTH), output, is_real, VALUE_WIDTH)
    tl.store(normalisers + head * query_stride + tokens, normaliser, mask=is_real)


@triton.jit(do_not_specialize=_COUNTS)
def _query_gradients(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, outputs: tl.tensor, grad: tl.tensor,
    normalisers: tl.tensor, means: tl.tensor, grad_q: tl.tensor,
    programs: tl.tensor, visits: tl.tensor, query_table: tl.tensor, key_table: tl.tensor,
    query_stride: tl.tensor, key_stride: tl.tensor, query_count: tl.tensor, key_count: tl.tensor,
    scale: tl.tensor, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr, KEY_PADDED: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, VALUE_PADDED: tl.constexpr,
    HELD: tl.constexpr, VISITED: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `means`. Those of padding are 0, as are its gradient and its normalisers."""
    head, program = tl.program_id(0), programs + 4 * tl.program_id(1)
    key_head, block = head // (HEADS // KEY_HEADS), tl.load(program)
    tokens = block * HELD + tl.arange(0, HELD)
    upstream = _load(grad, block, head, query_count, HELD, HEADS, VALUE_WIDTH, VALUE_PADDED)
    output = _load(outputs, block, head, query_count, HELD, HEADS, VALUE_WIDTH, VALUE_PADDED)
    mean = tl.sum(upstream.to(tl.float32) * output.to(tl.float32), 1)
    tl.store(means + head * query_stride + tokens, mean)
    normaliser = tl.load(normalisers + head * query_stride + tokens)
    queries = _load(q, block, head, query_count, HELD, HEADS, KEY_WIDTH, KEY_PADDED)
    total = tl.zeros([HELD, KEY_PADDED], tl.float32)
    for is_partial in tl.static_range(2):
        for visit in range(tl.load(program + 1 + is_partial), tl.load(program + 2 + is_partial)):
            other = tl.load(visits + visit)
            values = _load(
                v, other, key_head, key_count, VISITED, KEY_HEADS, VALUE_WIDTH, VALUE_PADDED
            )
            to_weights = tl.dot(upstream, tl.trans(values), input_precision="ieee")
            keys = _load(k, other, key_head, key_count, VISITED, KEY_HEADS, KEY_WIDTH, KEY_PADDED)
            scores = scores_of(queries, keys, scale, SOFTCAP)
            if is_partial:
                entries = key_table + other * VISITED + tl.arange(0, VISITED)
                scores = _masked(scores, query_table + tokens, query_stride, entries, key_stride)
            weights = tl.exp2(scores - normaliser[:, None])
            to_scores = _through_cap(weights * (to_weights - mean[:, None]), scores, SOFTCAP)
            total = tl.dot(to_scores.to(keys.dtype), keys, total, input_precision="ieee")
    rows = _rows(grad_q, block, head, HELD, HEADS, KEY_WIDTH)
    store_rows(rows, total * scale, tokens < query_count, KEY_WIDTH)


@triton.jit(do_not_specialize=_COUNTS)
def _key_gradients(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, grad: tl.tensor,
    normalisers: tl.tensor, means: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor,
    programs: tl.tensor, visits: tl.tensor, query_table: tl.tensor, key_table: tl.tensor,
    query_stride: tl.tensor, key_stride: tl.tensor, query_count: tl.tensor, key_count: tl.tensor,
    scale: tl.tensor, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr, KEY_PADDED: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, VALUE_PADDED: tl.constexpr,
    HELD: tl.constexpr, VISITED: tl.constexpr,
) -> None:  # fmt: skip
    """Those of keys and values, from one query head. Scores are [keys, queries] here."""
    head, program = tl.program_id(0), programs + 4 * tl.program_id(1)
    key_head, block = head // (HEADS // KEY_HEADS), tl.load(program)
    tokens = block * HELD + tl.arange(0, HELD)
    keys = _load(k, block, key_head, key_count, HELD, KEY_HEADS, KEY_WIDTH, KEY_PADDED)
    values = _load(v, block, key_head, key_count, HELD, KEY_HEADS, VALUE_WIDTH, VALUE_PADDED)
    to_keys = tl.zeros([HELD, KEY_PADDED], tl.float32)
    to_values = tl.zeros([HELD, VALUE_PADDED], tl.float32)
    for is_partial in tl.static_range(2):
        for visit in range(tl.load(program + 1 + is_partial), tl.load(program + 2 + is_partial)):
            other = tl.load(visits + visit)
            others = other * VISITED + tl.arange(0, VISITED)
            queries = _load(q, other, head, query_count, VISITED, HEADS, KEY_WIDTH, KEY_PADDED)
            scores = scores_of(keys, queries, scale, SOFTCAP)
            if is_partial:
                entries = query_table + others
                scores = _masked(scores, key_table + tokens, key_stride, entries, query_stride)
            weights = tl.exp2(scores - tl.load(normalisers + head * query_stride + others)[None, :])
            upstream = _load(
                grad, other, head, query_count, VISITED, HEADS, VALUE_WIDTH, VALUE_PADDED
            )
            to_values = tl.dot(weights.to(keys.dtype), upstream, to_values, input_precision="ieee")
            to_weights = tl.dot(values, tl.trans(upstream), input_precision="ieee")
            mean = tl.load(means + head * query_stride + others)
            to_scores = _through_cap(weights * (to_weights - mean[None, :]), scores, SOFTCAP)
            to_keys = tl.dot(to_scores.to(keys.dtype), queries, to_keys, input_precision="ieee")
    is_real = tokens < key_count
    rows = _rows(grad_k, block, head, HELD, HEADS, KEY_WIDTH)
    store_rows(rows, to_keys * scale, is_real, KEY_WIDTH)
    value_rows = _rows(grad_v, block, head, HELD, HEADS, VALUE_WIDTH)
    store_rows(value_rows, to_values, is_real, VALUE_WIDTH)
