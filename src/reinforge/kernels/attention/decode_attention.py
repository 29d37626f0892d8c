"""Attention of one new token per row to a cache, which is read in place. It needs Triton.

A row's keys are its group's shared start and the rest. Each of the two is cut into splits, so that
a few long rows still fill the GPU. One launch attends to every split, and a second merges a row's
splits by their log-normalisers, in a fixed order. The grids depend only on shapes, and all else is
read on the device, so a CUDA graph can replay both.
"""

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

_SHORTEST_SPLIT = 256  # keys; a shorter one would cost more to merge than it gains
_MOST_SPLITS = 64
# Programs for each processor: enough that rows of unequal lengths even out, and no more, since one
# with nothing to do still holds its shared memory while it finds that out.
_ROW_PROGRAMS, _GROUP_PROGRAMS = 8, 2
_USUAL_GROUP = 8  # a group of this size has one split of its start for each of its programs


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    lengths: Tensor,
    shared: Tensor,
    group_sizes: Tensor,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """q is [rows, heads, width], k and v [slots, key heads, width], the rest a `DecodeBatch`."""
    limits = limits_of(q.device)
    q, k, v, slots = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v, slots))
    (rows, heads, key_width), (_, key_heads, value_width) = q.shape, v.shape
    reach = min(window or slots.shape[1], slots.shape[1])
    most = min(triton.cdiv(reach, _SHORTEST_SPLIT), _MOST_SPLITS)
    row_splits, group_programs = (
        min(triton.cdiv(programs * limits.processors, rows * key_heads), most)
        for programs in (_ROW_PROGRAMS, _GROUP_PROGRAMS)
    )
    group_splits = min(_USUAL_GROUP * group_programs, most)
    count = group_splits + row_splits
    parts = q.new_empty(rows, heads, count, value_width, dtype=torch.float32)
    normalisers = q.new_empty(rows, heads, count, dtype=torch.float32)
    output = q.new_empty(rows, heads, value_width)
    with torch.cuda.device_of(q):
        _attend[key_heads, rows, group_programs + row_splits](
            q, k, v, slots, lengths.contiguous(), shared.contiguous(), group_sizes.contiguous(),
            parts, normalisers, *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], slots.stride(0),
            float(scale), reach, group_splits, row_splits,
            SOFTCAP=softcap, SHARING=heads // key_heads, SHORTEST=_SHORTEST_SPLIT,
            KEY_WIDTH=key_width, KEY_PADDED=padded(key_width),
            VALUE_WIDTH=value_width, VALUE_PADDED=padded(value_width),
            **_blocks(limits, q.dtype, heads // key_heads, padded(max(key_width, value_width))),
        )  # fmt: skip
        _merge[rows, heads](
            parts, normalisers, None if sinks is None else sinks.contiguous(), output, count,
            MOST_PARTS=2 * _MOST_SPLITS, WIDTH=value_width, PADDED=padded(value_width),
        )  # fmt: skip
    return output


def _blocks(limits: Limits, dtype: torch.dtype, sharing: int, width: int) -> dict[str, int]:
    row_bytes, least = width * dtype.itemsize, triton.next_power_of_2(sharing)
    if limits.capability >= 80 and dtype != torch.float32:  # Triton then uses tensor cores
        # Two programs fit on a processor, so that one loads while the other starts or ends.
        block_bytes = 2**14 if limits.shared_memory > 200 * 1024 else 2**13
        keys = min(64, max(16, block_bytes // row_bytes))
        queries, together = 16, block_bytes // row_bytes
        depth = 2 if keys * row_bytes <= block_bytes else 1
    else:
        keys, queries, together, depth = 32 if width <= 128 else 16, 4, 2**11 // width, 0
    return {
        "KEYS": keys,
        "ROW_QUERIES": max(least, queries),
        "GROUP_QUERIES": max(least, queries, min(together, 64)),
        "num_warps": 4,
        "num_stages": stages_for(depth),
    }


@triton.jit(
    do_not_specialize=["slots_stride", "window", "group_splits", "row_splits"],
    do_not_specialize_on_alignment=["slots", "lengths", "shared", "group_sizes"],
)
def _attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, slots: tl.tensor, lengths: tl.tensor,
    shared: tl.tensor, group_sizes: tl.tensor, parts: tl.tensor, normalisers: tl.tensor,
    q_stride: tl.tensor, q_head_stride: tl.tensor, k_stride: tl.tensor, k_head_stride: tl.tensor,
    v_stride: tl.tensor, v_head_stride: tl.tensor, slots_stride: tl.tensor,
    scale: tl.tensor, window: tl.tensor, group_splits: tl.tensor, row_splits: tl.tensor,
    SOFTCAP: tl.constexpr, SHARING: tl.constexpr, SHORTEST: tl.constexpr,
    KEY_WIDTH: tl.constexpr, KEY_PADDED: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, VALUE_PADDED: tl.constexpr,
    KEYS: tl.constexpr, ROW_QUERIES: tl.constexpr, GROUP_QUERIES: tl.constexpr,
) -> None:  # fmt: skip
    """A row's first parts are the splits of its group's start, and the others those of the rest.

    As many of a group's rows as fit a block of queries attend to the start together, and those
    rows' programs divide its splits among themselves.
    """
    key_head, row, program = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    k += key_head.to(tl.int64) * k_head_stride
    v += key_head.to(tl.int64) * v_head_stride
    slots += row.to(tl.int64) * slots_stride
    boundary = tl.where(tl.load(group_sizes + row) == 1, 0, tl.load(shared + row))
    count, group_programs = group_splits + row_splits, tl.num_programs(2) - row_splits
    if program >= group_programs:
        _attend_to_split(
            q, k, v, slots, lengths, parts, normalisers, q_stride, q_head_stride, k_stride,
            v_stride, scale, window, row, 1, boundary, tl.load(lengths + row),
            program - group_programs, row_splits, group_splits, count,
            SOFTCAP, SHARING, SHORTEST, KEY_WIDTH, KEY_PADDED, VALUE_WIDTH, VALUE_PADDED,
            KEYS, ROW_QUERIES,
        )  # fmt: skip
    else:
        first, size = _group_of(group_sizes, row)
        member = (row - first) % (GROUP_QUERIES // SHARING)
        members = tl.minimum(first + size - (row - member), GROUP_QUERIES // SHARING)
        for split in range(program * members + member, group_splits, group_programs * members):
            _attend_to_split(
                q, k, v, slots, lengths, parts, normalisers, q_stride, q_head_stride, k_stride,
                v_stride, scale, window, row - member, members, 0, boundary,
                split, group_splits, 0, count,
                SOFTCAP, SHARING, SHORTEST, KEY_WIDTH, KEY_PADDED, VALUE_WIDTH, VALUE_PADDED,
                KEYS, GROUP_QUERIES,
            )  # fmt: skip


@triton.jit
def _group_of(group_sizes: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its first row and its size. A row of padding that is in no group is one of its own."""
    first = row * 0
    for start in range(0, row + 1, 256):
        rows = start + tl.arange(0, 256)
        sizes = tl.load(group_sizes + rows, mask=rows <= row, other=0)
        first = tl.maximum(first, tl.max(tl.where(sizes > 0, rows, 0), 0))
    size = tl.load(group_sizes + first)
    is_member = row < first + size
    return tl.where(is_member, first, row), tl.where(is_member, size, 1)


@triton.jit
def _attend_to_split(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, slots: tl.tensor, lengths: tl.tensor,
    parts: tl.tensor, normalisers: tl.tensor,
    q_stride: tl.tensor, q_head_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    scale: tl.tensor, window: tl.tensor, row: tl.tensor, members: tl.tensor,
    start: tl.tensor, end: tl.tensor, split: tl.tensor, splits: tl.tensor,
    first_part: tl.tensor, count: tl.tensor,
    SOFTCAP: tl.constexpr, SHARING: tl.constexpr, SHORTEST: tl.constexpr,
    KEY_WIDTH: tl.constexpr, KEY_PADDED: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, VALUE_PADDED: tl.constexpr,
    KEYS: tl.constexpr, QUERIES: tl.constexpr,
) -> None:  # fmt: skip
    """`members` rows from `row` on attend to one split of the positions from `start` to `end`."""
    index = tl.arange(0, QUERIES)
    is_query = index < members * SHARING
    rows = row + index // SHARING
    heads = tl.program_id(0) * SHARING + index % SHARING
    places = (rows.to(tl.int64) * tl.num_programs(0) * SHARING + heads) * count + first_part + split

    earliest = tl.load(lengths + rows, mask=is_query, other=2**31 - 1) - window
    start = tl.maximum(start, tl.min(earliest, 0))
    size = tl.maximum(tl.cdiv(end - start, splits * KEYS) * KEYS, SHORTEST)
    start += split * size
    end = tl.minimum(end, start + size)

    top = tl.full([QUERIES], LOWEST, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    if start < end:
        q_rows = q + rows * q_stride + heads * q_head_stride
        queries = load_rows(q_rows, is_query, KEY_WIDTH, KEY_PADDED)
        output = tl.zeros([QUERIES, VALUE_PADDED], tl.float32)
        for block in range(start, end, KEYS):
            positions = block + tl.arange(0, KEYS)
            is_key = positions < end
            cached = tl.load(slots + positions, mask=is_key, other=0).to(tl.int64)
            keys = load_rows(k + cached * k_stride, is_key, KEY_WIDTH, KEY_PADDED)
            scores = scores_of(queries, keys, scale, SOFTCAP)
            visible = is_key[None, :] & (positions[None, :] >= earliest[:, None])
            scores = tl.where(visible, scores, float("-inf"))
            values = load_rows(v + cached * v_stride, is_key, VALUE_WIDTH, VALUE_PADDED)
            top, total, output = accumulate(scores, values, top, total, output)
        output /= tl.where(total == 0, 1.0, total)[:, None]
        store_rows(parts + places * VALUE_WIDTH, output, is_query, VALUE_WIDTH)
    normaliser = tl.where(total == 0, float("-inf"), top + tl.log2(total))
    tl.store(normalisers + places, normaliser, mask=is_query)


@triton.jit(do_not_specialize=["count"])
def _merge(
    parts: tl.tensor, normalisers: tl.tensor, sinks: tl.tensor, output: tl.tensor, count: tl.tensor,
    MOST_PARTS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """A part whose log-normaliser is minus infinity was not written, and is not read."""
    head = tl.program_id(1)
    query = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + head
    normalisers += query * count
    index = tl.arange(0, MOST_PARTS)
    every = tl.load(normalisers + index, mask=index < count, other=float("-inf"))
    top = tl.max(every, 0)
    total = tl.sum(tl.exp2(every - top), 0)
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2_E - top)
    sums = tl.zeros([8, PADDED], tl.float32)
    for start in range(0, count, 8):
        part = start + tl.arange(0, 8)
        some = tl.load(normalisers + part, mask=part < count, other=float("-inf"))
        values = load_rows(parts + (query * count + part) * WIDTH, some > LOWEST, WIDTH, PADDED)
        sums += values * tl.exp2(some - top)[:, None]
    columns = tl.arange(0, PADDED)
    merged = (tl.sum(sums, 0) / total).to(output.dtype.element_ty)
    tl.store(output + query * WIDTH + columns, merged, mask=columns < WIDTH)
